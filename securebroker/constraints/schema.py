"""JSON Schema, on jsonschema-rs."""

import json
from pathlib import Path
from typing import Any

from ..config.text import read_text
from ..errors import ConfigError
from ..logs import printable, quoted
from .readers import Unreadable, children_of, read_json
from .schema_lint import doubts_about, subschemas

# To explain why no alternative fits, the library lists every error under each, which can take exponential time.
MAX_EXPLAINED_ERRORS = 20_000  # by a generous estimate; beyond it, a refusal does not say where the mismatch is
_MESSAGE_CHARS = 120
_REFERENCES = {"$ref", "$dynamicRef", "$recursiveRef"}


class Schema:
    """Raises ConfigError for a file that is no usable schema."""

    def __init__(self, path: Path) -> None:
        import jsonschema_rs  # 5 MiB that a broker with no schema does without

        schema = _load(path)
        options: dict[str, Any] = {
            "offline": True,  # by default it fetches whatever a $ref names
            "validate_formats": True,  # by default `format` is only a remark
            "pattern_options": jsonschema_rs.RegexOptions(),  # linear time, whatever the payload
            "keywords": {"uniqueItems": _UniqueItems},
        }
        try:
            self._validator = jsonschema_rs.validator_for(schema, **options)
        except (jsonschema_rs.ReferencingError, ValueError) as error:
            kind, advice = getattr(error, "kind", None), ""
            if isinstance(kind, jsonschema_rs.ValidationErrorKind.Format) and kind.format == "regex":
                advice = "; patterns run in linear time, so they cannot look around or refer back"
            elif isinstance(kind, jsonschema_rs.ValidationErrorKind.Referencing):
                advice = "; a $ref can only point into the same file, as in #/$defs/name"
            raise _unusable(path, _explain(error) + advice) from None
        self.accepts = self._validator.is_valid
        self.doubts = list(doubts_about(schema))
        try:
            jsonschema_rs.validator_for(schema, ignore_unknown_formats=False, **options)
        except ValueError as error:
            self.doubts.append(f"this format is not checked, {_explain(error).partition('. ')[0]}")
        parts = [part for _, part in subschemas(schema)]
        self._alternatives = max((len(part.get(key, ())) for part in parts for key in ("anyOf", "oneOf")), default=0)
        self._may_recurse = any(_REFERENCES & part.keys() for part in parts)

    def describe(self, document: Any) -> str:
        if self._alternatives and not self._is_cheap_to_explain(document):
            return "a mismatch, in a document too large or deep to say where"
        try:
            self._validator.validate(document)
        except ValueError as error:
            return f"a mismatch {_explain(error)}"
        raise AssertionError("only a refused document is described")

    def _is_cheap_to_explain(self, document: Any) -> bool:
        level, paths, errors = [document], self._alternatives, 0
        while level:
            errors += paths * sum(1 + (len(item) // 100 if type(item) is str else 0) for item in level)
            if errors > MAX_EXPLAINED_ERRORS:
                return False
            paths *= self._alternatives if self._may_recurse else 1
            level = children_of(level)
        return True


class _UniqueItems:
    """The library's own takes quadratic time on large integers that are close together."""

    def __init__(self, _: object, value: object, __: object) -> None:
        self._wanted = value is True

    def validate(self, instance: Any) -> None:
        if self._wanted and type(instance) is list and len({_canonical(item) for item in instance}) < len(instance):
            raise ValueError("the array holds an item twice")


def _canonical(value: Any) -> str:
    """A text that is the same for values that JSON Schema calls equal."""
    if type(value) is dict:
        return "{" + ",".join(f"{key!r}:{_canonical(value[key])}" for key in sorted(value)) + "}"
    if type(value) is list:
        return "[" + ",".join(map(_canonical, value)) + "]"
    return repr(int(value) if type(value) is float and value.is_integer() else value)


def _load(path: Path) -> dict[str, Any] | bool:
    text = read_text(path, "the schema")
    try:
        json.loads(text, parse_int=len)  # only for its errors, which have a line and a column
        schema = read_json(text.encode())
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path.absolute()}:{error.lineno}:{error.colno}: not JSON: {error.msg}") from None
    except (Unreadable, RecursionError) as error:
        raise _unusable(path, f"it holds {error}") from None
    if not isinstance(schema, dict | bool):
        raise _unusable(path, 'write an object, such as {"type": "object"}')
    return schema


def _unusable(path: Path, why: str) -> ConfigError:
    return ConfigError(f"{path.absolute()} is not a usable JSON Schema: {why}")


def _explain(error: Exception) -> str:
    steps = getattr(error, "instance_path", [])
    pointer = "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in steps)
    message = getattr(error, "message", str(error))
    if len(message) > _MESSAGE_CHARS:  # the value comes first and may be huge; the verdict comes last
        message = f"{message[: _MESSAGE_CHARS // 3]} ... {message[-2 * _MESSAGE_CHARS // 3 :]}"
    return f"at {quoted(pointer) if pointer else 'the top'}: {printable(message)}"
