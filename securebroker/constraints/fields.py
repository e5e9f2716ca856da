"""`field.PATH` and `required`: rules on the fields of a JSON object."""

import math
import re
from collections.abc import Sequence
from typing import Any

from ..errors import did_you_mean
from ..logs import quoted
from .readers import Unreadable, json_kind, parse_bound, read_json, show_json
from .validator import ANY, INTS, NUMBERS, Domain, Range, Validator

FieldPath = tuple[str, ...]

_KEY = r"""[^\s./,=#;{}\[\]*"'\u201c\u2018]+"""
_BRACKETS = r"""\[(?:([0-9]+)|"([^"]*)"|'([^']*)')\]"""
_STEP = re.compile(rf"\.({_KEY})|\.?{_BRACKETS}")
_INDEX = re.compile("[0-9]{1,9}")
_TYPE_AND_RANGE = re.compile(r"(\S*)\s*(.*)")
_AN_OBJECT = Domain(frozenset({"object"}))

# What each type is once decoded, and its kinds.
_TYPES: dict[str, tuple[set[type], frozenset[str]]] = {
    "int": ({int}, INTS),
    "float": ({int, float}, NUMBERS),
    "text": ({str}, frozenset({"other text"})),
    "bool": ({bool}, frozenset({"bool"})),
    "object": ({dict}, frozenset({"object"})),
    "array": ({list}, frozenset({"array"})),
    "json": ({int, float, str, bool, dict, list}, ANY),
}


def parse_path(text: str) -> FieldPath:
    """The steps of `probe.celsius`, `items[0].id` or `rooms["living room"]`."""
    if re.search(r"\*|\[\]|^\$\.", re.sub(_BRACKETS, "_", text)):
        raise ValueError(f"{quoted(text)} is not a path: it names one field, as in a.b; for every item, use a schema")
    path, at, dotted = [], 0, f".{text}"
    while at < len(dotted):
        if not (step := _STEP.match(dotted, at)):
            raise ValueError(f'{quoted(text)} is not a path; write one such as a.b, a[0] or a["any other key"]')
        path.append(step[step.lastindex or 0])
        at = step.end()
    return tuple(path)


def write_path(path: Sequence[str], *, after_a_name: bool = False) -> str:
    steps = (f".{step}" if re.fullmatch(_KEY, step) and step != "$" else f'["{step}"]' for step in path)
    return "".join(steps).removeprefix("" if after_a_name else ".")


def find(document: Any, path: FieldPath) -> Any:
    """The field's value, or None if it is absent or null. Raises Unreadable where a step has nothing to go into."""
    if type(document) is not dict:
        raise Unreadable(f"{json_kind(document)}, not an object")
    value: Any = document
    for depth, step in enumerate(path):
        if type(value) is dict:
            value = value.get(step)
        elif type(value) is list and _INDEX.fullmatch(step):
            value = value[int(step)] if int(step) < len(value) else None
        elif value is not None:
            raise Unreadable(f"{json_kind(value)} at {quoted(write_path(path[:depth]))}, not an object")
    return value


def required(path_text: str) -> Validator:
    path = parse_path(path_text)
    return Validator(
        read_json,
        lambda document: find(document, path) is not None,
        lambda _: f"no value at {quoted(write_path(path))}",
        _AN_OBJECT,
        requires=path,
        meaning=("required", path),
    )


def field(path_text: str, text: str) -> Validator:
    path = parse_path(path_text)
    [(name, limits)] = _TYPE_AND_RANGE.findall(text.strip())[:1]
    if name.lower() not in _TYPES:
        advice = "write a type first, as in float 0..100" if ".." in name else did_you_mean(name, _TYPES)
        raise ValueError(f"unknown type {quoted(name)}; {advice}")
    types, kinds = _TYPES[name.lower()]
    if limits and not kinds <= NUMBERS:
        raise ValueError(f"only int and float take a range, so remove {quoted(limits)}; a schema can say more")
    low, high = values = _range(limits)

    def accepts(document: Any) -> bool:
        value = find(document, path)
        return value is None or (type(value) in types and (not limits or low <= value <= high))

    return Validator(
        read_json,
        accepts,
        lambda document: f"{show_json(find(document, path))} at {quoted(write_path(path))}",
        _AN_OBJECT,
        ["no number is in this range; write the lower bound first"] if low > high else [],
        field=(path, Domain(kinds, values=values)),
        meaning=(path, kinds, values),
    )


def _range(text: str) -> Range:
    low, dots, high = (part.strip() for part in text.partition(".."))
    if text and (not dots or "..." in text or not low + high):
        raise ValueError(f"{quoted(text)} is not a range; write MIN..MAX, or leave out one of the two")
    return parse_bound(low) if low else -math.inf, parse_bound(high) if high else math.inf
