"""One client's state: its subscriptions, and its part in the QoS 2 exchanges of both directions."""

from collections.abc import Callable
from functools import partial

from msgspec import structs

from ..logs import quoted
from ..message import Envelope
from ..mqtt.reasons import Reason, is_failure
from ..store.interface import Changes, SavedSession, SessionRow, SubscriptionRow
from ..topics import filter_problem, matches
from .delivery import Burst, Interest, Outlet
from .dispatcher import ACCEPTED
from .ledger import Drop, Ledger
from .outbox import Outbox
from .routes import Verdict, not_granted
from .services import Services
from .streams import Cursor, Stream
from .window import Window

# Anybody may ask what they are allowed to do, and a response reaches only the session that asked.
PUBLIC_RESPONSE_TOPICS = ("$CONTROL/response", "$CONTROL/access/check/response")


class Session:
    """A durable session is in the store, and outlives its connection. Any other ends with it."""

    def __init__(
        self,
        key: int,
        saved: SavedSession,
        durable: bool,
        services: Services,
        on_trouble: Callable[["Session"], None],
    ) -> None:
        self.id = key
        self.identity = saved.row.identity
        self.client_id = saved.row.client_id
        self.durable = durable
        self.expiry_s = saved.row.expiry_s
        self.left_at = saved.row.left_at
        self.receipts = saved.receipts
        """Identifiers of the QoS 2 publishes that were accepted and await their PUBREL."""
        self.ledger = Ledger(saved.row.drops, partial(on_trouble, self))
        self.outbox = Outbox(self, services, self.ledger, Window(saved.row.sequence, saved.flights))
        self._services = services
        self._journal = services.journal
        self._subscriptions = saved.subscriptions
        # A QoS 0 subscription queues nothing for an absent client, so it has a cursor only while connected.
        self._cursors: dict[str, Cursor] = {}
        self._replaying: set[str] = set()
        """Filters whose retained messages the store believes to be still owed."""
        services.subscriptions.add(self.identity, len(self._subscriptions))
        for topic_filter, options in self._subscriptions.items():
            self._replay(topic_filter, options)

    def __str__(self) -> str:
        return f"{quoted(self.client_id)} ({quoted(self.identity)})"

    @property
    def queued(self) -> int:
        """Messages not yet acknowledged. One that overlapping filters match counts for each."""
        waiting = sum(max(0, c.stream.visible - max(c.position, c.stream.floor)) for c in self._cursors.values())
        return waiting + len(self.outbox.window.flights)

    @property
    def may_administer(self) -> bool:
        """It depends on what the connection has shown, and not on the identity alone."""
        return self.outbox.outlet is not None and self.outbox.outlet.may_administer

    def restore_cursor(self, stream: Stream, position: int) -> None:
        self._services.streams.set_durable(self._open_cursor(stream.filter, position), True)

    def attach(self, outlet: Outlet) -> None:
        self.left_at = None
        self.outbox.attach(outlet)
        for topic_filter in self._subscriptions:
            self._read(self._cursors.get(topic_filter) or self._open_cursor(topic_filter))
        self.save_now()

    def detach(self, now: float) -> None:
        self.left_at = now
        self.outbox.detach()
        for topic_filter, cursor in list(self._cursors.items()):
            if cursor.durable:
                self._services.streams.set_reading(cursor, False)
            else:
                if self.durable:
                    self.ledger.drop(Drop.NOT_READING, max(0, cursor.stream.visible - cursor.position))
                self._close_cursor(topic_filter)
        if self.durable:
            self.save_now()
            self._journal.after(self._unload)

    def end(self) -> None:
        self._services.subscriptions.add(self.identity, -len(self._subscriptions))
        for topic_filter in list(self._cursors):
            self._close_cursor(topic_filter)
        if self.durable:
            self.durable = False
            self._journal.changes.sessions[self.id] = None
            self._journal.sync()

    def refusal_of(self, topic_filter: str) -> Verdict | None:
        """Why it may not subscribe to this."""
        if problem := filter_problem(topic_filter):
            return Verdict(Reason.TOPIC_FILTER_INVALID, f"{quoted(topic_filter)} is not a filter: {problem}")
        root, access = topic_filter.partition("/")[0], self._services.dispatcher.access
        if root == "$share" and root != topic_filter:
            return Verdict(Reason.SHARED_SUBSCRIPTIONS_NOT_SUPPORTED, "shared subscriptions are not supported")
        if root in ("$SYS", "$CONTROL"):
            is_allowed = self.may_administer or topic_filter in PUBLIC_RESPONSE_TOPICS
            return None if is_allowed else Verdict(Reason.NOT_AUTHORIZED, f"{root}/ is for administrators")
        if access and not access.may_subscribe(self.identity, topic_filter):
            return not_granted(self.identity, "subscribe", topic_filter)
        return None

    def subscribe(self, topic_filter: str, options: SubscriptionRow, retain_handling: int) -> Verdict:
        """Adds or replaces a subscription. A replaced one keeps its backlog. [MQTT-3.8.4-3]"""
        is_new = topic_filter not in self._subscriptions
        if refusal := self.refusal_of(topic_filter):
            return refusal
        if is_new and len(self._subscriptions) >= (limit := self._services.quotas.max_subscriptions):
            return Verdict(Reason.QUOTA_EXCEEDED, f"a session can have {limit} subscriptions; use wildcards")
        if not self._services.subscriptions.has_room(self.identity, is_new):
            return Verdict(Reason.QUOTA_EXCEEDED, self._services.subscriptions.refusal)
        self._services.subscriptions.add(self.identity, is_new)
        if retain_handling == 0 or (retain_handling == 1 and is_new):  # [MQTT-3.3.1-9..11]
            options = structs.replace(options, replay_id=self._services.dispatcher.last_id)
            self._replay(topic_filter, options)
        elif unfinished := self.outbox.replays.get(topic_filter):
            options = structs.replace(options, replay_id=unfinished.last_id)
            self.outbox.replays[topic_filter] = unfinished._replace(interest=Interest.of(options).for_retained())
        self._subscriptions[topic_filter] = options
        cursor = self._cursors.get(topic_filter) or self._open_cursor(topic_filter)
        cursor.interest = Interest.of(options)
        self._read(cursor)
        if self.durable:
            self._services.streams.set_durable(cursor, options.qos > 0)
            changes = self._journal.changes
            changes.subscriptions[self.id, topic_filter] = options
            changes.cursors[self.id, cursor.stream.id] = cursor.position if cursor.durable else None
            self.save_now()
        return ACCEPTED

    def unsubscribe(self, topic_filter: str) -> bool:
        """Ends a subscription and discards its backlog. False if there was none."""
        if self._subscriptions.pop(topic_filter, None) is None:
            return False
        self._services.subscriptions.add(self.identity, -1)
        if self.durable:
            self._journal.changes.subscriptions[self.id, topic_filter] = None
            self._journal.changes.cursors[self.id, self._cursors[topic_filter].stream.id] = None
            self.save_now()
        self._close_cursor(topic_filter)
        self._replaying.discard(topic_filter)
        self.outbox.replays.pop(topic_filter, None)
        return True

    def whisper(self, message: Envelope) -> None:
        """Sends the broker's own QoS 0 message to this session alone, if it is connected and subscribes to it."""
        interests = [cursor.interest for name, cursor in self._cursors.items() if matches(name, message.topic)]
        if interests and self.outbox.outlet:
            self.outbox.offer(Burst([message], {}), Interest.merge(interests))

    def publish_once(self, packet_id: int, message: Envelope, *, hears_refusals: bool) -> Verdict:
        """Publishes at QoS 2, unless this repeats a publish that awaits its PUBREL. [MQTT-4.3.3-10]

        A client that cannot be told of a refusal goes on with the exchange, and a repeat must not be recorded twice.
        """
        if packet_id in self.receipts:
            return ACCEPTED
        [verdict] = self._services.dispatcher.publish([message])
        if not is_failure(verdict.code) or not (hears_refusals or verdict.code == Reason.QUOTA_EXCEEDED):
            self.receipts.add(packet_id)
            self._save_receipt(packet_id, True)  # in the message's own transaction: both survive, or neither
        return verdict

    def forget_receipt(self, packet_id: int) -> bool:
        """For a PUBREL. False if the identifier is unknown."""
        if packet_id not in self.receipts:
            return False
        self.receipts.remove(packet_id)
        self._save_receipt(packet_id, None)  # or after a crash, the identifier's next message would be ignored
        return True

    def release(self, packet_id: int) -> bool:
        """For a PUBREC: the client has the message, and must never be sent it again. [MQTT-4.3.3-6]"""
        window = self.outbox.window
        flight = window.flights.get(packet_id)
        if flight is None or flight.qos != 2:
            return False
        flight.released = True
        window.unsent.pop(packet_id, None)
        if flight.saved:
            window.save_flight(flight, self.id, self._journal.changes)
        self.save_now()
        return True

    def save_soon(self) -> None:
        if self.durable:
            self._journal.defer(self)

    def save_now(self) -> None:
        if self.durable:
            self._journal.include(self)
            self._journal.sync()

    def save(self, changes: Changes) -> None:
        """Cursors and flights are saved together, so each message is either still queued or in flight."""
        if self.durable:
            window = self.outbox.window
            changes.sessions[self.id] = SessionRow(
                self.identity,
                self.client_id,
                self.expiry_s,
                self.left_at,
                window.sequence,
                dict(self.ledger.drops),
            )
            self.outbox.backlog.save(self.id, changes)
            window.save(self.id, changes)
            for topic_filter in sorted(self._replaying - self.outbox.replays.keys()):
                self._replaying.remove(topic_filter)
                options = structs.replace(self._subscriptions[topic_filter], replay_id=None)
                self._subscriptions[topic_filter] = changes.subscriptions[self.id, topic_filter] = options

    def _replay(self, topic_filter: str, options: SubscriptionRow) -> None:
        if options.replay_id is not None:
            self._replaying.add(topic_filter)
            self.outbox.replay(topic_filter, options.replay_id, Interest.of(options))

    def _save_receipt(self, packet_id: int, state: bool | None) -> None:
        if self.durable:
            self._journal.changes.receipts[self.id, packet_id] = state
            self._journal.sync()

    def _open_cursor(self, topic_filter: str, position: int | None = None) -> Cursor:
        interest = Interest.of(self._subscriptions[topic_filter])
        cursor = self._services.streams.open_cursor(topic_filter, self.outbox, interest, position)
        self._cursors[topic_filter] = cursor
        return cursor

    def _read(self, cursor: Cursor) -> None:
        self._services.streams.set_reading(cursor, True)
        self.outbox.wake(cursor)

    def _close_cursor(self, topic_filter: str) -> None:
        cursor = self._cursors.pop(topic_filter)
        self.outbox.backlog.forget(cursor)
        self._services.streams.close_cursor(cursor)

    def _unload(self) -> None:
        if self.outbox.outlet is None:
            self.outbox.window.unload()
