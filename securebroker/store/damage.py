"""Finds damage that SQLite would pass over or make worse, before it opens the files. Every call here blocks.

SQLite takes an empty file for a new database and deletes its log, ignores a log with a bad header, and reads what is
cut off a file as zeros. The checks here cost no more for a large store, as they read only headers.
"""

import sqlite3
import struct
from contextlib import closing, suppress
from pathlib import Path

_LOG_HEADER = struct.Struct(">I4xI4x8s8x")  # magic number, page size, salt
_FRAME_HEADER = struct.Struct(">II8s8x")  # page, pages in the database if this frame commits, salt
_LOG_MAGIC = (0x377F0682, 0x377F0683)
_LOCK_OFFSET = 2**30  # SQLite never writes the page that holds this byte


class Damaged(Exception):
    """Its text says what is wrong with the files."""


def log_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def check_files(path: Path) -> None:
    """Raises Damaged. A log with a torn tail passes, and so does a checkpoint that a crash cut short."""
    if not path.exists():
        raise Damaged(f"it is missing, and {log_of(path).name} is not")
    if not path.stat().st_size:
        raise Damaged("it is empty")
    page_bytes, pages, logged = _read_header(path), 0, set[int]()
    with suppress(FileNotFoundError):
        page_bytes, pages, logged = _read_log(log_of(path)) or (page_bytes, 0, set())
    if page_bytes:
        whole, rest = divmod(path.stat().st_size, page_bytes)
        absent = range(whole + 1, (pages or whole + bool(rest)) + 1)
        if any(page not in logged and page != _LOCK_OFFSET // page_bytes + 1 for page in absent):
            raise Damaged("its end is cut off")


def _read_header(path: Path) -> int | None:
    """The page size, unless the file makes no sense without its log."""
    # Through SQLite, which knows not to release the lock of another broker in this process as it closes.
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as db:
        try:
            db.execute("PRAGMA schema_version").fetchall()
            return int(db.execute("PRAGMA page_size").fetchone()[0])
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname == "SQLITE_NOTADB":
                raise Damaged(error) from None
            return None


def _read_log(path: Path) -> tuple[int, int, set[int]] | None:
    """The page size, the database's length in pages at the last commit, and the pages that the log holds."""
    with path.open("rb", buffering=0) as log:
        if (size := path.stat().st_size) <= _LOG_HEADER.size:
            return None
        magic, page_bytes, salt = _LOG_HEADER.unpack(log.read(_LOG_HEADER.size))
        if magic not in _LOG_MAGIC:  # the header is fsynced before any frame follows it
            raise Damaged(f"{path.name} has lost its header")
        pages, logged, frame_bytes = 0, set(), _FRAME_HEADER.size + page_bytes
        for offset in range(_LOG_HEADER.size, size - frame_bytes + 1, frame_bytes):
            log.seek(offset)
            page, commit, its_salt = _FRAME_HEADER.unpack(log.read(_FRAME_HEADER.size).ljust(_FRAME_HEADER.size))
            if its_salt != salt:  # left from before the log started over
                break
            logged.add(page)
            pages = commit or pages
        return page_bytes, pages, logged
