"""JSON Schema, on jsonschema-rs."""

import json
from pathlib import Path
from typing import Any

from ..config.text import read_text
from ..errors import ConfigError
from ..logs import printable, quoted
from .readers import Unreadable, read_json

_MESSAGE_CHARS = 120


class Schema:
    """Raises ValueError for a file that is no usable schema."""

    def __init__(self, path: Path) -> None:
        import jsonschema_rs  # 5 MiB that a broker with no schema does without

        try:
            self._validator = jsonschema_rs.validator_for(
                _load(path),
                offline=True,  # by default it fetches whatever a $ref names
                validate_formats=True,  # by default `format` is only a remark
                pattern_options=jsonschema_rs.RegexOptions(),  # linear time, whatever the payload
            )
        except jsonschema_rs.ValidationError as error:
            if error.kind.name == "format" and error.kind.as_dict().get("format") == "regex":
                advice = "; patterns run in linear time, so they cannot look around or refer back"
            elif isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Referencing):
                advice = "; a $ref can only point into the same file"
            else:
                advice = ""
            raise ValueError(f"{path.absolute()} is not a usable JSON Schema: {_explain(error)}{advice}") from None
        except (jsonschema_rs.ReferencingError, ValueError) as error:
            raise ValueError(f"{path.absolute()} is not a usable JSON Schema: {printable(str(error))}") from None
        self.accepts = self._validator.is_valid

    def describe(self, document: Any) -> str:
        try:
            self._validator.validate(document)
        except ValueError as error:
            return f"a mismatch {_explain(error)}"
        raise AssertionError("only a refused document is described")


def _load(path: Path) -> dict[str, Any] | bool:
    try:
        text = read_text(path, "the schema")
        json.loads(text)  # only for its errors, which have a line and a column
        schema = read_json(text.encode())
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path.absolute()}:{error.lineno}:{error.colno}: not JSON: {error.msg}") from None
    except (Unreadable, RecursionError) as error:
        raise ValueError(f"it holds {error}") from None
    if not isinstance(schema, dict | bool):
        raise ValueError('write an object, such as {"type": "object"}')
    return schema


def _explain(error: ValueError) -> str:
    steps = getattr(error, "instance_path", [])
    pointer = "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in steps)
    message = getattr(error, "message", str(error))
    if len(message) > _MESSAGE_CHARS:  # the value comes first and may be huge; the verdict comes last
        message = f"{message[: _MESSAGE_CHARS // 3]} ... {message[-2 * _MESSAGE_CHARS // 3 :]}"
    return f"at {quoted(pointer) if pointer else 'the top'}: {printable(message)}"
