"""Which files a loader read, and in what state, so that a later change to any of them can be noticed."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

Stamp = tuple[int, ...]
Stamps = dict[Path, Stamp]

_recording: ContextVar[Stamps] = ContextVar("stamps")


def stamp_of(path: Path) -> Stamp:
    """Differs once the file is written, replaced or removed, or a symbolic link on the way to it is swapped."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def recording(stamps: Stamps) -> Iterator[None]:
    """Adds to `stamps` each file that is read meanwhile, or looked for in vain."""
    token = _recording.set(stamps)
    try:
        yield
    finally:
        _recording.reset(token)


def note_reading(path: Path) -> None:
    """To be called before the read, so that a write during it counts as a change."""
    if (stamps := _recording.get(None)) is not None:
        stamps.setdefault(path.absolute(), stamp_of(path))
