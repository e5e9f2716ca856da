"""Hands each incoming message to its subscriptions, and answers the broker when they are all done with it."""

import asyncio
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ..errors import SecureBrokerError
from ..logs import log, quoted
from ..mqtt.packets import PubAck, PubComp, Publish, PubRec, PubRel
from ..mqtt.wire import MAX_VARINT
from ..topics import matches
from .connection import Connection
from .mailbox import Mailbox
from .message import Message
from .strays import Stray, Strays

RECEIVE_MAXIMUM = 1000  # unacknowledged messages that the broker may send; the rest wait there
BROKER_WINDOW_BYTES = 4 * 2**20  # securebroker also stops at this much
REVIEW_S = 10.0  # how long a program has to make its subscriptions, and how often a stall is looked for


@dataclass(slots=True, eq=False)
class _Receipt:
    packet: Publish
    holders: int = 0


def identifier_of(topic_filter: str) -> int:
    """The same in every process, as a durable session's backlog carries the identifiers of an earlier one."""
    return zlib.crc32(topic_filter.encode()) % MAX_VARINT + 1


class Inbox:
    def __init__(self, durable: bool) -> None:
        self.mailboxes: dict[str, Mailbox] = {}
        self._durable = durable
        self._subscribing = 0
        self._strays = Strays()
        self._by_identifier: dict[int, list[Mailbox]] = {}
        self._receipts: dict[int, _Receipt] = {}
        self._connection: Connection | None = None
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._starting = True
        self._reviews_without_answer = 0
        self._review_timer = self._loop.call_later(REVIEW_S, self._review)

    def expect(self, change: int) -> None:
        """Counts the SUBSCRIBE packets under way, whose messages a broker may send ahead of the SUBACK."""
        self._subscribing += change
        if not self._durable and not self._subscribing:
            self._strays.let_go(lambda _: True)

    def open(self, topic_filter: str) -> Mailbox:
        """The filter's mailbox, with the backlog that has been waiting for it."""
        if topic_filter not in self.mailboxes:
            mailbox = self.mailboxes[topic_filter] = Mailbox(topic_filter, self._durable)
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
                message.ack()

    def end(self, error: SecureBrokerError | None) -> None:
        self._review_timer.cancel()
        self._stop_starting()
        for mailbox in self.mailboxes.values():
            mailbox.end(error)

    def connected(self, connection: Connection, session_present: bool, *, certain: bool) -> None:
        """Without `certain`, a session that is present may be a new and empty one."""
        # The broker sends again all that is unacknowledged. At QoS 2 the identifier tells a repeat. At QoS 1 it
        # is safer not to rely on that, and to let the repeats replace the messages not yet read.
        receipts, self._receipts = self._receipts, {}
        if session_present:
            self._receipts = {key: receipt for key, receipt in receipts.items() if receipt.packet.qos == 2}
        if session_present and certain:
            resent = {id(receipt.packet) for receipt in receipts.values() if receipt.packet.qos == 1}
            self._strays.let_go(lambda stray: id(stray.packet) in resent)
            for mailbox in self.mailboxes.values():
                mailbox.extract(lambda message: id(message._packet) in resent)
        self._connection = connection

    def disconnected(self) -> None:
        self._connection = None

    def on_publish(self, packet: Publish) -> None:
        if packet.qos == 2 and packet.dup and (known := self._receipts.get(packet.packet_id)):
            if not known.holders:
                self._answer(known)
            return
        receipt = None
        if packet.qos:
            receipt = self._receipts[packet.packet_id] = _Receipt(packet)
        mailboxes = self._addressees(packet)
        for mailbox in mailboxes:
            mailbox.put(Message(packet, self._hold(receipt)))
        awaited = {key for key in packet.properties.subscription_ids if key not in self._by_identifier}
        if (self._durable or self._subscribing) and (not mailboxes or (awaited and self._starting)):
            self._strays.add(Stray(packet, partial(self._hold, receipt), awaited, served=bool(mailboxes)))
        elif receipt and not mailboxes:
            self._answer(receipt)

    def on_release(self, packet: PubRel) -> None:
        self._receipts.pop(packet.packet_id, None)
        if self._connection:
            self._connection.send(PubComp(packet.packet_id))

    def _addressees(self, packet: Publish) -> list[Mailbox]:
        """Identifiers keep overlapping subscriptions from seeing each other's copies. The topic is the fallback."""
        named = [box for key in packet.properties.subscription_ids for box in self._by_identifier.get(key, ())]
        if len(named) == 1:
            return named
        candidates = dict.fromkeys(named) or self.mailboxes.values()
        return [mailbox for mailbox in candidates if matches(mailbox.name, packet.topic)]

    def _hold(self, receipt: _Receipt | None) -> Callable[[], None] | None:
        if receipt is None:
            return None
        receipt.holders += 1
        return partial(self._acknowledge, receipt)

    def _acknowledge(self, receipt: _Receipt) -> None:
        if threading.get_ident() != self._thread:
            with suppress(RuntimeError):  # the client has closed, so the message stays unacknowledged
                self._loop.call_soon_threadsafe(self._acknowledge, receipt)
            return
        receipt.holders -= 1
        if not receipt.holders and self._receipts.get(receipt.packet.packet_id) is receipt:
            self._answer(receipt)

    def _answer(self, receipt: _Receipt) -> None:
        self._reviews_without_answer = 0
        if receipt.packet.qos == 1:
            del self._receipts[receipt.packet.packet_id]
        if self._connection:
            self._connection.send((PubAck if receipt.packet.qos == 1 else PubRec)(receipt.packet.packet_id))

    def _stop_starting(self) -> None:
        """A message that one subscription has had stops waiting for another, which may be a leftover."""
        self._starting = False
        self._strays.let_go(lambda stray: stray.served)

    def _review(self) -> None:
        self._review_timer = self._loop.call_later(REVIEW_S, self._review)
        self._stop_starting()
        held = self._receipts.values()
        size = sum(len(receipt.packet.payload) for receipt in held)
        is_full = len(held) >= RECEIVE_MAXIMUM or size >= 0.9 * BROKER_WINDOW_BYTES  # it counts topics too
        if is_full and any(mailbox.is_starved for mailbox in self.mailboxes.values()):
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
