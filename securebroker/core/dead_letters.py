"""Messages that broke a rule, on their way to the store. The store drops the oldest of a kind to keep its bounds."""

from collections import Counter
from collections.abc import Iterable

from msgspec import structs

from ..message import Envelope
from ..records import Kind
from ..store.interface import Changes, Letter, LetterChanges
from .journal import Journal
from .quotas import KIB, MIB, Quotas

# A letter is on disk before its message is answered. Beyond this many such commits in a tick, it waits for the
# tick's end instead, so that bad messages cannot make all the others wait for the disk.
MAX_SYNCS_PER_TICK = 10
FLUSH_BYTES = MIB  # letters that are written without waiting for the tick's end
MAX_UNWRITTEN_BYTES = 16 * MIB  # further letters are dropped, and counted, until the disk catches up
CUT_PAYLOAD_BYTES = KIB  # what is kept of a payload that is larger than the whole allowance


class DeadLetters:
    def __init__(self, journal: Journal, quotas: Quotas) -> None:
        self._journal = journal
        self._max_count, self._max_bytes = quotas.max_dead_letters, quotas.max_dead_letter_bytes
        self._added: list[Letter] = []
        self._removed: list[int] = []
        self._dropped: Counter[str] = Counter()
        self._bytes = self._syncs = 0
        journal.defer(self)  # the bounds may be lower than in the last run

    def add(self, kind: Kind, message: Envelope, code: int, reason: str) -> None:
        if self._bytes >= MAX_UNWRITTEN_BYTES:
            self._dropped[kind.value] += 1
            return
        letter = Letter(kind.value, message, code, reason, len(message.payload))
        if self._max_bytes and letter.size > self._max_bytes:
            letter.message = structs.replace(message, payload=message.payload[:CUT_PAYLOAD_BYTES], properties=b"")
        self._added.append(letter)
        self._bytes += letter.size
        if message.qos and kind is Kind.REFUSED and self._syncs < MAX_SYNCS_PER_TICK:
            self._syncs += not self._journal.includes(self)
            self.save_now()
        elif self._bytes >= FLUSH_BYTES:
            self.save_now()
        else:
            self._journal.defer(self)

    def remove(self, ids: Iterable[int]) -> None:
        self._removed += ids
        self.save_now()

    def tick(self) -> None:
        self._syncs = 0

    def save_now(self) -> None:
        self._journal.include(self)
        self._journal.sync()

    @property
    def is_saved(self) -> bool:
        return not self._added

    def save(self, changes: Changes) -> None:
        changes.letters = LetterChanges(self._added, self._removed, self._dropped, self._max_count, self._max_bytes)
        self._added, self._removed, self._dropped, self._bytes = [], [], Counter(), 0
