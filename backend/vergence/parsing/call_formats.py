"""The notations in which models call tools: how to read each, and a grammar for it."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from .lark import ANY_TEXT, MOST_PROPERTIES, Rules, bare_string, check_keywords, either, literal, unenforceable
from .tools import Schema, Tool, constraints, properties_of, type_of

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them, and so models too
_OBJECT_KEYWORDS = ("properties", "required", "additionalProperties")


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]


class CallFormat:
    """A call is `opening`, a body that starts with `lead` after any blanks, and `closing`."""

    opening, lead, closing = "<tool_call>", "", "</tool_call>"
    separator = "\n"  # between calls
    marks: tuple[str, ...] = ()  # further tags inside a body
    head: re.Pattern[str] | None = None  # matches a body up to arguments that are JSON, and so can be streamed
    has_grammar = True

    def read(self, body: str, tools: Mapping[str, Tool]) -> Call:
        """Raises `ValueError` if it is no whole call."""
        raise NotImplementedError

    def rule(self, tool: Tool, rules: Rules) -> str:
        """For a body and `closing`."""
        raise NotImplementedError


class JsonCalls(CallFormat):
    """`{"name": "f", "arguments": {"x": 1}}`: Hermes' format, which the Qwens had up to Qwen3."""

    lead = "{"
    head = re.compile(r'\s*\{\s*"name"\s*:\s*"(?P<name>[^"\\]+)"\s*,\s*"arguments"\s*:\s*(?=\{)')

    def write(self, call: Mapping[str, Any]) -> str:
        return f"{self.opening}\n{json.dumps(call, ensure_ascii=False)}\n{self.closing}"

    def read(self, body: str, tools: Mapping[str, Tool]) -> Call:
        call = json.loads(body)
        arguments = call.get("arguments", call.get("parameters")) or {}
        return _call(call.get("name"), json.loads(arguments) if isinstance(arguments, str) else arguments)

    def rule(self, tool: Tool, rules: Rules) -> str:
        schema = {"type": "object", **tool.parameters}
        if schema.get("properties") == {} and not any(schema[key] for key in constraints(schema) - {"type"}):
            schema["additionalProperties"] = False  # it takes no arguments, and a weak model would invent some
        head = f'\n{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "arguments": '
        return " ".join([literal(head), rules.json(schema, tool, is_root=True), literal(f"}}\n{self.closing}")])


class XmlCalls(CallFormat):
    """`<function=f><parameter=x>1</parameter></function>`, from Qwen3.5 on. Only the schema tells 1 from "1"."""

    lead = "<function="
    _FUNCTION = re.compile(r"\s*<function=(.+?)>\s*(?=<)")
    _PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
    _END = "\n</parameter>"

    def read(self, body: str, tools: Mapping[str, Tool]) -> Call:
        if not (function := self._FUNCTION.match(body)):
            raise ValueError(body)
        tool, arguments, end = tools.get(function[1]) or Tool(function[1], {}), {}, function.end()
        schemas = {key: one for top in tool.alternatives(tool.parameters) for key, one in properties_of(top).items()}
        while parameter := self._PARAMETER.match(body, end):
            key, end = parameter[1], parameter.end()
            arguments[key] = self._typed(parameter[2], tool.alternatives(schemas.get(key)))
        if body[end:].rstrip() != "</function>":
            raise ValueError(body)
        return Call(tool.name, arguments)

    def rule(self, tool: Tool, rules: Rules) -> str:
        def parameter(key: str | None, schema: Any) -> str:
            start = r"/<parameter=[^>\n]+>\n/" if key is None else literal(f"<parameter={key}>\n")
            return f'{start} {self._value(tool.alternatives(schema), tool, rules)} "\\n"'

        bodies = [_members(top, tool, rules, parameter, "") for top in _argument_schemas(tool)]
        return " ".join(
            [literal(f"\n{self.lead}{tool.name}>\n"), either(bodies), literal(f"</function>\n{self.closing}")]
        )

    def _typed(self, text: str, choices: list[Schema]) -> Any:
        """Where a string would do, it stays one, unless it is a list, an object or null that would do too."""
        types = {one["type"] for one in choices if one["type"] != "string" or one.get("const", text) == text}
        with suppress(ValueError):
            value = json.loads(_PYTHON_WORDS.get(text.strip(), text), parse_constant=str)
            if "string" not in types or type_of(value) in types & {"array", "object", "null"}:
                return value
        return text

    def _value(self, choices: list[Schema], tool: Tool, rules: Rules) -> str:
        has_text = any(one["type"] == "string" and "const" not in one for one in choices)
        words, values = [], []
        for one in choices:
            if one["type"] == "string":
                words.append(bare_string(one, tool, self._END.strip()))
            elif one["type"] in ("boolean", "null"):
                words += map(literal, _words(one, tool))
            elif one["type"] in ("array", "object") or not has_text:
                values.append(f"{rules.json(one, tool)} {literal(self._END)}")
        # A string that starts like JSON would be read as JSON, unchecked.
        text = either(words) + (rf" & ~(/\s*[\[{{]/ {ANY_TEXT})" if values else "")
        return _one_of([*values, *([rules.until(self._END, text)] if words else [])], tool)


class GemmaCalls(CallFormat):
    """`call:f{x:1,y:<|"|>a<|"|>}`: Gemma 4's JSON, with bare keys and with strings unescaped between marks."""

    opening, lead, closing, separator = "<|tool_call>", "call:", "<tool_call|>", ""
    _QUOTE = '<|"|>'
    marks = (_QUOTE,)
    _NOT_JSON = re.compile(
        r'<\|"\|>(?P<string>.*?)<\|"\|>|"(?:\\.|[^"\\])*"|(?<=[{,])\s*(?P<key>[^\s{}\[\],:<"][^{}\[\],:<]*)(?=:)'
        r"|(?P<word>True|False|None)",
        re.DOTALL,
    )

    def read(self, body: str, tools: Mapping[str, Tool]) -> Call:
        def as_json(found: re.Match[str]) -> str:
            if found["key"] or found["string"] is not None:
                return json.dumps(found["key"].strip() if found["key"] else found["string"])
            return _PYTHON_WORDS.get(found[0], found[0])

        name, brace, arguments = body.strip().removeprefix(self.lead).partition("{")
        return _call(name, json.loads(self._NOT_JSON.sub(as_json, brace + arguments)))

    def rule(self, tool: Tool, rules: Rules) -> str:
        arguments = either([self._choice(top, tool, rules) for top in _argument_schemas(tool)])
        return f"{literal(self.lead + tool.name)} {arguments} {literal(self.closing)}"

    def _value(self, schema: Any, tool: Tool, rules: Rules) -> str:
        def body() -> str:
            return _one_of([self._choice(one, tool, rules) for one in tool.alternatives(schema)], tool)

        return rules.named([tool.name, schema], body)

    def _choice(self, schema: Schema, tool: Tool, rules: Rules) -> str:
        def member(key: str | None, inner: Any) -> str:
            start = r"/[\w.-]+:/" if key is None else literal(f"{key}:")
            return f"{start} {self._value(inner, tool, rules)}"

        if schema["type"] == "string":
            return f"{literal(self._QUOTE)} {rules.until(self._QUOTE, bare_string(schema, tool, self._QUOTE))}"
        if schema["type"] in ("boolean", "null"):
            return either(list(map(literal, _words(schema, tool))))
        if schema["type"] == "object":
            return f'"{{" {_members(schema, tool, rules, member, ",")} "}}"'
        if schema["type"] != "array":
            return rules.json(schema, tool)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        is_sound = type(least) is int and (most is None or (type(most) is int and most >= max(least, 1)))
        check_keywords(schema, tool, ("items", "minItems", "maxItems") if is_sound else ("items",))
        least, most = (least, most) if is_sound else (0, None)
        item = self._value(schema.get("items"), tool, rules)
        more = "" if most == 1 else f' ("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
        return f'"[" ({item}{more}){"" if least else "?"} "]"'


class DeclaredCalls(CallFormat):
    """Any other format that a checkpoint describes in its `response_template`, read by transformers."""

    has_grammar = False

    def __init__(self, response_template: Mapping[str, Any]) -> None:
        calls = response_template["fields"]["tool_calls"]
        self.opening, self.closing = calls["open"], calls["close"]
        if not all(tag and isinstance(tag, str) for tag in (self.opening, self.closing)):
            raise ValueError("Only fixed tags can be told apart while a reply streams.")
        from transformers.utils.chat_parsing import parse_response

        self._parse = functools.partial(parse_response, response_template=dict(response_template), prefix="")

    def read(self, body: str, tools: Mapping[str, Tool]) -> Call:
        schemas = [{"name": tool.name, "parameters": tool.parameters} for tool in tools.values()]
        try:
            found = self._parse(self.opening + body + self.closing, tools=schemas)["tool_calls"]
            (call,) = found if isinstance(found, list) else [found]
            return _call(call["function"]["name"], call["function"]["arguments"])
        except Exception as error:  # the template is the checkpoint's, and the engine's thread must outlive its faults
            raise ValueError(body) from error


JSON_CALLS = JsonCalls()
CALL_FORMATS = (XmlCalls(), GemmaCalls(), JSON_CALLS)


def call_format_in(prompt: str, response_template: Any = None) -> CallFormat | None:
    """The format of the calls that a template has written."""
    known: list[CallFormat] = list(CALL_FORMATS)
    with suppress(LookupError, TypeError, ValueError):
        known.append(DeclaredCalls(response_template))
    for one in known:
        if re.search(rf"{re.escape(one.opening)}\s*{re.escape(one.lead)}", prompt):
            return one
    return None


def _call(name: Any, arguments: Any) -> Call:
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError(name)
    return Call(name, arguments)


def _lists_its_properties(schema: Schema) -> bool:
    required = schema.get("required", [])
    return isinstance(required, list) and all(isinstance(key, str) and key in properties_of(schema) for key in required)


def _argument_schemas(tool: Tool) -> list[Schema]:
    return [one for one in tool.alternatives(tool.parameters) if one["type"] == "object"] or [{"type": "object"}]


def _members(schema: Schema, tool: Tool, rules: Rules, member: Callable[[str | None, Any], str], comma: str) -> str:
    """An object's properties, in any order; or any members, if it lists none. `member` gets None for any key."""
    properties, others = properties_of(schema), schema.get("additionalProperties", "properties" not in schema)
    check_keywords(schema, tool, _OBJECT_KEYWORDS)
    if _lists_its_properties(schema) and len(properties) <= MOST_PROPERTIES and (properties or others is False):
        required, written = schema.get("required", []), {key: member(key, one) for key, one in properties.items()}
        optional = [rule for key, rule in written.items() if key not in required]
        return rules.any_order([rule for key, rule in written.items() if key in required], optional, comma)
    if tool.strict and (properties or schema.get("required")):
        raise unenforceable(tool, f"over {MOST_PROPERTIES} properties, or a required one that is not listed,")
    one = member(None, None if properties else others)
    return f"({one} ({literal(comma) if comma else ''} {one})*)?"


def _words(schema: Schema, tool: Tool) -> list[str]:
    check_keywords(schema, tool, ("const",))
    values = [None] if schema["type"] == "null" else [schema["const"]] if "const" in schema else [True, False]
    return [spelled for value in values for spelled in (json.dumps(value), str(value))]


def _one_of(choices: list[str], tool: Tool) -> str:
    if not choices:
        raise unenforceable(tool, "a schema that no value satisfies")
    return either(choices)
