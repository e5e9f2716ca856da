"""Schemas that are written in JSON."""

import json
from pathlib import Path
from typing import Any

from ...config.text import read_text
from ...errors import ConfigError
from ..readers import Unreadable, read_json


def read_json_file(path: Path) -> Any:
    text = read_text(path, "the schema")
    try:
        json.loads(text, parse_int=len)  # only for its errors, which have a line and a column
        return read_json(text.encode())
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path.absolute()}:{error.lineno}:{error.colno}: not JSON: {error.msg}") from None
    except (Unreadable, RecursionError) as error:
        raise ConfigError(f"{path.absolute()} is not a usable schema: it holds {error}") from None
