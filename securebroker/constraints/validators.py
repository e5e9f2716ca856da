"""The validators, by rule name. Each is built from a rule's value, and raises ValueError if it cannot be."""

import math
import re
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path

from ..config.blocks import Word
from ..config.lists import read_list
from ..config.units import parse_size
from ..errors import did_you_mean
from ..logs import printable, quoted
from .checks import Checks
from .java_stream import read_java
from .java_types import FINAL_CLASSES, WELL_KNOWN
from .patterns import pattern
from .readers import EXCERPT_CHARS, excerpt, json_kind, parse_bound, read_bool, read_json, read_number, read_text
from .schemas import load_schema
from .validator import INTS, JAVA, JSON, NUMBERS, TEXT, Domain, Validator


class Context:
    """What the validators of one file share."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checks = Checks(folder)


def _length_between(low: float, high: float) -> Validator:
    def describe(length: int) -> str:
        return "1 byte" if length == 1 else f"{length} bytes"

    return Validator(len, lambda length: low <= length <= high, describe, Domain(lengths=(low, high), is_exact=True))


def _show_number(number: float) -> str:
    return printable(str(number), EXCERPT_CHARS)


def _value_between(low: float, high: float) -> Validator:
    domain = Domain(NUMBERS, values=(low, high), is_exact=True)
    return Validator(read_number, lambda number: low <= number <= high, _show_number, domain)


def _all_of(*kinds: str) -> Domain:
    return Domain(frozenset(kinds), is_exact=True)


_TYPES = {
    "bytes": Validator(len, domain=Domain(is_exact=True)),
    "text": Validator(read_text, domain=_all_of(*TEXT)),
    "int": Validator(read_number, lambda number: type(number) is int, _show_number, _all_of(*INTS)),
    "float": Validator(read_number, domain=_all_of(*NUMBERS)),
    "bool": Validator(read_bool, domain=Domain(frozenset({"bool"}), lengths=(4, 5), is_exact=True)),
    "json": Validator(read_json, domain=_all_of(*JSON)),
    "object": Validator(read_json, lambda value: type(value) is dict, json_kind, _all_of("object")),
    "array": Validator(read_json, lambda value: type(value) is list, json_kind, _all_of("array")),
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


def _type(name: str) -> Validator:
    if name.lower() not in _TYPES:
        raise ValueError(f"unknown type {quoted(name)}; {did_you_mean(name, _TYPES)}")
    return _TYPES[name.lower()]


def _class(name: str) -> Validator:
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
        Domain(frozenset({name}) if name in FINAL_CLASSES else JAVA),
        _likely_class(name),
        meaning=("class", name),
    )


def _likely_class(name: str) -> list[str]:
    """No JVM is at hand to say that a class exists, but a near miss of a well-known one is worth a word."""
    if name in WELL_KNOWN or ("." in name and not name.lower().startswith("java.")):
        return []
    near = [known for known in WELL_KNOWN if known.lower().endswith(f".{name.lower()}")]
    near = near or get_close_matches(name, WELL_KNOWN, n=1, cutoff=0.9)
    return [f"did you mean '{known}'?" for known in near[:1]]


def _enum(value: Word) -> Validator:
    choices = frozenset(item.encode() for item in read_list(value))
    return Validator(bytes, choices.__contains__, excerpt, choices=choices, meaning=choices)


def _retain(word: str) -> Validator:
    if word.lower() != "never":
        raise ValueError(f"{quoted(word)} means nothing here; write retain=never, or leave the rule out")
    return Validator(None, lambda message: not message.retain, lambda _: "a retained message", meaning="never retain")


VALIDATORS: dict[str, Callable[[Word, Context], Validator]] = {
    "length": lambda value, _: _length_between(parse_size(value.text), parse_size(value.text)),
    "min_length": lambda value, _: _length_between(parse_size(value.text), math.inf),
    "max_length": lambda value, _: _length_between(0, parse_size(value.text)),
    "type": lambda value, _: _type(value.text),
    "class": lambda value, _: _class(value.text),
    "min": lambda value, _: _value_between(parse_bound(value.text), math.inf),
    "max": lambda value, _: _value_between(-math.inf, parse_bound(value.text)),
    "enum": lambda value, _: _enum(value),
    "pattern": lambda value, _: pattern(value),
    "schema": lambda value, context: load_schema(value.text, context.folder),
    "check": lambda value, context: context.checks.validator(value.text),
    "retain": lambda value, _: _retain(value.text),
}
MODIFIERS = ("also", "except", "mode")
RULE_NAMES = (*VALIDATORS, "required", *MODIFIERS)
A_RULE = rf"(?:{'|'.join(RULE_NAMES)}|field[.\[][^=]{{1,1000}}+)\s*="
"""A regular expression for the start of any rule. Without the bound, a search would take quadratic time."""
