"""`key=`: what tells the messages that a sticky group keeps in order."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

import msgspec

from ..errors import did_you_mean
from ..logs import quoted
from ..message import Envelope
from ..mqtt.properties import decode_forwarded
from ..topics import MAX_LEVELS
from .fields import FieldPath, find, parse_path
from .readers import Unreadable, read_json

_FORMS = {"topic": "topic", "level": "level:2", "field": "field:customer.id", "property": "property:tenant"}


@dataclass(frozen=True)
class Key:
    text: str
    of: Callable[[Envelope], str] = field(compare=False)
    """A message that lacks the key has its topic in its place."""


def parse_key(text: str) -> Key:
    """Raises ValueError, saying what to write."""
    kind, colon, argument = (part.strip() for part in text.partition(":"))
    match kind.lower():
        case "topic" if not colon:
            return Key("topic", attrgetter("topic"))
        case "level" if argument.isascii() and argument.isdigit() and 0 < int(argument[:9]) <= MAX_LEVELS:
            return Key(f"level:{argument}", partial(_level, int(argument) - 1))
        case "field" if argument:
            return Key(f"field:{argument}", partial(_field, parse_path(argument)))
        case "property" if argument:
            return Key(f"property:{argument}", partial(_property, argument))
        case known if known in _FORMS:
            raise ValueError(f"{quoted(text)} is not a key; write one such as {_FORMS[known]}" + _from_one(known))
    raise ValueError(f"unknown key {quoted(text)}; {did_you_mean(text, _FORMS.values())}")


def _from_one(kind: str) -> str:
    return ", counting from 1" if kind == "level" else ""


def _level(index: int, message: Envelope) -> str:
    levels = message.topic.split("/")
    return levels[index] if index < len(levels) else message.topic


def _field(path: FieldPath, message: Envelope) -> str:
    try:
        value = find(read_json(message.payload), path)
    except Unreadable:
        return message.topic
    if value is None or type(value) is str:
        return message.topic if value is None else value
    return msgspec.json.encode(value, order="sorted").decode()


def _property(name: str, message: Envelope) -> str:
    return dict(decode_forwarded(message.properties).user).get(name, message.topic)
