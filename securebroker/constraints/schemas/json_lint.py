"""Finds what JSON Schema silently ignores, so that a slip does not leave a rule weaker than it looks."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

from ...logs import quoted

_HOLD_SCHEMAS = {
    *("additionalItems", "additionalProperties", "allOf", "anyOf", "contains", "contentSchema", "else", "if", "items"),
    *("not", "oneOf", "prefixItems", "propertyNames", "then", "unevaluatedItems", "unevaluatedProperties"),
}
_NAME_SCHEMAS = {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}
_REMARKS = {"$comment", "$id", "$schema", "default", "deprecated", "description", "examples", "title"}
_KEYWORDS = {
    *_HOLD_SCHEMAS,
    *_NAME_SCHEMAS,
    *_REMARKS,
    *("$anchor", "$dynamicAnchor", "$dynamicRef", "$recursiveAnchor", "$recursiveRef", "$ref", "$vocabulary"),
    *("const", "contentEncoding", "contentMediaType", "dependentRequired", "enum", "exclusiveMaximum"),
    *("exclusiveMinimum", "format", "maxContains", "maxItems", "maxLength", "maxProperties", "maximum", "minContains"),
    *("minItems", "minLength", "minProperties", "minimum", "multipleOf", "pattern", "readOnly", "required", "type"),
    *("uniqueItems", "writeOnly"),
}


def subschemas(schema: object, place: str = "#") -> Iterator[tuple[str, dict[str, Any]]]:
    """Every schema object in `schema`, itself included, with its place."""
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from subschemas(item, f"{place}/{index}")
    elif isinstance(schema, dict):
        yield place, schema
        for key, value in schema.items():
            if key in _HOLD_SCHEMAS:
                yield from subschemas(value, f"{place}/{key}")
            elif key in _NAME_SCHEMAS and isinstance(value, dict):
                for name, item in value.items():
                    yield from subschemas(item, f"{place}/{key}/{name}")


def doubts_about(schema: dict[str, Any] | bool) -> Iterator[str]:
    if isinstance(schema, bool):
        return
    draft = str(schema.get("$schema", ""))
    known = _KEYWORDS | {"id"} if "draft-04" in draft else _KEYWORDS
    if schema.keys() & {"properties", "required"} and not schema.keys() & {"type", "$ref", "allOf", "anyOf", "oneOf"}:
        yield 'anything that is not an object passes; add "type": "object"'
    for place, part in subschemas(schema):
        for key in sorted(key for key in part.keys() - known if not key.startswith("x-")):
            near = get_close_matches(key, known, n=1)
            advice = f"did you mean '{near[0]}'?" if near else "fields go under 'properties', and remarks start with x-"
            yield f"{quoted(key)} at {quoted(place)} is no keyword and checks nothing; {advice}"
        if "$ref" in part and "draft-0" in draft and (beside := part.keys() - _REMARKS - {"$ref", "definitions"}):
            yield f"in this draft, {quoted(min(beside))} at {quoted(place)} is ignored beside $ref; use allOf"
