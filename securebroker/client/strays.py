"""Messages for subscriptions that the session has, but that the program has not yet asked for in this run."""

from collections.abc import Callable
from dataclasses import dataclass

from ..message import MEMORY_OVERHEAD_BYTES
from ..mqtt.packets import Publish
from ..topics import matches
from .mailbox import MAX_UNREAD_BYTES, Mailbox
from .message import Message


@dataclass(slots=True, eq=False)
class Stray:
    packet: Publish
    hold: Callable[[], Callable[[], None] | None]
    """Keeps the message unacknowledged until the function that it returns is called."""
    awaited: set[int]
    """The identifiers of the subscriptions that it came for and that have not had it."""
    served: bool
    """Some subscription has had it."""
    release: Callable[[], None] | None = None


class Strays:
    def __init__(self) -> None:
        self.waiting: list[Stray] = []
        self._overflowed: set[int] = set()
        """The identifiers whose QoS 0 messages have found no room here."""
        self._bytes = 0

    def add(self, stray: Stray) -> None:
        if not stray.packet.qos and self._bytes >= MAX_UNREAD_BYTES:
            self._overflowed |= stray.awaited
            return
        stray.release = stray.hold()
        self.waiting.append(stray)
        self._bytes += _cost(stray)

    def claim(self, mailbox: Mailbox, identifier: int) -> None:
        """Gives a new subscription what has been waiting for it."""
        for stray in self.waiting:
            # Going by the topic as well lets a changed filter inherit the old one's backlog.
            if (identifier in stray.awaited or not stray.served) and matches(mailbox.name, stray.packet.topic):
                mailbox.put(Message(stray.packet, stray.hold()))
                stray.awaited.discard(identifier)
                stray.served = True
        if identifier in self._overflowed:
            self._overflowed.remove(identifier)
            mailbox.note_gap("too many QoS 0 messages came before the program subscribed")
        self.let_go(lambda stray: stray.served and not stray.awaited)

    def renounce(self, topic_filter: str, identifier: int) -> None:
        """Lets go of what waits for this subscription and no other."""
        self._overflowed.discard(identifier)
        self.let_go(lambda stray: stray.awaited <= {identifier} and matches(topic_filter, stray.packet.topic))
        for stray in self.waiting:
            stray.awaited.discard(identifier)

    def let_go(self, is_done: Callable[[Stray], bool]) -> None:
        waiting, self.waiting = self.waiting, []
        for stray in waiting:
            if not is_done(stray):
                self.waiting.append(stray)
                continue
            self._bytes -= _cost(stray)
            if stray.release:
                stray.release()


def _cost(stray: Stray) -> int:
    return len(stray.packet.payload) + len(stray.packet.topic) + 3 * MEMORY_OVERHEAD_BYTES
