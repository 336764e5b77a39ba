"""A tool that a reply may call, and what its schema says of each argument."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Schema = Mapping[str, Any]

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_TYPE_OF_KEYWORD = {  # the only type that each says anything of
    **dict.fromkeys(("minLength", "maxLength", "pattern", "format"), "string"),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), "number"),
    **dict.fromkeys(("items", "minItems", "maxItems"), "array"),
    **dict.fromkeys(("properties", "required", "additionalProperties"), "object"),
}
_MOST_ALTERNATIVES = 2048  # references can multiply them without end


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool = False
    param: str = "tools"  # where the request has its schema

    def alternatives(self, schema: Any) -> list[Schema]:
        """A part of its schema, as choices that each have one `type`. A choice out of an `enum` has a `const`.

        A keyword that cannot be taken apart so, such as `not`, stays in the choices.
        """
        pending, found = [schema], list[Schema]()
        for _ in range(_MOST_ALTERNATIVES):
            if not pending:
                return found
            if len(found) > _MOST_ALTERNATIVES:
                break
            one = pending.pop(0)
            one = one if isinstance(one, Mapping) else {"enum": []} if one is False else {}
            if (branches := self._branches(one)) is None:
                found += _by_type(one)
            else:
                pending += branches
        return list(_by_type({"anyOf": pending}))

    def _branches(self, schema: Schema) -> list[Schema] | None:
        for keyword in ("$ref", "anyOf"):
            branches = [self._referred(schema.get(keyword))] if keyword == "$ref" else schema.get(keyword)
            if isinstance(branches, list) and all(isinstance(branch, Mapping) for branch in branches):
                rest = {key: value for key, value in schema.items() if key != keyword}
                if all(rest[key] == one[key] for one in branches for key in constraints(one) & rest.keys()):
                    return [{**branch, **rest} for branch in branches]
        return None

    def _referred(self, reference: Any) -> Any:
        if not isinstance(reference, str) or reference.split("/")[0] != "#":
            return None
        target: Any = self.parameters
        for step in reference.split("/")[1:]:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
        return target


def constraints(schema: Schema) -> set[str]:
    """Its keywords, without those that only describe."""
    notes = ("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "nullable")
    return {key for key in schema if key not in (*notes, "$schema", "$id", "$comment", "$defs", "definitions")}


def properties_of(schema: Schema) -> Schema:
    return properties if isinstance(properties := schema.get("properties"), Mapping) else {}


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def _by_type(schema: Schema) -> Iterator[Schema]:
    declared = schema.get("type", "object" if "properties" in schema else list(_ALL_TYPES))
    types = [kind for kind in (declared if isinstance(declared, list) else [declared]) if isinstance(kind, str)]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        yield from (_of_type(schema, kind) for kind in types + ["null"] * (schema.get("nullable") is True))
        return
    for value in values:
        if (kind := type_of(value)) in types or (kind == "integer" and "number" in types):
            yield _of_type(schema, kind) | {"const": value}


def _of_type(schema: Schema, kind: str) -> dict[str, Any]:
    general = "number" if kind == "integer" else kind
    kept = (key for key in schema if key != "enum" and _TYPE_OF_KEYWORD.get(key, general) == general)
    return {key: schema[key] for key in kept} | {"type": kind}
