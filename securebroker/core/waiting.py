"""Publishes that a rate or a full queue holds up. Each client has a line, so that none overtakes another.

A held message is not acknowledged. At QoS 0 nobody would send it again, so it keeps its place when its client
leaves, and a connection that comes back under the same name queues behind it.
"""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Any, NamedTuple, Protocol

from ..message import MEMORY_OVERHEAD_BYTES, Envelope, sizes
from .dispatcher import Dispatcher
from .journal import Journal
from .quotas import Quotas
from .verdicts import Verdict

TURN = 64  # messages that one line passes on before the next has its turn
MAX_TURNS = 64  # in one go; then the connections are served again


class Progress(NamedTuple):
    done: int
    awaits: Hashable = None
    """What the first of the rest has to wait for."""


class Publisher(Protocol):
    """A client's connection."""

    def submit(self, messages: list[Envelope], tickets: Sequence[Any]) -> Progress:
        """Publishes messages of one QoS, and answers those that are done."""

    def set_crowded(self, is_crowded: bool) -> None:
        """Learns that its line has passed its bound, or is back within it."""


@dataclass(slots=True, eq=False)
class _Line:
    key: tuple[str, str]
    publisher: Publisher | None
    held: deque[tuple[Envelope, Any]] = field(default_factory=deque)
    memory: int = 0


class WaitingRoom:
    def __init__(self, dispatcher: Dispatcher, journal: Journal, quotas: Quotas) -> None:
        self.lines: dict[tuple[str, str], _Line] = {}
        """By identity and client id."""
        self._dispatcher = dispatcher
        self._journal = journal
        self._quotas = quotas
        self._by_cause: dict[Hashable, deque[_Line]] = {}
        self._due: dict[Hashable, None] = {}
        self._orphan_bytes = 0

    def publish(self, publisher: Publisher, messages: list[Envelope], tickets: Sequence[Any]) -> None:
        """Has `publisher` submit these messages, each with its ticket: now, or else when their turn comes."""
        key = messages[0].sender, messages[0].client_id
        if (line := self.lines.get(key) if self.lines else None) is None:
            done, awaits = publisher.submit(messages, tickets)
            if awaits is None:
                return
            messages, tickets = messages[done:], tickets[done:]
            line = self.lines[key] = _Line(key, publisher)
            self._by_cause.setdefault(awaits, deque()).append(line)
        self._set_publisher(line, publisher)
        line.held += zip(messages, tickets, strict=True)
        self._resize(line, _memory(messages))

    def leave(self, identity: str, client_id: str, *, is_trusted: bool = True) -> None:
        if (line := self.lines.get((identity, client_id))) is None:
            return
        # A request must not be performed for whoever connects next, with other credentials.
        kept = [m for m, _ in line.held if is_trusted and not m.qos and not m.topic.startswith("$CONTROL/")]
        self._set_publisher(line, None)
        self._resize(line, -line.memory)
        if self._orphan_bytes + _memory(kept) > self._quotas.max_orphan_bytes:
            self._dispatcher.give_up(kept, "its publisher left while it was held up, and too many such are waiting")
            kept = []
        line.held = deque((message, None) for message in kept)
        self._resize(line, _memory(kept))
        if not kept:
            del self.lines[line.key]

    def wake(self, cause: Hashable) -> None:
        if cause in self._by_cause:
            if not self._due:
                self._journal.after(self._serve_due)
            self._due[cause] = None

    def tick(self) -> None:
        """Rates have gone on, and the policies or the subscribers may have changed."""
        for cause in self._by_cause:
            self.wake(cause)

    def stop(self) -> None:
        for line in self.lines.values():
            self._dispatcher.give_up([message for message, _ in line.held], "the broker stopped while it was held up")
        self.lines.clear()
        self._by_cause.clear()

    def _serve_due(self) -> None:
        due, self._due = self._due, {}
        for cause in due:
            self._serve(cause)

    def _serve(self, cause: Hashable) -> None:
        lines = self._by_cause.get(cause)
        for _ in range(MAX_TURNS):
            if not lines:
                self._by_cause.pop(cause, None)
                return
            line = lines.popleft()
            done, awaits = self._take_turn(line) if line.held else Progress(0)
            if awaits == cause:  # one that got nowhere keeps its place
                (lines.append if done else lines.appendleft)(line)
                return
            if line.held:
                self._by_cause.setdefault(cause if awaits is None else awaits, deque()).append(line)
            elif self.lines.get(line.key) is line:
                del self.lines[line.key]
        self.wake(cause)

    def _take_turn(self, line: _Line) -> Progress:
        held, qos = line.held, line.held[0][0].qos
        turn = list(takewhile(lambda each: each[0].qos == qos, islice(held, TURN)))
        messages, tickets = [message for message, _ in turn], [ticket for _, ticket in turn]
        before = _memory(messages)
        if line.publisher:
            done, awaits = line.publisher.submit(messages, tickets)
        else:
            done, awaits = progress_of(self._dispatcher.publish(messages, may_wait=True))
        if line.held is not held:  # the connection has ended on one of them
            return Progress(done)
        for _ in range(done):
            held.popleft()
        self._resize(line, _memory(messages[done:]) - before)
        return Progress(done, awaits)

    def _set_publisher(self, line: _Line, publisher: Publisher | None) -> None:
        self._orphan_bytes += line.memory * ((publisher is None) - (line.publisher is None))
        line.publisher = publisher

    def _resize(self, line: _Line, change: int) -> None:
        line.memory += change
        if line.publisher:
            line.publisher.set_crowded(line.memory > self._quotas.max_held_bytes)
        else:
            self._orphan_bytes += change


def progress_of(verdicts: list[Verdict]) -> Progress:
    awaits = verdicts[-1].awaits
    return Progress(len(verdicts) - (awaits is not None), awaits)


def _memory(messages: list[Envelope]) -> int:
    return sum(sizes(messages)) + len(messages) * 2 * MEMORY_OVERHEAD_BYTES  # each has its ticket
