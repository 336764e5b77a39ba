"""A JSON Schema on its way to a grammar: its limits, its whitespace, and the keys that a reply may have."""

import difflib
import io
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import limits
from ..errors import RequestError, TooLarge, one_line
from .library import Grammar, fault_of, refusal, serialised
from .trial import SHORT_REGEX, fault_in_trial

log = logging.getLogger("vergence")

Schema = dict[str, Any]

ANY_OBJECT = {"type": "object"}

# Between two of JSON's tokens: a space, or one line break with its indentation. A reply cannot fill up with these.
_OPTIONS = {"whitespace_pattern": rf"\x20|\n(\x20{{0,{limits.JSON_INDENT}}}|\t{{1,{limits.JSON_INDENT}}})"}
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_JOINING = {"allOf", "anyOf", "oneOf", "$ref", "enum", "const"}
_SHAPING = {*_JOINING, *_SUBSCHEMAS, "properties", "patternProperties", "required", "minProperties"}
_RESTRICTING = {
    *(*_SHAPING, "type", "format", "pattern", "minLength", "maxLength", "minItems", "maxItems", "maxProperties"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_ANNOTATION = re.compile(r"([$_@]|x-).*|id|title|description|default|examples|definitions|deprecated|(read|write)Only")


def read_schema(path: str | os.PathLike[str] | bytes) -> Schema:
    """The checked JSON Schema in a file, or in its bytes, where it may be wrapped as OpenAI's `response_format`."""
    name = "The schema" if isinstance(path, bytes) else f"The schema {path}"
    try:
        with io.BytesIO(path) if isinstance(path, bytes) else Path(path).open("rb") as file:
            data = file.read(limits.SCHEMA_FILE_BYTES + 1)
        if len(data) > limits.SCHEMA_FILE_BYTES:
            raise TooLarge(f"{name} is larger than {limits.in_units(limits.SCHEMA_FILE_BYTES)}.", "schema")
        schema = _unwrapped(json.loads(data))
    except OSError as error:
        raise RequestError(f"{name} cannot be read: {error.strerror}.", "schema") from error
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"{name} is not JSON: {one_line(error)}.", "schema") from error
    check_schema(schema)
    for key in dict.fromkeys(key for node in _subschemas(schema) for key in _unknown_keywords(node)):
        for meant in difflib.get_close_matches(key, _RESTRICTING, 1, cutoff=0.85):
            log.warning('%s has "%s", which is no keyword and has no effect. Did you mean "%s"?', name, key, meant)
    return schema


def check_schema(schema: Mapping[str, Any] | type) -> None:
    """Raises `RequestError` unless this JSON Schema, or pydantic class, can be enforced. It needs no model."""
    enforceable(plain_schema(schema, "schema"), "schema")


def enforceable(schema: Schema, param: str) -> Grammar:
    """The grammar for a `plain_schema`, or a refusal that names the keyword."""
    grammar, patterns = as_written(schema), [node["pattern"] for node in _subschemas(schema) if "pattern" in node]
    regexes = [
        patterns,
        [list(keys) for node in _subschemas(schema) if isinstance(keys := node.get("patternProperties"), dict)],
    ]
    if len(str(regexes)) > SHORT_REGEX and (fault := fault_in_trial(serialised(grammar))):
        raise refusal("schema", fault, param)
    if not (fault := fault_of(grammar) or _fault_of_a_sample(schema)):
        return as_written(_closed(schema))
    for name, inner in (pair for node in _subschemas(schema) for pair in node.get("properties", {}).items()):
        if not isinstance(inner, dict | bool):
            raise refusal("schema", f'its property "{name}" needs a schema, such as {{"type": "string"}}', param)
    for pattern in patterns:  # the library's message has every other keyword, but calls this one a regex
        if own := fault_of(as_written({"type": "string", "pattern": pattern})):
            raise refusal("schema", f'its "pattern": {own}', param)
    raise refusal("schema", fault, param)


def plain_schema(given: Any, param: str) -> Schema:
    """A copy in plain data, within the limits."""
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        try:
            given = given.model_json_schema()
        except Exception as error:  # pydantic's, which the engine does not import
            raise RequestError(f"{given.__name__} has no JSON Schema: {one_line(error)}", param) from error
    if not isinstance(given, Mapping):
        raise RequestError(f"{param} must be a JSON Schema (an object), not {given!r:.60}.", param)
    too_deep = TooLarge(f"{param} is nested more than {limits.SCHEMA_DEPTH} levels deep.", param)
    try:
        text = json.dumps(dict(given), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise RequestError(f"{param} is not JSON: {one_line(error)}.", param) from error
    schema = json.loads(within_limit(text, param))
    if _depth(schema) > limits.SCHEMA_DEPTH:
        raise too_deep
    if "x-guidance" in schema:
        raise RequestError(f"The keyword x-guidance in {param} is not supported.", param)
    if "type" not in schema and isinstance(schema.get("schema"), dict):  # as a schema, this would allow anything
        raise RequestError(f'{param} wraps a schema. Give what it has under "schema" alone.', param)
    return schema


def within_limit(text: str, param: str) -> str:
    if len(text) > limits.SCHEMA_CHARACTERS:
        raise TooLarge(f"{param} has {len(text):,} characters; the limit is {limits.SCHEMA_CHARACTERS:,}.", param)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{param} is not valid Unicode: it holds half of a surrogate pair.", param) from error
    return text


def as_written(schema: Schema) -> Grammar:
    return {"json_schema": schema | {"x-guidance": _OPTIONS}}


def _fault_of_a_sample(schema: Schema) -> str:
    """People give a sample reply, or the properties alone. By the standard, that is a schema which allows anything."""
    if schema.keys() & _RESTRICTING or not (unknown := _unknown_keywords(schema)):
        return ""
    name = json.dumps(unknown[0][:40], ensure_ascii=False)
    form = f'{{"type": "object", "properties": {{{name}: {{"type": "string"}}}}, "required": [{name}]}}'
    return f"{name} is no keyword, so any reply would pass. A schema looks like {form}"


def _unknown_keywords(node: Schema) -> list[str]:
    return [key for key in node if key not in _RESTRICTING and not _ANNOTATION.fullmatch(key)]


def _closed(schema: Schema) -> Schema:
    """An object that lists properties gets no others, unless it says so: a small model would never stop inventing them.

    What this allows, `schema` allows too. Where subschemas share one object's keys between them, nothing changes.
    """
    schema = json.loads(json.dumps(schema))
    nodes = list(_subschemas(schema))
    if any(
        len(node.get("allOf", ())) > 1 or (_JOINING & node.keys() and len(_SHAPING & node.keys()) > 1) for node in nodes
    ):
        return schema
    for node in nodes:
        listed, is_open = node.get("properties"), node.keys() & {"patternProperties", "minProperties"}
        if listed:
            node.setdefault("type", "object")  # or a number would do as well
        if listed and not is_open and all(str(name) in listed for name in node.get("required", ())):
            node.setdefault("additionalProperties", False)
    return schema


def _unwrapped(value: Any) -> Any:
    for key in ("response_format", "json_schema", "schema"):
        if isinstance(value, dict) and value.get("type") in (None, "json_schema") and isinstance(value.get(key), dict):
            value = value[key]
    return dict(ANY_OBJECT) if value == {"type": "json_object"} else value


def _subschemas(node: Any) -> Iterator[Schema]:
    """Malformed ones are left out."""
    if isinstance(node, list):
        for inner in node:
            yield from _subschemas(inner)
    elif isinstance(node, dict):
        expected = {"allOf": list, "required": list, "properties": dict}
        if all(isinstance(node.get(key, kind()), kind) for key, kind in expected.items()):
            yield node
        yield from _subschemas([node.get(key) for key in _SUBSCHEMAS])
        yield from _subschemas([[*node[key].values()] for key in _NAMED_SUBSCHEMAS if isinstance(node.get(key), dict)])


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [node for node in level if isinstance(node, dict | list)]:
        depth += 1
        level = [inner for node in level for inner in (node.values() if isinstance(node, dict) else node)]
    return depth
