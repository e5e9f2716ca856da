"""What a loader read, in a few characters by which brokers on different machines can compare their rules."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from hashlib import sha256

DIGEST_CHARS = 12

_digesting: ContextVar["Digest"] = ContextVar("digest")


class Digest:
    """Of contents alone, in the order of their reading. It is empty if nothing was read."""

    def __init__(self) -> None:
        self._hashes: list[bytes] = []

    def add(self, content: bytes) -> None:
        self._hashes.append(sha256(content).digest())

    def __str__(self) -> str:
        return sha256(b"".join(self._hashes)).hexdigest()[:DIGEST_CHARS] if self._hashes else ""


@contextmanager
def digesting() -> Iterator[Digest]:
    token = _digesting.set(digest := Digest())
    try:
        yield digest
    finally:
        _digesting.reset(token)


def note_content(content: bytes | str) -> None:
    """Text counts the same whatever its line ends, and however many end it."""
    if digest := _digesting.get(None):
        if isinstance(content, str):
            content = "\n".join(content.rstrip().splitlines()).encode(errors="surrogatepass")
        digest.add(content)
