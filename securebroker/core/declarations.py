"""The topics that clients have created."""

from collections.abc import Callable

from ..errors import Rejected
from ..mqtt.reasons import Reason
from .journal import Journal
from .quotas import Quotas

NAME_OVERHEAD_BYTES = 150  # what one costs in memory beyond its name


class Declarations:
    def __init__(self, journal: Journal, quotas: Quotas, saved: set[str]) -> None:
        self.names = saved
        self.are_required = quotas.only_declared_topics
        self.on_change: Callable[[str], None] = lambda _: None
        self._journal = journal
        self._max_bytes = quotas.max_declared_bytes
        self._bytes = sum(map(_cost, saved))

    def add(self, topic: str) -> bool:
        """False if it was there. Raises Rejected if there is no room."""
        if topic in self.names:
            return False
        if self._bytes + _cost(topic) > self._max_bytes:
            raise Rejected(f"declared topics can take {self._max_bytes} bytes; delete some", Reason.QUOTA_EXCEEDED)
        self.names.add(topic)
        self._note(topic, True)
        return True

    def remove(self, topic: str) -> bool:
        if topic not in self.names:
            return False
        self.names.remove(topic)
        self._note(topic, None)
        return True

    def _note(self, topic: str, state: bool | None) -> None:
        self._bytes += _cost(topic) if state else -_cost(topic)
        self._journal.changes.topics[topic] = state
        self._journal.sync()
        self.on_change(topic)


def _cost(topic: str) -> int:
    return len(topic) + NAME_OVERHEAD_BYTES
