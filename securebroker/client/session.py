"""A client's session: one connection after another, with backoff between them."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from typing import NamedTuple

from msgspec import structs

from ..errors import ConnectionFailed, Displaced, Rejected, SecureBrokerError, Timeout
from ..logs import log, quoted
from ..mqtt import packets as mqtt
from ..mqtt.extensions import NOTICE_TOPIC, ORIGINS, WHERE
from ..mqtt.properties import NO_PROPERTIES, Properties
from ..mqtt.reasons import Reason
from ..topics import split_shared
from .answers import UNREAD
from .calls import Calls
from .connection import Connection
from .endpoint import Endpoint
from .faults import Dismissal, Fault, Interruption, Silence
from .inbox import Inbox, identifier_of
from .mailbox import Mailbox
from .message import Message
from .requests import Request, Requests, completing
from .roster import Roster
from .watchdog import watch

STEADY_S = 1.0  # a connection that is lost sooner does not reset the backoff
LATE_CONNECT_S = 60.0  # for so long, a takeover is put down to a CONNECT that the client gave up on, and not obeyed


class Wish(NamedTuple):
    """A subscription as it is asked for."""

    request: mqtt.Request
    user: tuple[tuple[str, str], ...] = ()


class Session:
    """Also the Handler of its connections."""

    def __init__(self, endpoints: Sequence[Endpoint], connect: mqtt.Connect) -> None:
        self.connection: Connection | None = None
        self.present = False
        self.client_id = connect.client_id
        self.reply_prefix = "replies"
        self.has_origins = False
        self.calls = Calls()
        self.partitions: dict[str, frozenset[int]] = {}
        """By group, from `$share/` on."""
        self._roster = Roster(endpoints, self._dial)
        self._connect = connect
        self._requests = Requests()
        self._durable = connect.properties.session_expiry is not None
        self._inbox = Inbox(self._durable)
        self._loop = asyncio.get_running_loop()
        self._latest: Connection | None = None
        self._certain = True
        """No CONNACK has gone astray, which might have said that the session was lost."""
        self._given_up_at: dict[Endpoint, float] = {}
        """When each broker was last left with a CONNECT that it may yet act on."""
        self._subscribed: dict[str, Wish] = {}
        self._durable_groups: set[str] = set()
        self._identifiers_work = True
        self._keeper: asyncio.Task[None] | None = None
        self._failure: SecureBrokerError | None = None

    async def open(self, timeout: float | None) -> None:
        try:
            connection = await self._roster.connect(timeout)
        except BaseException:
            self._inbox.end(None)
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
        self.calls.fail(self._failure)
        is_blameless = self._inbox.give_up_shared() and bool(self.partitions)
        self._inbox.end(None)
        if keeper := self._keeper:
            keeper.cancel()
        if self._latest:
            await self._latest.close(UNREAD.properties if is_blameless else NO_PROPERTIES)
        if keeper:
            await asyncio.wait([keeper])
            if not keeper.cancelled():
                keeper.result()

    async def publish(
        self, packet: mqtt.Publish, timeout: float | None, on_answer: Callable[[], None] | None = None
    ) -> int:
        """Returns the broker's reason code. `on_answer` is called in the very turn that it is read."""
        answer = asyncio.get_running_loop().create_future()

        def done(error: SecureBrokerError | None) -> None:
            if on_answer:
                on_answer()
            completing(answer)(error)

        await self._ask(request := Request(packet, done), answer, timeout)
        if not packet.qos:
            await asyncio.sleep(0)  # nothing was awaited, and a loop of these would starve the pings
        return request.answer.code if isinstance(request.answer, mqtt.Ack) else Reason.SUCCESS

    def mailbox_of(self, topic_filter: str) -> Mailbox | None:
        return self._inbox.mailboxes.get(topic_filter)

    def open_leftovers(self) -> Mailbox:
        """A message for which no other mailbox is named goes by its topic."""
        return self._inbox.open("#")

    async def subscribe(
        self, wish: Wish, timeout: float | None, tap: Callable[[Message], None] | None = None
    ) -> Mailbox:
        answer, topic_filter = asyncio.get_running_loop().create_future(), wish.request.filter
        mailboxes = []

        def done(error: SecureBrokerError | None) -> None:
            if not error and not answer.done():
                self._subscribed[topic_filter] = wish
                mailboxes.append(self._inbox.open(topic_filter))
                mailboxes[0].tap = tap
            completing(answer)(error)

        if (earlier := self._subscribed.get(topic_filter)) and dict(earlier.user).get(WHERE) != dict(wish.user).get(
            WHERE
        ):
            log.warning("this client has one subscription to %s, and its where= now changes", quoted(topic_filter))
        self._inbox.expect(+1)
        try:
            await self._ask(request := Request(self._subscribe_packet(wish), done), answer, timeout)
        finally:
            self._inbox.expect(-1)
        if WHERE in dict(wish.user) and request.answer and WHERE not in dict(request.answer.properties.user):
            await self.unsubscribe(topic_filter, timeout)
            raise Rejected(f"{self._roster.current} has no content filters", Reason.IMPLEMENTATION_SPECIFIC_ERROR)
        return mailboxes[0]

    async def unsubscribe(self, topic_filter: str, timeout: float | None) -> None:
        answer = asyncio.get_running_loop().create_future()

        def done(error: SecureBrokerError | None) -> None:
            if not error:
                self._end_subscription(topic_filter, None)
            completing(answer)(error)

        if topic_filter not in self._subscribed and any(split_shared(f)[1] == topic_filter for f in self._subscribed):
            log.warning("unsubscribing from %s leaves no group; give group= too", quoted(topic_filter))
        await self._ask(Request(mqtt.Unsubscribe(0, [topic_filter]), done), answer, timeout)

    def check_usable(self) -> None:
        if asyncio.get_running_loop() is not self._loop:
            raise ConnectionFailed("this client belongs to the event loop that connected it; make one in each loop")
        if self._failure:
            raise copy(self._failure)

    def submit(self, requests: list[Request]) -> None:
        self.check_usable()
        self._inbox.demand.set()
        self._requests.submit_all(requests)

    @contextmanager
    def submitting(self, requests: list[Request]) -> Iterator[None]:
        """Those that have not been sent when the block ends never are."""
        try:
            self.submit(requests)
            yield
        finally:
            for request in requests:
                self._requests.withdraw(request)

    def unanswered(self, packet: mqtt.Publish | mqtt.Subscribe | mqtt.Unsubscribe, timeout: float | None) -> Timeout:
        fate = "it may still take effect" if packet.packet_id else "it was not sent"
        kind = mqtt.name_of(type(packet))
        return Timeout(f"{self._roster.current} did not answer a {kind} within {timeout:g} s; {fate}")

    async def _ask(self, request: Request, answer: asyncio.Future[None], timeout: float | None) -> None:
        with self.submitting([request]):
            try:
                async with asyncio.timeout(timeout):
                    await answer
            except TimeoutError:
                raise self.unanswered(request.packet, timeout) from None

    def _subscribe_packet(self, wish: Wish) -> mqtt.Subscribe:
        identifiers = (identifier_of(wish.request.filter),) if self._identifiers_work else ()
        return mqtt.Subscribe(0, [wish.request], Properties(subscription_ids=identifiers, user=wish.user))

    def _end_subscription(self, topic_filter: str, error: SecureBrokerError | None) -> None:
        self._subscribed.pop(topic_filter, None)
        self._inbox.discard(topic_filter, error)

    def _resubscribed(self, topic_filter: str, error: SecureBrokerError | None) -> None:
        if error and not self._failure:
            self._end_subscription(topic_filter, error)

    async def _dial(self, endpoint: Endpoint, timeout: float | None) -> Connection:
        if self._failure:
            raise copy(self._failure)
        connection = self._latest = Connection(endpoint, self._connect, self)
        try:
            await connection.open(timeout)
        except Interruption as interruption:
            self._certain &= not connection.was_made
            if connection.was_made and isinstance(interruption, Silence) and self._roster.has_several:
                self._given_up_at[endpoint] = self._loop.time()
            raise
        return connection

    async def _keep_connected(self, connection: Connection) -> None:
        try:
            while True:
                began = self._loop.time()
                fault = await self._wait_lost(connection)
                if not isinstance(fault, Interruption):
                    raise fault
                log.warning("lost the connection to %s: %s; reconnecting", connection.endpoint, fault)
                if isinstance(fault, Dismissal) and any(box.group for box in self._inbox.mailboxes.values()):
                    await self._await_sign_of_life()
                connection = await self._roster.reconnect(was_steady=self._loop.time() - began > STEADY_S)
        except SecureBrokerError as error:
            self._fail(error)
        except Exception as bug:
            self._fail(ConnectionFailed(f"the client has stopped on an internal error: {bug!r}"))
            raise

    async def _wait_lost(self, connection: Connection) -> Fault:
        if not (self._roster.has_several and self._connect.keep_alive):
            fault = await connection.wait_lost()
        else:
            async with asyncio.TaskGroup() as tasks:
                watchdog = tasks.create_task(watch(connection, self._connect))
                fault = await connection.wait_lost()
                watchdog.cancel()
        while isinstance(fault, Displaced) and self._given_up_at:
            endpoint, when = self._given_up_at.popitem()
            if self._loop.time() - when < LATE_CONNECT_S:
                return Interruption(f"the session was taken over, probably by this client's late CONNECT to {endpoint}")
        return fault

    async def _await_sign_of_life(self) -> None:
        """A program that is stuck would only be given more messages to sit on."""
        if not (self._inbox.is_awaited or self._requests.are_waiting):
            await self._inbox.demand.wait()

    def _fail(self, error: SecureBrokerError) -> None:
        self._failure = error
        self._requests.fail(error)
        self.calls.fail(error)
        self._inbox.end(error)

    # What a connection calls

    def connected(self, connection: Connection, session_present: bool) -> None:
        self.connection, self.present = connection, session_present
        self._identifiers_work = connection.limits.subscription_ids_available != 0
        self.reply_prefix = (connection.limits.response_info or self.reply_prefix).rstrip("/")
        self.has_origins = (ORIGINS, "ok") in connection.limits.user
        self._connect.clean_start = not self._durable  # a fresh start is made only once
        certain, self._certain = self._certain, True
        self._inbox.connected(connection, session_present, certain=certain)
        if not session_present:
            self._requests.session_lost()
        for topic_filter, (wanted, user) in self._subscribed.items():
            mailbox, is_kept = self._inbox.mailboxes[topic_filter], session_present and certain
            if (mailbox.group or not is_kept) and not self._requests.is_changing(topic_filter):
                # Retained messages come again only if the subscription really was gone.
                renewed = self._subscribe_packet(
                    Wish(structs.replace(wanted, retain_handling=wanted.retain_handling or 1), user)
                )
                self._requests.submit(Request(renewed, partial(self._resubscribed, topic_filter)), first=True)
            if not (wanted.qos and (is_kept or topic_filter in self._durable_groups)):
                mailbox.note_gap("the connection was down, and they may not have been kept")
        self._requests.connected(connection, session_present)

    def received(self, packet: mqtt.Packet) -> None:
        if isinstance(packet, mqtt.Publish) and packet.topic == NOTICE_TOPIC and not packet.properties.subscription_ids:
            self._on_notice(Message(packet, None))
        elif isinstance(packet, mqtt.Publish):
            self._inbox.on_publish(packet)
        elif isinstance(packet, mqtt.PubRel):
            self._inbox.on_release(packet)
        elif isinstance(packet, mqtt.Ack | mqtt.FilterAck):
            self._requests.answered(packet)

    def _on_notice(self, notice: Message) -> None:
        if notice.correlation_data is not None:
            self.calls.answered(notice)
            return
        with suppress(ValueError, LookupError, TypeError):  # one of a kind that a later broker may send
            content = notice.json()
            self.partitions[content["group"]] = frozenset(content["partitions"])
            (self._durable_groups.add if content["durable"] else self._durable_groups.discard)(content["group"])

    def drained(self) -> None:
        self._requests.pump()

    def disconnected(self) -> None:
        self.connection = None
        self._requests.disconnected()
        self._inbox.disconnected()
        self.calls.disconnected()
        self.partitions.clear()
        self._inbox.demand.clear()
