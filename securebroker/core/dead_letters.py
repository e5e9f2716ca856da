"""Messages that broke a rule, on their way to the store. The store drops the oldest of a kind to keep its bounds."""

import math
from collections.abc import Iterable

from msgspec import structs

from ..message import Envelope
from ..records import Kind
from ..store.interface import Changes, Letter, LetterChanges
from .journal import Journal
from .quotas import KIB, MIB, Quotas

# A refused message is on disk before it is answered, since a 3.1.1 publisher takes the answer for a yes. Every
# client waits for such a commit, so a lasting flood gets only a few, and the rest of it waits for the tick's end.
MAX_SYNCS = 2000
SYNCS_PER_TICK = 10
FLUSH_BYTES = MIB  # letters that are written without waiting for the tick's end
MAX_UNWRITTEN_BYTES = 16 * MIB  # further letters are dropped, and counted, until the disk catches up
CUT_PAYLOAD_BYTES = KIB  # what is kept of a payload that would take over half of the allowance
ROW_BYTES = 64  # what a letter takes on disk beyond its texts


class DeadLetters:
    def __init__(self, journal: Journal, quotas: Quotas) -> None:
        self._journal = journal
        self._bounds = quotas.max_dead_letters, quotas.max_dead_letter_bytes
        self._max_size = (quotas.max_dead_letter_bytes or math.inf) / 2
        self._syncs_left = MAX_SYNCS
        self._start_afresh()
        journal.defer(self)  # the bounds may be lower than in the last run

    def _start_afresh(self) -> None:
        self._unsaved = LetterChanges(*self._bounds)
        self._unsaved_retained: dict[str, list[Letter]] = {}
        self._bytes = 0

    def add(self, kind: Kind, message: Envelope, code: int, reason: str) -> None:
        texts = f"{message.topic}{message.sender}{message.client_id}{reason}".encode()
        rest, payload_bytes = ROW_BYTES + len(texts) + len(message.properties), len(message.payload)
        if rest + payload_bytes > self._max_size:
            message = structs.replace(message, payload=message.payload[:CUT_PAYLOAD_BYTES])
        size = rest + len(message.payload)
        self._journal.defer(self)
        if size > self._max_size or self._bytes >= MAX_UNWRITTEN_BYTES:
            self._unsaved.dropped[kind.value] += 1
            return
        self._unsaved.added.append(letter := Letter(kind.value, message, code, reason, payload_bytes, size))
        self._bytes += size
        if message.retain:
            self._unsaved_retained.setdefault(message.topic, []).append(letter)
        if message.qos and kind is Kind.REFUSED and self._syncs_left and not self._journal.includes(self):
            self._syncs_left -= 1
            self.save_now()
        elif self._bytes >= FLUSH_BYTES:
            self.save_now()

    def supersede(self, topic: str) -> None:
        """A newer message has set or cleared what `topic` retains, and replaying an older one must not undo that."""
        self._unsaved.superseded.add(topic)
        for letter in self._unsaved_retained.pop(topic, ()):
            letter.is_superseded = True
        self._journal.defer(self)

    def remove(self, ids: Iterable[int]) -> None:
        self._unsaved.removed += ids
        self.save_now()

    def tick(self) -> None:
        self._syncs_left = min(MAX_SYNCS, self._syncs_left + SYNCS_PER_TICK)

    def save_now(self) -> None:
        self._journal.include(self)
        self._journal.sync()

    async def flush(self) -> None:
        if self._unsaved != LetterChanges(*self._bounds):
            self.save_now()
            await self._journal.completed()

    def save(self, changes: Changes) -> None:
        changes.letters = self._unsaved
        self._start_afresh()
