"""What is known of the payloads of a topic, or of several, in bounded memory."""

import math
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..constraints.fields import FieldPath
from ..constraints.java_stream import read_java
from ..constraints.readers import Unreadable, read_json, read_number, read_text

MAX_WORDS = 8  # distinct payloads remembered of each kind; with more, the kind cannot be listed
MAX_WORD_BYTES = 32
MAX_FIELDS = 64  # further ones get no rule, and neither do those that are deeper than this:
MAX_FIELD_DEPTH = 3
MAX_KINDS = 16  # objects of further Java classes count as bytes

_JSON_KINDS = {dict: "object", list: "array", bool: "bool", int: "int", float: "float", str: "text"}
_JAVA_CLASS = re.compile(r"[A-Za-z]\w*(?:\.[A-Za-z][\w$]*)+|\[+[BZCSIFJD]", re.ASCII)


def is_writable(text: str) -> bool:
    """Whether `text` can stand in a constraints file, which has no escapes."""
    return text.isprintable() and not re.search(r"""["'\[\]]""", text)


@dataclass(slots=True)
class Values:
    kinds: Counter[str] = field(default_factory=Counter)
    low: float = math.inf
    high: float = -math.inf

    def add(self, kind: str, value: Any) -> None:
        self.kinds[kind] += 1
        if type(value) in (int, float):
            self.low, self.high = min(self.low, value), max(self.high, value)

    def merge(self, other: "Values") -> None:
        self.kinds += other.kinds
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)


@dataclass(slots=True)
class Shape:
    payloads: Values = field(default_factory=Values)
    longest: int = 0
    words: dict[str, set[str] | None] = field(default_factory=dict)
    """By kind, every payload that was seen, or None if they cannot be listed."""
    fields: dict[FieldPath, Values] = field(default_factory=dict)
    """Of the payloads that were objects. A null does not count."""
    lacks_fields: bool = False

    @property
    def family(self) -> str | None:
        """What most of its payloads are, roughly. None if all were empty."""
        kinds = [kind for kind, _ in self.payloads.kinds.most_common() if kind != "empty"]
        return next(("number" if kind in ("int", "float", "loose number") else kind for kind in kinds), None)

    def add(self, payload: bytes) -> None:
        kind, value = _classify(payload)
        if kind.startswith("class=") and len(self.words) >= MAX_KINDS and kind not in self.words:
            kind = "bytes"
        self.longest = max(self.longest, len(payload))
        word = payload[:MAX_WORD_BYTES].decode(errors="surrogateescape")
        self._add_words(kind, {word} if len(payload) <= MAX_WORD_BYTES and is_writable(word) else None)
        if kind == "object":
            self._add_fields(value, ())
        self.payloads.add(kind, value)

    def merge(self, other: "Shape") -> None:
        self.payloads.merge(other.payloads)
        self.longest = max(self.longest, other.longest)
        for kind, words in other.words.items():
            self._add_words(kind, words)
        if other.lacks_fields:  # it may have seen anything in those that it did not keep
            self.fields = {path: values for path, values in self.fields.items() if path in other.fields}
        for path, values in other.fields.items():
            if own := self._field(path):
                own.merge(values)
        self.lacks_fields |= other.lacks_fields

    def _add_words(self, kind: str, words: set[str] | None) -> None:
        if (known := self.words.get(kind, set())) is not None:
            self.words[kind] = None if words is None or len(known | words) > MAX_WORDS else known | words

    def _add_fields(self, document: dict[str, Any], parent: FieldPath) -> None:
        for key, value in document.items():
            if value is not None and len(key) < 100 and is_writable(key) and (values := self._field((*parent, key))):
                values.add(_JSON_KINDS[type(value)], value)
                if type(value) is dict and len(parent) + 1 < MAX_FIELD_DEPTH:
                    self._add_fields(value, (*parent, key))

    def _field(self, path: FieldPath) -> Values | None:
        if path not in self.fields:
            self.lacks_fields |= len(self.fields) >= MAX_FIELDS
            if not self.lacks_fields:
                self.fields[path] = Values()
        return self.fields.get(path)


def _classify(payload: bytes) -> tuple[str, Any]:
    """By the validators' own readers, so that a rule for the kind is sure to accept the payload."""
    if not payload:
        return "empty", None
    number = None
    with suppress(Unreadable):
        number = read_number(payload)
    with suppress(Unreadable):
        value = read_json(payload)
        if number is not None:
            return _JSON_KINDS[type(number)], number
        if type(value) in (dict, list) or payload in (b"true", b"false"):
            return _JSON_KINDS[type(value)], value
        return "json", None
    if number is not None:
        return "loose number", number
    with suppress(Unreadable):
        return "text", read_text(payload)
    with suppress(Unreadable):
        if _JAVA_CLASS.fullmatch(name := read_java(payload).class_name):
            return f"class={name}", None
    return "bytes", None
