"""The validators, by rule name. Each is built from a rule's value, and raises ValueError if it cannot be."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ..config.units import parse_size
from ..errors import did_you_mean
from ..logs import printable, quoted
from .java_stream import read_java
from .java_types import FINAL_CLASSES, WELL_KNOWN
from .readers import EXCERPT_CHARS, Unreadable, read_bool, read_json, read_number, read_text
from .schema import Schema

# Kinds of payload that exclude each other.
_NUMBERS = frozenset({"int", "fraction"})
_JSON = _NUMBERS | {"bool", "object", "array", "other JSON"}
_TEXT = _JSON | {"other text"}
_JAVA = FINAL_CLASSES | {"other Java"}
_ANY = _TEXT | _JAVA | {"other bytes"}


@dataclass(frozen=True, slots=True)
class Domain:
    """An outer bound on what a validator accepts: enough to notice two that exclude each other."""

    kinds: frozenset[str] = _ANY
    lengths: tuple[float, float] = (0, math.inf)
    values: tuple[float, float] = (-math.inf, math.inf)

    def meets(self, other: "Domain") -> bool:
        ranges = (self.lengths, other.lengths), (self.values, other.values)
        return bool(self.kinds & other.kinds) and all(a[0] <= b[1] and b[0] <= a[1] for a, b in ranges)


@dataclass(frozen=True, slots=True)
class Validator:
    read: Callable[[bytes], Any]
    """Validators with the same reader share its result, so a payload is decoded once."""
    accepts: Callable[[Any], bool] = lambda _: True
    describe: Callable[[Any], str] = str
    """Completes "got ..." for a value that was not accepted."""
    domain: Domain = Domain()
    doubts: Sequence[str] = ()
    """Why the rule may not be what its writer meant."""


@dataclass(frozen=True)
class Context:
    """What the validators of one file share."""

    folder: Path
    schemas: dict[Path, Schema] = field(default_factory=dict)


def _length_between(low: float, high: float) -> Validator:
    def describe(length: int) -> str:
        return "1 byte" if length == 1 else f"{length} bytes"

    return Validator(len, lambda length: low <= length <= high, describe, Domain(lengths=(low, high)))


def _show_number(number: float) -> str:
    return printable(str(number), EXCERPT_CHARS)


def _value_between(low: float, high: float) -> Validator:
    domain = Domain(_NUMBERS, values=(low, high))
    return Validator(read_number, lambda number: low <= number <= high, _show_number, domain)


def _bound(text: str) -> float:
    try:
        return read_number(text.encode())
    except Unreadable:
        raise ValueError(f"{quoted(text)} is not a number; write one such as -40 or 0.5") from None


def _json_kind(document: object) -> str:
    names = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
    return f"a JSON {names.get(type(document), 'number')}"


_TYPES = {
    "bytes": Validator(len),
    "text": Validator(read_text, domain=Domain(_TEXT)),
    "int": Validator(read_number, lambda number: type(number) is int, _show_number, Domain(frozenset({"int"}))),
    "float": Validator(read_number, domain=Domain(_NUMBERS)),
    "bool": Validator(read_bool, domain=Domain(frozenset({"bool"}), lengths=(4, 5))),
    "json": Validator(read_json, domain=Domain(_JSON)),
    "object": Validator(read_json, lambda value: type(value) is dict, _json_kind, Domain(frozenset({"object"}))),
    "array": Validator(read_json, lambda value: type(value) is list, _json_kind, Domain(frozenset({"array"}))),
}
_PYTHON_CLASSES = {
    "str": "text",
    "int": "int",
    "float": "float",
    "bool": "bool",
    "bytes": "bytes",
    "dict": "object",
    "list": "array",
}
_JAVA_NAME = r"(?!\d)[\w$]+(?:\.(?!\d)[\w$]+)*"
_JAVA_CLASS = re.compile(rf"{_JAVA_NAME}|\[+(?:[BZCSIFJD]|L{_JAVA_NAME};)")


def _type(name: str, _: Context) -> Validator:
    if name.lower() not in _TYPES:
        raise ValueError(f"unknown type {quoted(name)}; {did_you_mean(name, _TYPES)}")
    return _TYPES[name.lower()]


def _class(name: str, _: Context) -> Validator:
    if name in _PYTHON_CLASSES:
        return _TYPES[_PYTHON_CLASSES[name]]
    if not _JAVA_CLASS.fullmatch(name):
        raise ValueError(
            f"{quoted(name)} is not a Java class name; write one such as java.lang.String, "
            "or for an array the JVM's name, such as [B or [Ljava.lang.String;"
        )
    return Validator(
        read_java,
        lambda instance: name in instance.types,
        lambda instance: f"a {printable(instance.class_name)}",
        Domain(frozenset({name}) if name in FINAL_CLASSES else _JAVA),
        _likely_class(name),
    )


def _likely_class(name: str) -> list[str]:
    """No JVM is at hand to say that a class exists, but a near miss of a well-known one is worth a word."""
    if name in WELL_KNOWN or ("." in name and not name.lower().startswith("java.")):
        return []
    near = [known for known in WELL_KNOWN if known.lower().endswith(f".{name.lower()}")]
    near = near or get_close_matches(name, WELL_KNOWN, n=1, cutoff=0.9)
    return [f"did you mean '{known}'?" for known in near[:1]]


def _schema(name: str, context: Context) -> Validator:
    # Written with Windows's separators, a path should still load on the server that it is copied to.
    path = context.folder / name.replace("\\", "/")
    if path not in context.schemas:
        context.schemas[path] = Schema(path)
    schema = context.schemas[path]
    return Validator(read_json, schema.accepts, schema.describe, Domain(_JSON), schema.doubts)


VALIDATORS: dict[str, Callable[[str, Context], Validator]] = {
    "length": lambda text, _: _length_between(parse_size(text), parse_size(text)),
    "min_length": lambda text, _: _length_between(parse_size(text), math.inf),
    "max_length": lambda text, _: _length_between(0, parse_size(text)),
    "type": _type,
    "class": _class,
    "min": lambda text, _: _value_between(_bound(text), math.inf),
    "max": lambda text, _: _value_between(-math.inf, _bound(text)),
    "schema": _schema,
}
