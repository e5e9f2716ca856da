"""Hands each incoming message to its subscriptions, and answers the broker when they are all done with it."""

import asyncio
import threading
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from weakref import WeakSet

from ..errors import SecureBrokerError
from ..logs import log, quoted
from ..mqtt.packets import PubAck, PubComp, Publish, PubRec, PubRel
from ..mqtt.wire import MAX_VARINT
from ..topics import matches
from .connection import Connection
from .message import Message
from .subscription import Mailbox

RECEIVE_MAXIMUM = 1000  # unacknowledged messages that the broker may send; the rest wait there
STRAY_PATIENCE_S = 10.0  # how long a backlog may wait for `subscribe` before the log mentions it


@dataclass(slots=True, eq=False)
class _Receipt:
    packet_id: int
    qos: int
    holders: int


def identifier_of(topic_filter: str) -> int:
    """The same in every process, as a durable session's backlog carries the identifiers of an earlier one."""
    return zlib.crc32(topic_filter.encode()) % MAX_VARINT + 1


class Inbox:
    def __init__(self, durable: bool) -> None:
        self.mailboxes: dict[str, Mailbox] = {}
        self._durable = durable
        self._subscribing = 0
        self._strays = Mailbox("subscriptions not yet made", durable)
        self._stray_timer: asyncio.TimerHandle | None = None
        self._by_identifier: dict[int, list[Mailbox]] = {}
        self._receipts: dict[int, _Receipt] = {}
        self._orphans: WeakSet[Message] = WeakSet()
        """Unread messages from a session that was lost, which nobody will send again."""
        self._connection: Connection | None = None
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()

    def expect(self, change: int) -> None:
        """Counts the SUBSCRIBE packets under way, whose messages a broker may send ahead of the SUBACK."""
        self._subscribing += change
        self._drop_hopeless_strays()

    def open(self, topic_filter: str) -> Mailbox:
        """The filter's mailbox, with the backlog that has been waiting for it."""
        if topic_filter not in self.mailboxes:
            mailbox = self.mailboxes[topic_filter] = Mailbox(topic_filter, self._durable)
            self._by_identifier.setdefault(identifier_of(topic_filter), []).append(mailbox)
            for message in self._strays.extract(lambda message: matches(topic_filter, message.topic)):
                mailbox.put(message)
        return self.mailboxes[topic_filter]

    def discard(self, topic_filter: str, error: SecureBrokerError | None = None) -> None:
        """Ends a subscription that the broker no longer has, and lets go of its unread messages."""
        unread = self._strays.extract(lambda message: matches(topic_filter, message.topic))
        if (mailbox := self.mailboxes.pop(topic_filter, None)) is not None:
            sharing = self._by_identifier[identifier_of(topic_filter)]
            sharing.remove(mailbox)
            if not sharing:
                del self._by_identifier[identifier_of(topic_filter)]
            mailbox.end(error)
            unread += mailbox.extract(lambda _: True)
        for message in unread:
            message.ack()

    def end(self, error: SecureBrokerError | None) -> None:
        if self._stray_timer:
            self._stray_timer.cancel()
        for mailbox in self.mailboxes.values():
            mailbox.end(error)

    def connected(self, connection: Connection, session_present: bool) -> None:
        self._connection = connection
        mailboxes = (self._strays, *self.mailboxes.values())
        if not session_present:
            self._receipts.clear()
            self._orphans.update(message for mailbox in mailboxes for message in mailbox)
            return
        # The broker sends again all that is unacknowledged. At QoS 2 the identifier tells a repeat. At QoS 1 it
        # is safer not to rely on that, and to let the repeats replace the messages not yet read.
        self._receipts = {key: receipt for key, receipt in self._receipts.items() if receipt.qos == 2}
        for mailbox in mailboxes:
            mailbox.extract(lambda message: message.qos == 1 and message not in self._orphans)

    def disconnected(self) -> None:
        self._connection = None

    def on_publish(self, packet: Publish) -> None:
        if packet.qos == 2 and (known := self._receipts.get(packet.packet_id)):
            if not known.holders:
                self._answer(known)
            return
        mailboxes = self._addressees(packet)
        acknowledge = None
        if packet.qos:
            receipt = self._receipts[packet.packet_id] = _Receipt(packet.packet_id, packet.qos, len(mailboxes))
            acknowledge = partial(self._acknowledge, receipt)
        for mailbox in mailboxes:
            mailbox.put(Message(packet, acknowledge))
        if mailboxes[0] is self._strays:
            self._drop_hopeless_strays()
            self._stray_timer = self._stray_timer or self._loop.call_later(STRAY_PATIENCE_S, self._mention_strays)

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
        return [mailbox for mailbox in candidates if matches(mailbox.name, packet.topic)] or [self._strays]

    def _acknowledge(self, receipt: _Receipt) -> None:
        if threading.get_ident() != self._thread:
            with suppress(RuntimeError):  # the client has closed, so the message stays unacknowledged
                self._loop.call_soon_threadsafe(self._acknowledge, receipt)
            return
        receipt.holders -= 1
        if not receipt.holders and self._receipts.get(receipt.packet_id) is receipt:
            self._answer(receipt)

    def _answer(self, receipt: _Receipt) -> None:
        if receipt.qos == 1:
            del self._receipts[receipt.packet_id]
        if self._connection:
            self._connection.send((PubAck if receipt.qos == 1 else PubRec)(receipt.packet_id))

    def _drop_hopeless_strays(self) -> None:
        if not self._durable and not self._subscribing:
            for message in self._strays.extract(lambda _: True):
                message.ack()

    def _mention_strays(self) -> None:
        self._stray_timer = None
        if self._strays:
            log.warning(
                "%d messages, the first to %s, wait for a subscription that this session made earlier; "
                "subscribe to it again or unsubscribe from it, or they will hold up the others",
                len(self._strays),
                quoted(next(iter(self._strays)).topic),
            )
