"""What new rules would make of messages that are retained or were captured."""

from collections import Counter
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from ..constraints import Constraints, Violation, first_violation
from ..message import Envelope

CACHED_TOPICS = 10_000

Fate = Literal["newly refused", "still refused", "warned of", "newly accepted"]


class Effect(Struct):
    place: str
    topic: str
    fate: Fate
    reason: str | None


class Impact:
    def __init__(self, old: Constraints, new: Constraints) -> None:
        self.tried = 0
        self.counts: Counter[Fate] = Counter()
        self._rules_for = [lru_cache(CACHED_TOPICS)(constraints.rules_for) for constraints in (old, new)]

    @property
    def summary(self) -> dict[str, int]:
        return {"messages tried": self.tried, "newly refused": 0, **{str(f): n for f, n in self.counts.items()}}

    def of(self, place: str, message: Envelope) -> Effect | None:
        """None for a message that passes before and after."""
        self.tried += 1
        if message.retain and not message.payload:  # it clears its topic
            return None
        before, after = (first_violation(rules_for(message.topic), message) for rules_for in self._rules_for)
        fate: Fate
        if _refuses(after):
            fate = "still refused" if _refuses(before) else "newly refused"
        elif after or _refuses(before):
            fate = "warned of" if after else "newly accepted"
        else:
            return None
        self.counts[fate] += 1
        return Effect(place, message.topic, fate, after.reason if after else None)


def _refuses(violation: Violation | None) -> bool:
    return violation is not None and not violation.rule.only_warns
