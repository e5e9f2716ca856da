"""JSON Schema keywords that the library's own code would let a payload stall."""

from collections.abc import Callable
from decimal import Context, Decimal
from functools import partial
from typing import Any

from ..readers import MAX_VALUES, Unreadable

MAX_COMPARED_VALUES = 2 * MAX_VALUES  # for uniqueItems, in one message; arrays within arrays are counted again

_EXACT = Context(prec=10_000)  # more digits than the quotient of any two numbers in JSON that is read


class Keywords:
    """For one schema."""

    def __init__(self) -> None:
        self.table = {"uniqueItems": partial(_UniqueItems, self), "multipleOf": _MultipleOf}
        self.counts_work = False
        self.compared = 0

    def bounded(self, validate: Callable[[Any], object]) -> Callable[[Any], object]:
        def validate_within_bounds(document: Any) -> object:
            self.compared = 0
            result = validate(document)
            if self.compared > MAX_COMPARED_VALUES:  # whatever the result, as `not` turns a failure around
                raise Unreadable(f"more than {MAX_COMPARED_VALUES} values to compare for uniqueItems")
            return result

        return validate_within_bounds if self.counts_work else validate


class _UniqueItems:
    """The library's takes quadratic time on large integers that are close together."""

    def __init__(self, keywords: Keywords, _: object, value: object, __: object) -> None:
        if not isinstance(value, bool):
            raise ValueError("uniqueItems must be true or false")
        self._wanted = value
        self._keywords = keywords
        keywords.counts_work = True

    def validate(self, instance: Any) -> None:
        if self._wanted and type(instance) is list and len(instance) > 1:
            seen = set()
            for item in instance:
                if (text := self._canonical(item)) in seen:
                    raise ValueError("the array holds an item twice")
                seen.add(text)

    def _canonical(self, value: Any) -> str:
        """A text that is the same for values that JSON Schema calls equal."""
        self._keywords.compared += 1 + (len(value) // 1000 if type(value) is str else 0)
        if self._keywords.compared > MAX_COMPARED_VALUES:
            raise ValueError("there is too much to compare")
        if type(value) is dict:
            return (
                "{" + ",".join(f"{self._canonical(key)}:{self._canonical(value[key])}" for key in sorted(value)) + "}"
            )
        if type(value) is list:
            return "[" + ",".join(map(self._canonical, value)) + "]"
        is_whole = type(value) is int or (type(value) is float and value.is_integer())
        return hex(int(value)) if is_whole else repr(value)


class _MultipleOf:
    """The library's takes tens of microseconds for each number such as 1e308."""

    def __init__(self, _: object, value: Any, __: object) -> None:
        if type(value) not in (int, float) or value <= 0:
            raise ValueError("multipleOf must be a number above 0")
        self._step = Decimal(repr(value))

    def validate(self, instance: Any) -> None:
        if type(instance) in (int, float) and _EXACT.remainder(Decimal(repr(instance)), self._step):
            raise ValueError(f"{instance} is not a multiple of {self._step}")
