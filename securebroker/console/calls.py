"""What the page can ask for, and how a message is shown to it."""

from codecs import getincrementaldecoder
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from msgspec import Struct

from .. import java

SHOWN_BYTES = 4096  # of a payload; the page says that the rest is cut

Answer = dict[str, Any]


class Nothing(Struct):
    pass


class Named(Struct):
    topic: str


class Call(NamedTuple):
    arguments: type[Struct]
    run: Callable[[Any], Awaitable[Answer]]


def shown(payload: bytes, size: int, limit: int = SHOWN_BYTES) -> Answer:
    """`payload` is at least the start of one that has `size` bytes."""
    start = payload[:limit]
    is_cut = len(start) < size
    try:
        form, text = "text", getincrementaldecoder("utf-8")().decode(start, final=not is_cut)
    except UnicodeDecodeError:
        decoded = java.decode(payload)
        form, text = (f"Java {decoded[0]}", str(decoded[1])[:limit]) if decoded else ("hex", start.hex(" "))
    return {"form": form, "text": text, "size": size, "is_cut": is_cut}
