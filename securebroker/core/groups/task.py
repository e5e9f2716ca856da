"""A message from when a group takes it from its queue until a member is done with it."""

from msgspec import Struct

from ...message import Envelope
from ...store.interface import FlightRow


class Task(Struct, gc=False):
    sequence: int
    """Counts a group's tasks in the order of its queue."""
    message: Envelope | None
    """None while no member is online and only the store has it."""
    message_id: int
    size: int
    key: int | None = None
    """The CRC-32 of its key. Keys that collide are merely kept in order together."""
    is_out: bool = False
    """A member has it."""
    failures: int = 0
    due: float = 0
    """It is to be retried, and not before this time."""
    goes_alone: bool = False
    """Its next delivery is its last, and a member was lost over it. Alone, it can be told from its neighbours."""
    saved: bool | None = None
    """None if the store does not have it, and False if what it has is out of date."""

    @staticmethod
    def of(row: FlightRow) -> "Task":
        return Task(row.sequence, None, row.message_id, row.size, failures=row.failures, due=row.due, saved=True)

    @property
    def row(self) -> FlightRow:
        return FlightRow(self.sequence, self.message_id, self.size, 1, False, (), False, self.failures, self.due)
