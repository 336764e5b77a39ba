"""Collects the rules of a grammar in llguidance's Lark. All of it is text: a tag counts however it is tokenised."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import RequestError, TooLarge
from .tools import Schema, Tool, constraints

ANY_TEXT = "/(?s:.*)/"
MOST_PROPERTIES = 64  # a rule's parameter has so many bits
_MOST_CHARACTERS = 2**22  # of the rules and their schemas
_CHARACTERS_A_SCHEMA = 2**11  # what each counts for beyond its own, since each is compiled apart
_REFERENCE = '"$ref": "#'


class JsonArguments(NamedTuple):
    schema: dict[str, Any]
    strict: bool  # whether it must be refused if it cannot be enforced
    param: str


@dataclass(frozen=True)
class ReplyGrammar:
    """`lark` refers to each of `schemas` as `@name`, and to the request's own constraint as `@answer`."""

    lark: str
    schemas: Mapping[str, JsonArguments]


class Rules:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._schemas: dict[str, JsonArguments] = {}
        self._names: dict[str, str] = {}
        self._characters = 0

    def grammar(self, start: str) -> ReplyGrammar:
        return ReplyGrammar("\n".join([f"start: {start}", *self._lines]), self._schemas)

    def named(self, key: Any, body: Callable[[], str]) -> str:
        """One rule for each `key`, so that `body` may come back to it."""
        if (text := json.dumps(key)) not in self._names:
            self._names[text] = name = f"rule_{len(self._names)}"
            self._add(f"{name}: {body()}")
        return self._names[text]

    def until(self, end: str, text: str = ANY_TEXT) -> str:
        """`text`, and the first `end` after it."""
        name = f"until_{len(self._lines)}"
        self._add(f"{name}[lazy]: ({text}) {literal(end)}")
        return name

    def json(self, schema: Schema, tool: Tool, is_root: bool = False) -> str:
        """A part of the tool's schema takes the whole along, if it refers to anything."""
        if not is_root and _REFERENCE in json.dumps(schema):
            text = json.dumps({**schema, "$defs": {"root": tool.parameters}})
            schema = json.loads(text.replace(_REFERENCE, f"{_REFERENCE}/$defs/root"))
        self._spend(len(json.dumps(schema)) + _CHARACTERS_A_SCHEMA)
        self._schemas[name := f"json_{len(self._schemas)}"] = JsonArguments(dict(schema), tool.strict, tool.param)
        return f"@{name}"

    def any_order(self, required: Sequence[str], optional: Sequence[str], separator: str = "") -> str:
        """Each at most once. The parameter has a bit for each that has been written."""
        if not (items := [*required, *optional]):
            return '""'
        name, between = f"order_{len(self._lines)}", literal(separator) if separator else ""
        choices = [f'"" %if is_ones([0:{len(required)}])' if required else '"" %if true']
        choices += [f"{between} {item} {name}::set_bit({bit}) %if bit_clear({bit})" for bit, item in enumerate(items)]
        self._add(f"{name}::_: {' | '.join(choices)}")
        return either([f"{item} {name}::{1 << bit}" for bit, item in enumerate(items)]) + ("" if required else "?")

    def _add(self, line: str) -> None:
        self._spend(len(line))
        self._lines.append(line)

    def _spend(self, characters: int) -> None:
        self._characters += characters
        if self._characters > _MOST_CHARACTERS:
            raise too_large()


def too_large() -> TooLarge:
    return TooLarge(
        "The tools' schemas are too many, too large or too deep to enforce. Send fewer, or simpler.", "tools"
    )


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(choices: Sequence[str]) -> str:
    return f"({' | '.join(choices)})"


def bare_string(schema: Schema, tool: Tool, end: str) -> str:
    """A string that stands without quotes or escapes, and so cannot hold the tag that ends it."""
    if "const" in schema:
        return literal(schema["const"])
    least, most, pattern = schema.get("minLength", 0), schema.get("maxLength", ""), schema.get("pattern")
    is_sound = type(least) is int and (most == "" or type(most) is int) and isinstance(pattern, str | None)
    check_keywords(schema, tool, ("minLength", "maxLength", "pattern") if is_sound else ())
    terms = [f"/(?s:.{{{least},{most}}})/" if is_sound else ANY_TEXT, f"~({ANY_TEXT} {literal(end)} {ANY_TEXT})"]
    if pattern and tool.strict:
        inner = re.sub(r"\\.|[/\n]", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), pattern)
        before, after = (
            "" if anchored else "(?s:.*)" for anchored in (inner[0] == "^", re.search(r"(?<!\\)\$$", inner))
        )
        terms.append(f"/{before}({inner[0 if before else 1 : None if after else -1]}){after}/")
    return f"({' & '.join(terms)})"


def check_keywords(schema: Schema, tool: Tool, enforced: Collection[str]) -> None:
    if tool.strict and (others := sorted(constraints(schema) - {"type", *enforced})):
        raise unenforceable(tool, ", ".join(others))


def unenforceable(tool: Tool, what: str) -> RequestError:
    message = f"{tool.param}: {what:.200} cannot be enforced in this model's call format. Drop it, or drop strict."
    return RequestError(message, tool.param)
