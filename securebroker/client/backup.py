"""Fetches a running broker's store into a folder that a broker can start from."""

import os
import sqlite3
from base64 import b64decode
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from ..config.storage import STORE_FILE, sync_folder
from ..errors import ConfigError, SecureBrokerError
from .admin import Administrator


def take_backup(admin: Administrator, folder: Path) -> tuple[Path, int]:
    """The file is there whole and checked, or not at all. Returns it and its size."""
    path = folder.absolute() / STORE_FILE
    if any(os.path.lexists(f"{path}{suffix}") for suffix in ("", "-wal")):
        raise ConfigError(f"{path.parent} holds a store already; name a new folder")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with TemporaryDirectory(prefix="unfinished-", dir=folder) as scratch:
            size = _fetch(admin, draft := Path(scratch, STORE_FILE))
            _check(draft)
            draft.rename(path)
        sync_folder(folder)
    except OSError as error:
        cause = "it is a file, and a backup takes a folder" if isinstance(error, FileExistsError) else error.strerror
        raise SecureBrokerError(f"cannot write the backup to {path.parent}: {cause or error}") from None
    return path, size


def _fetch(admin: Administrator, path: Path) -> int:
    begun = admin.ask("backup/begin")
    path.touch(mode=0o600)
    with path.open("wb") as file:
        while file.tell() < begun["size"]:
            file.write(b64decode(admin.ask("backup/read", token=begun["token"], offset=file.tell())["data"]))
        file.flush()
        os.fsync(file.fileno())
        return file.tell()


def _check(path: Path) -> None:
    try:
        with closing(sqlite3.connect(path)) as db:
            [(finding,)] = db.execute("PRAGMA quick_check(1)")
    except sqlite3.Error as error:
        finding = str(error)
    if finding != "ok":
        raise SecureBrokerError(f"the backup is damaged ({finding}), and has not been kept")
