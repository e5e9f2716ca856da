"""Messages for subscriptions that the session has, but that the program has not yet asked for in this run."""

from collections.abc import Callable
from dataclasses import dataclass

from ..message import MEMORY_OVERHEAD_BYTES
from ..mqtt.packets import Publish
from ..topics import matches, split_shared
from .answers import DONE, UNREAD, Answer, label_of
from .mailbox import MAX_UNREAD_BYTES, Mailbox
from .message import Message


@dataclass(slots=True, eq=False)
class Stray:
    packet: Publish
    hold: Callable[[], Callable[[Answer], None] | None]
    """Keeps the message unacknowledged until the function that it returns is called."""
    awaited: set[int]
    """The identifiers of the subscriptions that it came for and that have not had it."""
    served: bool
    """Some subscription has had it."""
    release: Callable[[Answer], None] | None = None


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
            # Going by the topic as well lets a changed filter inherit the old one's backlog. A group's is not its.
            label = label_of(stray.packet)
            may_inherit = not (stray.served or label or mailbox.group)
            if (identifier in stray.awaited or may_inherit) and mailbox.matches(stray.packet):
                mailbox.put(Message(stray.packet, stray.hold(), label if mailbox.group else None))
                stray.awaited.discard(identifier)
                stray.served = True
        if identifier in self._overflowed:
            self._overflowed.remove(identifier)
            mailbox.note_gap("too many QoS 0 messages came before the program subscribed")
        self.let_go(lambda stray: stray.served and not stray.awaited)

    def renounce(self, topic_filter: str, identifier: int) -> None:
        """Lets go of what waits for this subscription and no other."""
        self._overflowed.discard(identifier)
        topics = split_shared(topic_filter)[1]
        self.let_go(lambda stray: stray.awaited <= {identifier} and matches(topics, stray.packet.topic))
        for stray in self.waiting:
            stray.awaited.discard(identifier)

    def forget(self, is_void: Callable[[Stray], bool]) -> list[Stray]:
        """Takes some out, and leaves them unanswered."""
        void = [stray for stray in self.waiting if is_void(stray)]
        self.waiting = [stray for stray in self.waiting if not is_void(stray)] if void else self.waiting
        self._bytes -= sum(map(_cost, void))
        return void

    def let_go(self, is_done: Callable[[Stray], bool]) -> None:
        for stray in self.forget(is_done):
            if stray.release:
                stray.release(UNREAD if label_of(stray.packet) and not stray.served else DONE)


def _cost(stray: Stray) -> int:
    return len(stray.packet.payload) + len(stray.packet.topic) + 3 * MEMORY_OVERHEAD_BYTES
