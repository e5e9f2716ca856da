"""Hands each incoming message to its subscriptions, and answers the broker when they are all done with it."""

import asyncio
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ..errors import SecureBrokerError
from ..logs import log, quoted
from ..mqtt.encode import encode_success
from ..mqtt.packets import PubAck, PubComp, Publish, PubRec, PubRel
from ..mqtt.wire import MAX_VARINT
from .answers import DONE, UNREAD, Answer, Delivery, label_of
from .connection import Connection
from .mailbox import Mailbox
from .message import Message
from .strays import Stray, Strays

RECEIVE_MAXIMUM = 1000  # unacknowledged messages that the broker may send; the rest wait there
BROKER_WINDOW_BYTES = 4 * 2**20  # securebroker also stops at this much
REVIEW_S = 10.0  # how long a program has to make its subscriptions, and how often a stall is looked for


def identifier_of(topic_filter: str) -> int:
    """The same in every process, as a durable session's backlog carries the identifiers of an earlier one."""
    return zlib.crc32(topic_filter.encode()) % MAX_VARINT + 1


class Inbox:
    def __init__(self, durable: bool) -> None:
        self.mailboxes: dict[str, Mailbox] = {}
        self.demand = asyncio.Event()
        """Set whenever the program asks for a message."""
        self._durable = durable
        self._subscribing = 0
        self._strays = Strays()
        self._by_identifier: dict[int, list[Mailbox]] = {}
        self._deliveries: dict[int, Delivery] = {}
        self._sent_back: set[int] = set()
        """The packet identifiers of the groups' messages that are to come again, until each is used anew."""
        self._connection: Connection | None = None
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._handed_in: list[tuple[Delivery, Answer]] = []
        """Answers from other threads."""
        self._handing_in = threading.RLock()  # a generator that is collected can answer at any point
        self._starting = True
        self._reviews_without_answer = 0
        self._review_timer = self._loop.call_later(REVIEW_S, self._review)

    @property
    def is_awaited(self) -> bool:
        return any(mailbox.is_starved for mailbox in self.mailboxes.values())

    def give_up_shared(self) -> bool:
        """For the end of a connection. Returns whether the program has answered all that it has seen of groups."""
        unread = {id(packet) for packet in self._drop_shared()}
        return all(id(delivery.packet) in unread for delivery in self._deliveries.values() if delivery.label)

    def _drop_shared(self) -> list[Publish]:
        """Takes out the groups' messages that the program has not read, as the broker gives them to others."""
        packets = [each.packet for each in self._strays.forget(lambda s: bool(s.packet.qos and label_of(s.packet)))]
        for mailbox in self.mailboxes.values():
            if mailbox.group:
                packets += [each._packet for each in mailbox.extract(lambda m: bool(m._label and m.qos))]
        return packets

    def expect(self, change: int) -> None:
        """Counts the SUBSCRIBE packets under way, whose messages a broker may send ahead of the SUBACK."""
        self._subscribing += change
        if not self._durable and not self._subscribing:
            self._strays.let_go(lambda _: True)

    def open(self, topic_filter: str) -> Mailbox:
        """The filter's mailbox, with the backlog that has been waiting for it."""
        if topic_filter not in self.mailboxes:
            mailbox = self.mailboxes[topic_filter] = Mailbox(topic_filter, self._durable, self.demand)
            self._by_identifier.setdefault(identifier_of(topic_filter), []).append(mailbox)
            self._strays.claim(mailbox, identifier_of(topic_filter))
        return self.mailboxes[topic_filter]

    def discard(self, topic_filter: str, error: SecureBrokerError | None = None) -> None:
        """Ends a subscription that the broker no longer has, and lets go of its unread messages."""
        identifier = identifier_of(topic_filter)
        self._strays.renounce(topic_filter, identifier)
        if mailbox := self.mailboxes.pop(topic_filter, None):
            self._by_identifier[identifier].remove(mailbox)
            if not self._by_identifier[identifier]:
                del self._by_identifier[identifier]
            mailbox.end(error)
            for message in mailbox.extract(lambda _: True):
                message._conclude(UNREAD if message._label else DONE)

    def end(self, error: SecureBrokerError | None) -> None:
        self._review_timer.cancel()
        self._stop_starting()
        for mailbox in self.mailboxes.values():
            mailbox.end(error)

    def connected(self, connection: Connection, session_present: bool, *, certain: bool) -> None:
        """Without `certain`, a session that is present may be a new and empty one."""
        # The broker sends again all that is unacknowledged. At QoS 2 the identifier tells a repeat. At QoS 1 it
        # is safer not to rely on that, and to let the repeats replace the messages not yet read.
        deliveries, self._deliveries = self._deliveries, {}
        if session_present:
            self._deliveries = {key: delivery for key, delivery in deliveries.items() if delivery.packet.qos == 2}
        if session_present and certain:
            resent = {id(delivery.packet) for delivery in deliveries.values() if delivery.packet.qos == 1}
            self._strays.let_go(lambda stray: id(stray.packet) in resent)
            for mailbox in self.mailboxes.values():
                mailbox.extract(lambda message: id(message._packet) in resent)
        self._connection = connection
        self._sent_back.clear()

    def disconnected(self) -> None:
        self._drop_shared()
        self._connection = None

    def on_publish(self, packet: Publish) -> None:
        if packet.dup and (known := self._deliveries.get(packet.packet_id)) and known.is_repeated_by(packet):
            if not known.holders:
                self._answer(known)
            return
        delivery, label = None, label_of(packet)
        mailboxes = self._addressees(packet)
        if label and not all(mailbox.group for mailbox in mailboxes):
            ids = packet.properties.subscription_ids
            if not ids or self._by_identifier.keys() & ids:
                label = None  # the publisher set that property
            else:
                mailboxes = []  # only the topic matches, and a group's message is not inherited
        if packet.qos:
            delivery = self._deliveries[packet.packet_id] = Delivery(packet, label)
            self._sent_back.discard(packet.packet_id)
            if label and label.follows in self._sent_back:  # it would overtake that
                delivery.answer = UNREAD
                self._answer(delivery)
                return
        for mailbox in mailboxes:
            mailbox.put(Message(packet, self._hold(delivery), label))
        awaited = {key for key in packet.properties.subscription_ids if key not in self._by_identifier}
        if (self._durable or self._subscribing) and (not mailboxes or (awaited and self._starting)):
            self._strays.add(Stray(packet, partial(self._hold, delivery), awaited, served=bool(mailboxes)))
        elif delivery and not mailboxes and not label:  # a group's has to time out, or it would come again at once
            self._answer(delivery)

    def on_release(self, packet: PubRel) -> None:
        if (known := self._deliveries.get(packet.packet_id)) and known.packet.qos == 2:
            del self._deliveries[packet.packet_id]
        if self._connection:
            self._connection.send(PubComp(packet.packet_id))

    def _addressees(self, packet: Publish) -> list[Mailbox]:
        """Identifiers keep overlapping subscriptions from seeing each other's copies. The topic is the fallback."""
        named = [box for key in packet.properties.subscription_ids for box in self._by_identifier.get(key, ())]
        if len(named) == 1:
            return named
        candidates = dict.fromkeys(named) or self.mailboxes.values()
        is_another_s = bool(packet.properties.subscription_ids) and not named
        return [box for box in candidates if box.matches(packet) and not (box.group and is_another_s)]

    def _hold(self, delivery: Delivery | None) -> Callable[[Answer], None] | None:
        if delivery is None:
            return None
        delivery.holders += 1
        return partial(self._acknowledge, delivery)

    def _acknowledge(self, delivery: Delivery, answer: Answer) -> None:
        if threading.get_ident() != self._thread:
            with self._handing_in, suppress(RuntimeError):  # the client has closed, so it stays unacknowledged
                if not self._handed_in:
                    self._loop.call_soon_threadsafe(self._collect)
                self._handed_in.append((delivery, answer))
            return
        delivery.holders -= 1
        if not delivery.holders and self._deliveries.get(delivery.packet.packet_id) is delivery:
            delivery.answer = answer
            self._answer(delivery)
            if answer.brings_it_back and answer is not UNREAD:
                self._send_back_followers()

    def _collect(self) -> None:
        with self._handing_in:
            answers, self._handed_in = self._handed_in, []
        for pair in answers:
            self._acknowledge(*pair)

    def _send_back_followers(self) -> None:
        """The unread messages behind one that is to be retried, of the same key, must not overtake it."""

        def follows(message: Message) -> bool:
            if message._label and message._label.follows in self._sent_back:
                message._conclude(UNREAD)
                return True
            return False

        for mailbox in self.mailboxes.values():
            if mailbox.group:
                mailbox.extract(follows)

    def _answer(self, delivery: Delivery) -> None:
        self._reviews_without_answer = 0
        if delivery.packet.qos == 1:
            del self._deliveries[delivery.packet.packet_id]
        if delivery.answer.brings_it_back:
            self._sent_back.add(delivery.packet.packet_id)
        if self._connection:
            kind = PubAck if delivery.packet.qos == 1 else PubRec
            if delivery.answer is DONE:
                self._connection.write(encode_success(kind, delivery.packet.packet_id))
            else:
                self._connection.send(kind(delivery.packet.packet_id, *delivery.answer))

    def _stop_starting(self) -> None:
        """A message that one subscription has had stops waiting for another, which may be a leftover."""
        self._starting = False
        self._strays.let_go(lambda stray: stray.served)

    def _review(self) -> None:
        self._review_timer = self._loop.call_later(REVIEW_S, self._review)
        self._stop_starting()
        held = self._deliveries.values()
        size = sum(len(delivery.packet.payload) for delivery in held)
        is_full = len(held) >= RECEIVE_MAXIMUM or size >= 0.9 * BROKER_WINDOW_BYTES  # it counts topics too
        if is_full and self.is_awaited:
            self._reviews_without_answer += 1
            if self._reviews_without_answer == 1:
                log.warning(
                    "the broker holds back new messages, as %d are unacknowledged: %s", len(held), self._advice()
                )

    def _advice(self) -> str:
        if not self._strays.waiting:
            return "read every subscription, and call ack() on a message from get() or from a loop that was left"
        topic = quoted(self._strays.waiting[0].packet.topic)
        return (
            f"some, such as one to {topic}, are for a subscription of an earlier run; "
            "read it, unsubscribe from it, or start the session afresh (fresh=True, --fresh)"
        )
