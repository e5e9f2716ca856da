"""Puts a backup, or nothing, in the place of a store, and keeps the old files. Every call here blocks."""

import os
import shutil
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from ..config.storage import STORE_FILE, sync_folder
from ..errors import ConfigError, StoreError
from .damage import Damaged, check_files, log_of
from .sqlite import APPLICATION_ID


def recover(folder: Path, backup: Path | None) -> Path | None:
    """Returns the folder that any old files are in now. Nothing is moved unless the backup is sound."""
    path = folder.absolute() / STORE_FILE
    old = [each for each in (path, log_of(path)) if os.path.exists(each)]
    if not old and not backup:
        raise ConfigError(f"there is no store in {path.parent}; name the folder that the broker has as --data")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        with _keeping_brokers_out(path), TemporaryDirectory(prefix="unfinished-", dir=folder) as scratch:
            draft = Path(scratch, STORE_FILE).absolute()
            if backup:
                _copy_checked(backup.absolute() / STORE_FILE, draft, path)
            aside = _move_aside(old) if old else None
            if backup:
                draft.rename(path)
        sync_folder(folder)
    except OSError as error:
        raise StoreError(f"cannot recover the store {path}: {error.strerror or error}") from None
    return aside


def _move_aside(files: list[Path]) -> Path:
    aside = Path(mkdtemp(prefix=f"damaged-{datetime.now(UTC):%Y%m%d}-", dir=files[0].parent))
    for each in files:
        each.rename(aside / each.name)
    sync_folder(aside)
    return aside


@contextmanager
def _keeping_brokers_out(path: Path) -> Iterator[None]:
    """Not by SQLite, which would change the files. Windows refuses by itself to move one that is open."""
    if sys.platform == "win32" or not path.exists():
        yield
        return
    import fcntl

    with path.open("r+b") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise StoreError(f"a broker is using the store {path}; stop it first") from None
        yield


def _copy_checked(source: Path, draft: Path, replaced: Path) -> None:
    if not source.is_file() or source.parent.samefile(replaced.parent):
        raise ConfigError(f"there is no backup in {source.parent}; name a folder that `securebroker backup` wrote")
    for original, copy in ((source, draft), (log_of(source), log_of(draft))):
        if original.exists():
            copy.touch(mode=0o600)
            shutil.copyfile(original, copy)
    try:
        check_files(draft)
        with closing(sqlite3.connect(draft)) as db:  # closing it folds any log into the file
            [(application,)] = db.execute("PRAGMA application_id")
            [(finding,)] = db.execute("PRAGMA quick_check(1)")
        if finding != "ok" or application != APPLICATION_ID:
            raise Damaged("it belongs to another program" if finding == "ok" else finding)
    except (sqlite3.Error, Damaged) as error:
        raise StoreError(f"cannot use the backup {source} ({error}); nothing has been changed") from None
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    if sys.platform != "win32" and os.geteuid() == 0:  # or else a broker with an account of its own could not read it
        owner = replaced.parent.stat()
        os.chown(draft, owner.st_uid, owner.st_gid)
