"""A client's session: one connection after another, with backoff between them."""

import asyncio
import random
from copy import copy
from functools import partial

from msgspec import structs

from ..errors import ConnectionFailed, SecureBrokerError, Timeout
from ..logs import log
from ..mqtt import packets as mqtt
from ..mqtt.properties import NO_PROPERTIES, Properties
from .connection import Connection
from .endpoint import Endpoint
from .faults import Interruption
from .inbox import Inbox, identifier_of
from .mailbox import Mailbox
from .requests import Request, Requests, completing

FIRST_BACKOFF_S = 0.1
MAX_BACKOFF_S = 10.0
STEADY_S = 1.0  # a connection that is lost sooner does not reset the backoff
RECONNECT_TIMEOUT_S = 30.0  # for one attempt; there is no limit on attempts


class Session:
    """Also the Handler of its connections."""

    def __init__(self, endpoint: Endpoint, connect: mqtt.Connect) -> None:
        self.connection: Connection | None = None
        self.present = False
        self._endpoint = endpoint
        self._connect = connect
        self._requests = Requests()
        self._durable = connect.properties.session_expiry is not None
        self._inbox = Inbox(self._durable)
        self._loop = asyncio.get_running_loop()
        self._latest: Connection | None = None
        self._certain = True
        """No CONNACK has gone astray, which might have said that the session was lost."""
        self._subscribed: dict[str, mqtt.Request] = {}
        self._identifiers_work = True
        self._keeper: asyncio.Task[None] | None = None
        self._failure: SecureBrokerError | None = None

    async def open(self, timeout: float | None) -> None:
        """Tries once: a first connection that fails is most likely a mistake, and should say so at once."""
        try:
            connection = await self._dial(timeout)
        except BaseException as error:
            self._inbox.end(None)
            if isinstance(error, Interruption):
                raise ConnectionFailed(f"cannot connect to {self._endpoint}: {error}") from None
            raise
        if self._failure:
            raise copy(self._failure)
        self._keeper = asyncio.create_task(self._keep_connected(connection))

    async def close(self) -> None:
        """Takes effect before its first wait, so that cancelling it leaves nothing running."""
        self._failure = ConnectionFailed("the client has been closed")
        if self._loop.is_closed():
            return
        self._requests.fail(self._failure)
        self._inbox.end(None)
        if keeper := self._keeper:
            keeper.cancel()
        if self._latest:
            await self._latest.close()
        if keeper:
            await asyncio.wait([keeper])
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
        if asyncio.get_running_loop() is not self._loop:
            raise ConnectionFailed("this client belongs to the event loop that connected it; make one in each loop")
        if self._failure:
            raise copy(self._failure)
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

    async def _dial(self, timeout: float | None) -> Connection:
        connection = self._latest = Connection(self._endpoint, self._connect, self)
        try:
            await connection.open(timeout)
        except Interruption:
            self._certain &= not connection.was_made
            raise
        return connection

    async def _keep_connected(self, connection: Connection) -> None:
        loop, backoff_s = asyncio.get_running_loop(), FIRST_BACKOFF_S
        try:
            while True:
                began = loop.time()
                fault = await connection.wait_lost()
                if not isinstance(fault, Interruption):
                    raise fault
                log.warning("lost the connection to %s: %s; reconnecting", self._endpoint, fault)
                if loop.time() - began > STEADY_S:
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
            try:
                connection = await self._dial(RECONNECT_TIMEOUT_S)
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
        self._connect.clean_start = not self._durable  # a fresh start is made only once
        certain, self._certain = self._certain, True
        self._inbox.connected(connection, session_present, certain=certain)
        if not session_present:
            self._requests.session_lost()
        for topic_filter, wanted in self._subscribed.items():
            if not (session_present and certain) and not self._requests.is_changing(topic_filter):
                # Retained messages come again only if the subscription really was gone.
                renewed = self._subscribe_packet(structs.replace(wanted, retain_handling=wanted.retain_handling or 1))
                self._requests.submit(Request(renewed, partial(self._resubscribed, topic_filter)), first=True)
            if not (session_present and certain and wanted.qos):
                self._inbox.mailboxes[topic_filter].note_gap("the connection was down, and they may not have been kept")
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
