"""What every kind of validator comes to."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from msgspec import Struct

from .java_types import FINAL_CLASSES

Range = tuple[float, float]

# Kinds of value that exclude each other. Some numbers, such as +7 and .5, are not JSON.
INTS = frozenset({"int", "loose int"})
NUMBERS = INTS | {"fraction", "loose fraction"}
JSON = frozenset({"int", "fraction", "bool", "object", "array", "other JSON"})
TEXT = NUMBERS | JSON | {"other text"}
JAVA = FINAL_CLASSES | {"other Java"}
ANY = TEXT | JAVA | {"other bytes"}


class Domain(Struct, frozen=True):
    """An outer bound on what a validator accepts: enough to notice that one excludes or implies another."""

    kinds: frozenset[str] = ANY
    lengths: Range = (0, math.inf)
    values: Range = (-math.inf, math.inf)
    is_exact: bool = False
    """The validator accepts all of it."""

    def __and__(self, other: "Domain") -> "Domain":
        return Domain(self.kinds & other.kinds, _both(self.lengths, other.lengths), _both(self.values, other.values))

    def __le__(self, other: "Domain") -> bool:
        return self & other == self & self

    @property
    def is_empty(self) -> bool:
        return not self.kinds or self.lengths[0] > self.lengths[1] or self.values[0] > self.values[1]


def _both(a: Range, b: Range) -> Range:
    return a if a is b else (max(a[0], b[0]), min(a[1], b[1]))


class Validator(Struct, frozen=True):
    read: Callable[[bytes], Any] | None
    """Validators with the same reader share its result, so a payload is decoded once. None takes the Envelope."""
    accepts: Callable[[Any], object] = lambda _: True
    """Like `read`, it may raise Unreadable."""
    describe: Callable[[Any], str] = str
    """Completes "got ..." for a value that was not accepted."""
    domain: Domain = Domain()
    doubts: Sequence[str] = ()
    """Why the rule may not be what its writer meant."""
    field: tuple[tuple[str, ...], Domain] | None = None
    """The path and the domain of the one field that it checks where present."""
    requires: tuple[str, ...] = ()
    """The path of the field that it demands."""
    choices: frozenset[bytes] | None = None
    """All the payloads that it accepts, if they can be listed."""
    meaning: Hashable = None
    """Equal for validators that do the same, unless an exact `domain` says it all."""
