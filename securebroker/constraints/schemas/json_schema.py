"""JSON Schema, on jsonschema-rs."""

import json
import os
import posixpath
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

import jsonschema_rs

from ...errors import ConfigError
from ...logs import printable, quoted
from ..readers import read_json
from ..validator import JSON, Domain, Validator
from .files import read_json_file
from .json_keywords import Keywords
from .json_lint import doubts_about, subschemas
from .json_mismatch import Mismatches, explain


def json_schema(path: Path) -> Validator:
    """Raises ConfigError for a file that is no usable schema."""
    files, keywords = _Files(), Keywords()
    root = files.load(path)
    options: dict[str, Any] = {
        "base_uri": path.absolute().as_uri(),
        "retriever": files.retrieve,  # the library's own fetches whatever a $ref names
        "validate_formats": True,  # by default `format` is only a remark
        "pattern_options": jsonschema_rs.RegexOptions(),  # linear time, whatever the payload
        "keywords": keywords.table,
    }
    try:
        validator = jsonschema_rs.validator_for(root, **options)
    except (jsonschema_rs.ReferencingError, ValueError) as error:
        raise files.failure or _unusable(path, explain(error) + _advice(error, root, files)) from None
    doubts = list(doubts_about(root, root))
    for other, schema in list(files.schemas.items())[1:]:
        doubts += [f"in {printable(other.name)}, {doubt}" for doubt in doubts_about(schema, root)]
    try:
        jsonschema_rs.validator_for(root, ignore_unknown_formats=False, **options)
    except ValueError as error:
        doubts.append(f"this format is not checked, {explain(error).partition('. ')[0]}")
    schemas = list(files.schemas.values())
    mismatches = Mismatches(keywords.bounded(validator.validate), [part for _, part in subschemas(schemas)])
    texts = {
        os.path.relpath(file, path.parent): json.dumps(each, sort_keys=True) for file, each in files.schemas.items()
    }
    meaning = texts.pop(path.name), frozenset(texts.items())
    accepts = keywords.bounded(validator.is_valid)
    return Validator(read_json, accepts, mismatches.describe, Domain(JSON), doubts, meaning=meaning)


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


def _unusable(path: Path, why: str) -> ConfigError:
    return ConfigError(f"{path.absolute()} is not a usable JSON Schema: {why}")
