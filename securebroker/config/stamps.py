"""Which files a loader read, and in what state, so that a later change to any of them can be noticed."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

Stamp = tuple[int, ...]
"""Empty for a missing file. Otherwise it ends with the time of the last change, in nanoseconds."""
Stamps = dict[Path, Stamp]

UNREAD: Stamp = (-1,)
"""Equal to no state of a file, so that it counts as changed."""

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


def note_failure(path: Path, error: OSError) -> None:
    """Has a read tried again if it failed for a reason that passes without a change to the file."""
    if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO):
        _recording.get({})[path.absolute()] = UNREAD
