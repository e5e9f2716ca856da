"""JSON Schema, on jsonschema-rs."""

import json
import posixpath
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

import jsonschema_rs

from ...errors import ConfigError
from ...logs import printable, quoted
from ..readers import children_of, read_json
from ..validator import JSON, Domain, Validator
from .files import read_json_file
from .json_lint import doubts_about, subschemas

# To explain why no alternative fits, the library lists every error under each, which can take exponential time.
MAX_EXPLAINED_ERRORS = 20_000  # by a generous estimate; beyond it, a refusal does not say where the mismatch is
_MESSAGE_CHARS = 120
_REFERENCES = {"$ref", "$dynamicRef", "$recursiveRef"}


def json_schema(path: Path) -> Validator:
    """Raises ConfigError for a file that is no usable schema."""
    files = _Files()
    root = files.load(path)
    options: dict[str, Any] = {
        "base_uri": path.absolute().as_uri(),
        "retriever": files.retrieve,  # the library's own fetches whatever a $ref names
        "validate_formats": True,  # by default `format` is only a remark
        "pattern_options": jsonschema_rs.RegexOptions(),  # linear time, whatever the payload
        "keywords": {"uniqueItems": _UniqueItems},
    }
    try:
        validator = jsonschema_rs.validator_for(root, **options)
    except (jsonschema_rs.ReferencingError, ValueError) as error:
        raise files.failure or _unusable(path, _explain(error) + _advice(error, root, files)) from None
    doubts = list(doubts_about(root))
    for other, schema in list(files.schemas.items())[1:]:
        doubts += [f"in {printable(other.name)}, {doubt}" for doubt in doubts_about(schema)]
    try:
        jsonschema_rs.validator_for(root, ignore_unknown_formats=False, **options)
    except ValueError as error:
        doubts.append(f"this format is not checked, {_explain(error).partition('. ')[0]}")
    schemas = list(files.schemas.values())
    describe = _Describer(validator, schemas).describe
    texts = [json.dumps(schema, sort_keys=True) for schema in schemas]
    return Validator(
        read_json, validator.is_valid, describe, Domain(JSON), doubts, meaning=(texts[0], frozenset(texts))
    )


class _Files:
    """A schema and those that it refers to."""

    def __init__(self) -> None:
        self.schemas: dict[Path, dict[str, Any] | bool] = {}
        self.failure: ConfigError | None = None
        """What `retrieve` raised, of which the library keeps only a part."""

    def load(self, path: Path) -> dict[str, Any] | bool:
        if (path := path.absolute()) not in self.schemas:
            if not isinstance(schema := read_json_file(path), dict | bool):
                raise _unusable(path, 'write an object, such as {"type": "object"}')
            self.schemas[path] = schema
        return self.schemas[path]

    def retrieve(self, uri: str) -> Any:
        try:
            return self.load(self._path_of(uri))
        except ConfigError as error:
            self.failure = error
            raise

    def _path_of(self, uri: str) -> Path:
        wanted = urlsplit(uri)
        if wanted.scheme == "file" and not wanted.netloc and not wanted.path.startswith("//"):
            return Path(url2pathname(wanted.path))
        # Under an $id that is a URL, a neighbour's name resolves to a URL too.
        for path, schema in self.schemas.items():
            own = urlsplit(str(schema.get("$id", schema.get("id", "")) if isinstance(schema, dict) else ""))
            if wanted.netloc and wanted.path and wanted[:2] == own[:2]:
                return path.parent / unquote(posixpath.relpath(wanted.path, posixpath.dirname(own.path) or "/"))
        advice = "save it beside this file, and refer to it by its name"
        raise _unusable(next(iter(self.schemas)), f"{quoted(uri)} is never fetched; {advice}")


def _advice(error: Exception, root: object, files: _Files) -> str:
    kind = getattr(error, "kind", None)
    if isinstance(kind, jsonschema_rs.ValidationErrorKind.Format) and kind.format == "regex":
        return "; patterns run in linear time, so they cannot look around or refer back"
    if isinstance(root, dict) and root.get("type") == "record":
        return "; the name of an Avro schema ends in .avsc"
    others = [printable(path.name) for path in files.schemas][1:]
    return f" (here or in {', '.join(others)})" if others else ""


class _Describer:
    def __init__(self, validator: jsonschema_rs.Validator, schemas: list[dict[str, Any] | bool]) -> None:
        self._validator = validator
        parts = [part for _, part in subschemas(schemas)]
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


def _unusable(path: Path, why: str) -> ConfigError:
    return ConfigError(f"{path.absolute()} is not a usable JSON Schema: {why}")


def _explain(error: Exception) -> str:
    steps = getattr(error, "instance_path", [])
    pointer = "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in steps)
    message = getattr(error, "message", str(error))
    if len(message) > _MESSAGE_CHARS:  # the value comes first and may be huge; the verdict comes last
        message = f"{message[: _MESSAGE_CHARS // 3]} ... {message[-2 * _MESSAGE_CHARS // 3 :]}"
    return f"at {quoted(pointer) if pointer else 'the top'}: {printable(message)}"
