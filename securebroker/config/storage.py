"""What those who write to a folder share."""

import os
import sys
from pathlib import Path

STORE_FILE = "broker.db"


def sync_folder(folder: Path) -> None:
    """Makes the names in it last through a power cut. Windows has no way to ask for that."""
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
