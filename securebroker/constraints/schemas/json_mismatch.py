"""Says where a document fails its JSON Schema, as long as finding out is cheap.

To explain a failure, the library goes down every branch of the schema and keeps every error with its path. For a
hostile document that takes exponential time, or gigabytes.
"""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from ...logs import printable, quoted
from ..readers import children_of

MAX_ERRORS = 50_000  # by a generous estimate; beyond it, a refusal does not say where the mismatch is
BYTES_PER_ERROR = 100  # a path or a value of this length costs as much as one more error
MESSAGE_CHARS = 120

_REFERENCES = {"$ref", "$dynamicRef", "$recursiveRef"}
_SEVERAL = ("allOf", "anyOf", "oneOf", "dependencies", "dependentSchemas", "patternProperties")
_SINGLE = {*_REFERENCES, "if", "then", "not", "contains", "unevaluatedItems", "unevaluatedProperties"}
_DESCENDING = {"properties", "additionalProperties", "items", "prefixItems"}


class Mismatches:
    def __init__(self, validate: Callable[[Any], object], parts: list[dict[str, Any]]) -> None:
        """`validate` raises ValueError, and `parts` are all the objects of its schema."""
        self._validate = validate
        self._branches = max(map(_branches, parts), default=1)
        self._collects_errors = any(part.keys() & {"anyOf", "oneOf"} for part in parts)
        self._may_recurse = any(_REFERENCES & part.keys() for part in parts)

    def describe(self, document: Any) -> str:
        has_branches = self._collects_errors or (self._may_recurse and self._branches > 1)
        if has_branches and not self._is_cheap(document):
            return "a mismatch, in a document too large or deep to say where"
        try:
            self._validate(document)
        except ValueError as error:
            return f"a mismatch {explain(error)}"
        raise AssertionError("only a refused document is described")

    def _is_cheap(self, document: Any) -> bool:
        level, ways, path_bytes = [document], self._branches, 0
        errors = ways * len(msgspec.json.encode(document)) // BYTES_PER_ERROR
        while level and errors <= MAX_ERRORS:
            errors += ways * (len(level) * (1 + path_bytes // BYTES_PER_ERROR) + _text_bytes(level) // BYTES_PER_ERROR)
            path_bytes += max((len(key) for value in level if type(value) is dict for key in value), default=0)
            ways *= self._branches if self._may_recurse else 1
            level = children_of(level)
        return errors <= MAX_ERRORS


def _branches(part: dict[str, Any]) -> int:
    """In how many ways this part can look at the same value."""
    listed = sum(len(part[key]) for key in _SEVERAL if isinstance(part.get(key), list | dict))
    return max(1, listed + len(part.keys() & _SINGLE) + bool(part.keys() & _DESCENDING))


def _text_bytes(values: Iterable[Any]) -> int:
    return sum(len(value) for value in values if type(value) is str)


def explain(error: Exception) -> str:
    steps = getattr(error, "instance_path", [])
    pointer = "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in steps)
    message = getattr(error, "message", str(error))
    if len(message) > MESSAGE_CHARS:  # the value comes first and may be huge; the verdict comes last
        message = f"{message[: MESSAGE_CHARS // 3]} ... {message[-2 * MESSAGE_CHARS // 3 :]}"
    return f"at {quoted(pointer) if pointer else 'the top'}: {printable(message)}"
