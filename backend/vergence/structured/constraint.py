"""What a request asks of its answer's form, read from our keyword, OpenAI's field or vLLM's."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import RequestError, one_line
from .library import llguidance, refusal
from .schemas import ANY_OBJECT, Schema, plain_schema, within_limit

CONSTRAINT_KEYWORDS = ("schema", "response_format", "structured_outputs")

_KINDS = ("json", "json_object", "regex", "choice", "grammar")


@dataclass(frozen=True)
class JsonConstraint:
    param: str  # the field that asked for it
    schema: Schema
    model: Any = None  # the pydantic class, if one was given


@dataclass(frozen=True)
class TextConstraint:
    param: str
    kind: str  # "regex", "choice" or "grammar"
    lark: str


Constraint = JsonConstraint | TextConstraint


def parse_constraint(
    schema: Any = None, response_format: Any = None, structured_outputs: Any = None
) -> Constraint | None:
    asked = [
        *([] if schema is None else [_json(schema, "schema")]),
        *([] if response_format is None else _response_format(response_format)),
        *([] if structured_outputs is None else _structured_outputs(structured_outputs)),
    ]
    if len(asked) > 1:
        names = " and ".join(one.param for one in asked)
        raise RequestError(f"A reply can have one form, but there are {names}. Give one.", asked[-1].param)
    return asked[0] if asked else None


def _json(given: Any, param: str) -> JsonConstraint:
    return JsonConstraint(param, plain_schema(given, param), given if isinstance(given, type) else None)


def _response_format(given: Any) -> list[Constraint]:
    param = "response_format"
    if isinstance(given, type):
        return [_json(given, param)]
    kind = given.get("type") if isinstance(given, Mapping) else None
    if kind not in ("text", "json_object", "json_schema"):
        raise RequestError(f"{param}.type must be text, json_object or json_schema, not {kind!r:.60}.", f"{param}.type")
    if kind != "json_schema":
        _fields(given, param, "type")
        return [JsonConstraint(param, ANY_OBJECT)] if kind == "json_object" else []
    inner = _fields(given, param, "type", "json_schema").get("json_schema")
    inner = _fields(inner, f"{param}.json_schema", "schema", "name", "description", "strict")
    return [_json(inner.get("schema"), f"{param}.json_schema.schema")]


def _structured_outputs(given: Any) -> list[Constraint]:
    kinds = _fields(given, "structured_outputs", *_KINDS)
    return [_of_kind(kind, value, f"structured_outputs.{kind}") for kind, value in kinds.items()]


def _of_kind(kind: str, value: Any, param: str) -> Constraint:
    if kind == "json":
        return _json(_loaded(value, param) if isinstance(value, str) else value, param)
    if kind == "json_object":
        if value is not True:
            raise RequestError(f"{param} must be true or false, not {value!r:.60}.", param)
        return JsonConstraint(param, ANY_OBJECT)
    if kind == "choice":
        if not (value and isinstance(value, list | tuple) and all(isinstance(one, str) and one for one in value)):
            raise RequestError(f"{param} must be a list of strings, none of them empty.", param)
        choices = within_limit("|".join(json.dumps(one, ensure_ascii=False) for one in value), param)
        return TextConstraint(param, kind, f"start: CHOICE\nCHOICE: {choices}")
    if not (isinstance(value, str) and within_limit(value, param)):
        raise RequestError(f"{param} must be a string that is not empty.", param)
    library = llguidance()
    if kind == "regex":
        return TextConstraint(param, kind, f"start: /{library.regex_to_lark(value, 'd')}/")  # \d is 0 to 9
    try:
        return TextConstraint(param, kind, library.gbnf_to_lark.any_to_lark(value))
    except Exception as error:  # its parser of GBNF raises bare ones
        raise refusal(kind, f"it is neither Lark, with a rule `start`, nor GBNF: {error}", param) from error


def _loaded(text: str, param: str) -> Any:
    within_limit(text, param)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{param} is not JSON: {one_line(error)}.", param) from error


def _fields(given: Any, param: str, *known: str) -> dict[str, Any]:
    """Those that are set. Null and false ask for nothing, whatever their name."""
    if not isinstance(given, Mapping):
        raise RequestError(f"{param} must be an object with {' or '.join(known)}, not {given!r:.60}.", param)
    fields = {name: value for name, value in given.items() if value is not None and value is not False}
    if unknown := [f"{param}.{name!s:.60}" for name in fields if name not in known][:20]:
        raise RequestError(f"Not supported: {', '.join(unknown)}. {param} takes {', '.join(known)}.", unknown[0])
    return fields
