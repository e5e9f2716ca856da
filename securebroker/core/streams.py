"""Queued messages. Each filter has one stream, and each subscription only a position in it.

So a publish costs the same for one absent subscriber as for a thousand. Positions count a stream's messages:

    floor            tail_start          visible           end
      | only on disk     | also in memory   | not committed |

The tail is what connected subscribers are about to read. A stream with a durable cursor writes every message in
the batch that accepted it; any other writes only when its tail has to go. Either way, every position from the
lowest cursor on is in the tail or on disk, unless a limit has put it below the floor.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Protocol

from ..message import MEMORY_OVERHEAD_BYTES, Envelope, sizes
from ..store.interface import CHUNK_BYTES, Changes, Chunk, SavedStream, Store
from ..topics import TopicTree
from .delivery import Burst, Interest
from .journal import Journal
from .quotas import Quotas


class Subscriber(Protocol):
    identity: str

    def offer(self, burst: Burst, interest: Interest) -> None:
        """Takes QoS 0 messages, which pass the streams by."""

    def wake(self, cursor: "Cursor") -> None:
        """Learns that `cursor` has more to read. A `pump` follows."""

    def pump(self) -> None: ...

    def fell_behind(self, cursor: "Cursor") -> None:
        """Learns that `cursor` has dropped out of the tail, or below the floor."""


@dataclass(slots=True, eq=False)
class Cursor:
    stream: "Stream"
    subscriber: Subscriber
    interest: Interest
    position: int
    durable: bool = False


@dataclass(slots=True, eq=False)
class Stream:
    id: int
    filter: str
    cursors: dict[Cursor, None] = field(default_factory=dict)
    readers: dict[Cursor, None] = field(default_factory=dict)
    """The cursors of connected sessions."""
    durable_cursors: int = 0

    tail: list[Envelope] = field(default_factory=list)
    floor: int = 0
    tail_start: int = 0
    visible: int = 0
    sealed: int = 0
    """The end as of the last batch that closed. `offset` and `tail_bytes` count up to here."""
    written: int = 0
    """The end of what has been handed to the store."""
    trimmed: int = 0
    """What the store has been told to delete ends here."""

    offset: int = 0
    """The size of all that the stream has held."""
    tail_bytes: int = 0

    in_store: bool = False
    seeking_floor: bool = False

    @property
    def end(self) -> int:
        return self.tail_start + len(self.tail)

    @property
    def memory(self) -> int:
        return self.tail_bytes + len(self.tail) * MEMORY_OVERHEAD_BYTES

    def resume_at(self, position: int) -> None:
        self.tail_start = self.visible = self.sealed = self.written = max(position, self.end)

    def seal(self) -> int:
        """Counts in the messages of the batch that is closing. Returns the memory that they take."""
        fresh = self.tail[self.sealed - self.tail_start :]
        size = sum(sizes(fresh))
        self.sealed += len(fresh)
        self.offset += size
        self.tail_bytes += size
        return size + len(fresh) * MEMORY_OVERHEAD_BYTES

    def write(self, changes: Changes) -> None:
        """Adds to `changes` all that is sealed and that the store has not been given."""
        if not self.in_store:
            changes.streams[self.id] = self.filter
            self.in_store = True
        position = max(self.written, self.tail_start)
        messages = self.tail[position - self.tail_start : self.sealed - self.tail_start]
        self.written = self.sealed
        weights = sizes(messages)
        offset = self.offset - sum(weights)
        start, chunk_offset = 0, offset
        for stop, size in enumerate(weights, 1):
            offset += size
            if offset - chunk_offset >= CHUNK_BYTES or stop == len(weights):
                changes.chunks.append(Chunk(self.id, position + stop, offset, messages[start:stop]))
                start, chunk_offset = stop, offset

    def forget_below(self, position: int) -> int:
        """Shortens the tail. Returns the memory that this frees."""
        surplus = max(0, position - self.tail_start)
        size = self.tail_bytes if position == self.sealed else sum(sizes(self.tail[:surplus]))
        del self.tail[:surplus]
        self.tail_start += surplus
        self.tail_bytes -= size
        return size + surplus * MEMORY_OVERHEAD_BYTES


class Streams:
    def __init__(self, journal: Journal, quotas: Quotas) -> None:
        self._journal = journal
        self._quotas = quotas
        self._on_change: Callable[[str], None] = lambda _: None
        self._tree: TopicTree[Stream] = TopicTree()
        self._ids = count(1)
        self._grown: dict[Stream, None] = {}  # in the open batch
        self._stirred: dict[Stream, None] = {}  # since the last tick
        self._warm: dict[Stream, None] = {}  # with a tail
        self._memory = 0
        self._shedding = False

    def watch(self, on_change: Callable[[str], None]) -> None:
        """`on_change` hears of each filter that comes or goes, or whose readers change."""
        self._on_change = on_change

    def restore(self, saved: dict[int, SavedStream], used: set[int]) -> dict[int, Stream]:
        """Recreates the streams in `used`. The others served sessions that ended with the last run."""
        self._ids = count(max(saved, default=0) + 1)
        self._journal.changes.streams |= dict.fromkeys(saved.keys() - used)
        streams = {}
        for key in sorted(used):
            stream = streams[key] = Stream(key, saved[key].filter)
            stream.resume_at(saved[key].stop)
            stream.offset = saved[key].stop_offset
            stream.floor = max(0, stream.end - self._quotas.max_queued)
            stream.in_store = True
            self._tree.put(stream.filter, stream)
            self._stirred[stream] = None
        return streams

    def matching(self, topic: str) -> list[Stream]:
        return self._tree.matching(topic)

    def open_cursor(
        self, topic_filter: str, subscriber: Subscriber, interest: Interest, position: int | None = None
    ) -> Cursor:
        """A cursor at the end of the filter's stream, or at a saved `position`."""
        stream = self._tree.get(topic_filter)
        if stream is None:
            stream = Stream(next(self._ids), topic_filter)
            self._tree.put(topic_filter, stream)
            self._on_change(topic_filter)
        if position is not None:
            stream.resume_at(position)  # a stream that was read to its end has no chunk left to say so
        cursor = Cursor(stream, subscriber, interest, stream.end if position is None else position)
        stream.cursors[cursor] = None
        return cursor

    def set_reading(self, cursor: Cursor, reading: bool) -> None:
        if reading:
            cursor.stream.readers[cursor] = None
        else:
            cursor.stream.readers.pop(cursor, None)
        self._on_change(cursor.stream.filter)

    def set_durable(self, cursor: Cursor, durable: bool) -> None:
        cursor.stream.durable_cursors += durable - cursor.durable
        cursor.durable = durable
        if durable:
            self._grow(cursor.stream)  # its tail, and the stream itself, may not be in the store yet

    def close_cursor(self, cursor: Cursor) -> None:
        stream = cursor.stream
        self.set_durable(cursor, False)
        self.set_reading(cursor, False)
        del stream.cursors[cursor]
        self._stirred[stream] = None
        if not stream.cursors:
            self._tree.remove(stream.filter)
            if stream.in_store:
                self._journal.changes.streams[stream.id] = None

    def append(self, streams: list[Stream], messages: list[Envelope]) -> None:
        for stream in streams:
            stream.tail += messages
            self._grow(stream)

    def note_progress(self, stream: Stream) -> None:
        self._stirred[stream] = None

    def _grow(self, stream: Stream) -> None:
        if not self._grown:
            self._journal.include(self)
        self._grown[stream] = None

    def save(self, changes: Changes) -> None:
        grown, self._grown = self._grown, {}
        for stream in grown:
            self._memory += stream.seal()
            if stream.durable_cursors:
                stream.write(changes)
                self._journal.sync()
        self._warm |= grown
        self._stirred |= grown
        self._journal.after(partial(self._reveal, grown))

    def _reveal(self, grown: dict[Stream, None]) -> None:
        """Delivers a committed batch. All of it shows before any is read, or order across streams would break."""
        subscribers: dict[Subscriber, None] = {}
        for stream in grown:
            stream.visible = stream.sealed
            for cursor in stream.readers:
                cursor.subscriber.wake(cursor)
                subscribers[cursor.subscriber] = None
        for subscriber in subscribers:
            subscriber.pump()
        for stream in grown:
            stream.floor = max(stream.floor, stream.visible - self._quotas.max_queued)
            self._shorten_tail(stream)
        if self._memory > self._quotas.max_tail_bytes and not self._shedding:
            self._shedding = True
            self._journal.background(self._shed)
        if self._memory > 2 * self._quotas.max_tail_bytes:
            self._journal.sync()  # the disk is not keeping up, so the next batch queues behind the shedding

    def _shorten_tail(self, stream: Stream) -> None:
        needed = min([stream.visible, *[cursor.position for cursor in stream.readers]])
        if stream.durable_cursors:  # one that has only just become durable may be absent, with nothing written yet
            needed = min(needed, stream.written)
        self._memory -= stream.forget_below(needed)
        if not stream.tail:
            self._warm.pop(stream, None)

    async def _shed(self, store: Store) -> None:
        """Moves the longest tails to disk, down to half of the budget. Other subscribers go on meanwhile."""
        changes, shed = Changes(), {}
        excess = self._memory - self._quotas.max_tail_bytes // 2
        for stream in sorted(self._warm, key=attrgetter("memory"), reverse=True):
            if excess > 0 and stream.cursors:
                excess -= stream.memory
                stream.write(changes)
                shed[stream] = stream.visible
        if changes.chunks or changes.streams:
            await store.commit(changes)
        for stream, position in shed.items():
            for cursor in stream.readers:
                if cursor.position < position - self._quotas.max_in_flight:
                    cursor.subscriber.fell_behind(cursor)
            self._memory -= stream.forget_below(position)
            self._stirred[stream] = None
        self._shedding = False

    def tick(self) -> None:
        """Counts what limits have dropped, and frees what no cursor needs. A checkpoint must follow at once:
        the trims are only right together with the positions that it saves.
        """
        stirred, self._stirred = self._stirred, {}
        for stream in stirred:
            self._shorten_tail(stream)
            if not stream.cursors:
                continue
            for cursor in stream.cursors:
                if cursor.position < stream.floor:
                    cursor.subscriber.fell_behind(cursor)
            lowest = min(cursor.position for cursor in stream.cursors)
            if (unneeded := min(lowest, stream.written)) > stream.trimmed:
                self._journal.changes.trims[stream.id] = stream.trimmed = unneeded
            if lowest < stream.written and stream.offset > self._quotas.max_queued_bytes and not stream.seeking_floor:
                stream.seeking_floor = True
                self._journal.background(partial(self._raise_floor, stream))

    async def _raise_floor(self, stream: Stream, store: Store) -> None:
        """Applies the limit in bytes. Only the store knows the sizes of the messages that it has."""
        offset = stream.offset
        position = await store.find_offset(stream.id, offset - self._quotas.max_queued_bytes)
        stream.seeking_floor = False
        floor = max(stream.floor, min(position or 0, stream.visible))
        if floor > stream.floor or stream.offset > offset:
            stream.floor = floor
            self._stirred[stream] = None
