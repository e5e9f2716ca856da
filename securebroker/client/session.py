"""A client's session: one connection after another, with backoff between them."""

import asyncio
import random
from functools import partial

from ..errors import ConnectionFailed, SecureBrokerError, Timeout
from ..logs import log
from ..mqtt import packets as mqtt
from ..mqtt.properties import NO_PROPERTIES, Properties
from .connection import Connection
from .endpoint import Endpoint
from .faults import Interruption
from .inbox import Inbox, identifier_of
from .requests import Request, Requests, completing
from .subscription import Mailbox

FIRST_BACKOFF_S = 0.1
MAX_BACKOFF_S = 10.0
RECONNECT_TIMEOUT_S = 30.0  # for one attempt; there is no limit on attempts


class Session:
    """Also the Handler of its connections."""

    def __init__(self, endpoint: Endpoint, connect: mqtt.Connect) -> None:
        self.connection: Connection | None = None
        self.present = False
        self._endpoint = endpoint
        self._connect = connect
        self._requests = Requests()
        self._inbox = Inbox(durable=not connect.clean_start)
        self._subscribed: dict[str, mqtt.Request] = {}
        self._identifiers_work = True
        self._keeper: asyncio.Task[None] | None = None
        self._failure: SecureBrokerError | None = None

    async def open(self, timeout: float | None) -> None:
        """Tries once: a first connection that fails is most likely a mistake, and should say so at once."""
        connection = Connection(self._endpoint, self._connect, self)
        try:
            await connection.open(timeout)
        except Interruption as interruption:
            raise ConnectionFailed(f"cannot connect to {self._endpoint}: {interruption}") from None
        self._keeper = asyncio.create_task(self._keep_connected(connection))

    async def close(self) -> None:
        keeper, self._keeper = self._keeper, None
        if keeper is None:
            return
        keeper.cancel()
        await asyncio.wait([keeper])
        self._failure = ConnectionFailed("the client has been closed")
        self._requests.fail(self._failure)
        self._inbox.end(None)
        if self.connection:
            await self.connection.close()
        if not keeper.cancelled():
            keeper.result()

    async def publish(self, packet: mqtt.Publish, timeout: float | None) -> None:
        answer = asyncio.get_running_loop().create_future()
        await self._ask(Request(packet, completing(answer)), answer, timeout)
        if not packet.qos:
            await asyncio.sleep(0)  # nothing was awaited, and a loop of these would starve the pings

    async def subscribe(self, wanted: mqtt.Request, timeout: float | None) -> Mailbox:
        answer = asyncio.get_running_loop().create_future()
        mailboxes = []

        def done(error: SecureBrokerError | None) -> None:
            if not error and not answer.done():
                self._subscribed[wanted.filter] = wanted
                mailboxes.append(self._inbox.open(wanted.filter))
            completing(answer)(error)

        self._inbox.expect(+1)
        try:
            await self._ask(Request(self._subscribe_packet(wanted), done), answer, timeout)
        finally:
            self._inbox.expect(-1)
        return mailboxes[0]

    async def unsubscribe(self, topic_filter: str, timeout: float | None) -> None:
        answer = asyncio.get_running_loop().create_future()

        def done(error: SecureBrokerError | None) -> None:
            if not error:
                self._end_subscription(topic_filter, None)
            completing(answer)(error)

        await self._ask(Request(mqtt.Unsubscribe(0, [topic_filter]), done), answer, timeout)

    async def _ask(self, request: Request, answer: asyncio.Future[None], timeout: float | None) -> None:
        if self._failure:
            raise self._failure
        self._requests.submit(request)
        try:
            async with asyncio.timeout(timeout):
                await answer
        except TimeoutError:
            fate = "it may still take effect" if request.packet.packet_id else "it was not sent"
            name = mqtt.name_of(type(request.packet))
            raise Timeout(f"{self._endpoint} did not answer a {name} within {timeout:g} s; {fate}") from None
        finally:
            self._requests.withdraw(request)

    def _subscribe_packet(self, wanted: mqtt.Request) -> mqtt.Subscribe:
        properties = Properties(subscription_ids=(identifier_of(wanted.filter),))
        return mqtt.Subscribe(0, [wanted], properties if self._identifiers_work else NO_PROPERTIES)

    def _end_subscription(self, topic_filter: str, error: SecureBrokerError | None) -> None:
        self._subscribed.pop(topic_filter, None)
        self._inbox.discard(topic_filter, error)

    def _resubscribed(self, topic_filter: str, error: SecureBrokerError | None) -> None:
        if error and not self._failure:
            self._end_subscription(topic_filter, error)

    async def _keep_connected(self, connection: Connection) -> None:
        loop, backoff_s = asyncio.get_running_loop(), FIRST_BACKOFF_S
        try:
            while True:
                began = loop.time()
                fault = await connection.wait_lost()
                if not isinstance(fault, Interruption):
                    raise fault
                log.warning("lost the connection to %s: %s; reconnecting", self._endpoint, fault)
                if loop.time() - began > MAX_BACKOFF_S:  # one that was lost at once does not count as a success
                    backoff_s = FIRST_BACKOFF_S
                connection, backoff_s = await self._reconnect(backoff_s)
        except SecureBrokerError as error:
            self._fail(error)
        except Exception as bug:
            self._fail(ConnectionFailed(f"the client has stopped on an internal error: {bug!r}"))
            raise

    async def _reconnect(self, backoff_s: float) -> tuple[Connection, float]:
        while True:
            await asyncio.sleep(random.uniform(backoff_s / 2, backoff_s))  # so that a fleet does not return at once
            backoff_s = min(2 * backoff_s, MAX_BACKOFF_S)
            connection = Connection(self._endpoint, self._connect, self)
            try:
                await connection.open(RECONNECT_TIMEOUT_S)
            except Interruption as interruption:
                log.debug("cannot connect to %s: %s", self._endpoint, interruption)
            else:
                log.info("connected to %s again", self._endpoint)
                return connection, backoff_s

    def _fail(self, error: SecureBrokerError) -> None:
        self._failure = error
        self._requests.fail(error)
        self._inbox.end(error)

    # What a connection calls

    def connected(self, connection: Connection, session_present: bool) -> None:
        self.connection, self.present = connection, session_present
        self._identifiers_work = connection.limits.subscription_ids_available != 0
        self._inbox.connected(connection, session_present)
        if not session_present:
            self._requests.session_lost()
        for topic_filter, wanted in self._subscribed.items():
            if not session_present:
                again = Request(self._subscribe_packet(wanted), partial(self._resubscribed, topic_filter))
                self._requests.submit(again, first=True)
            if not session_present or not wanted.qos:
                self._inbox.mailboxes[topic_filter].note_gap("they were not kept while the connection was down")
        self._requests.connected(connection, session_present)

    def received(self, packet: mqtt.Packet) -> None:
        if isinstance(packet, mqtt.Publish):
            self._inbox.on_publish(packet)
        elif isinstance(packet, mqtt.PubRel):
            self._inbox.on_release(packet)
        elif isinstance(packet, mqtt.Ack | mqtt.FilterAck):
            self._requests.answered(packet)

    def drained(self) -> None:
        self._requests.pump()

    def disconnected(self) -> None:
        self.connection = None
        self._requests.disconnected()
        self._inbox.disconnected()
