"""Checks what a chat request says beside its messages: tools, thinking, the template's variables, media settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ... import limits
from ...errors import RequestError
from ...parsing.tools import Tool
from .fields import FieldChecker, flag, json_text, json_value, pixel_count, text_field

CHAT_KEYWORDS = (
    *("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "chat_template_kwargs"),
    *("continue_final_message", "add_generation_prompt", "mm_processor_kwargs"),
)
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_NOT_VARIABLES = {  # the renderer's own arguments
    *("messages", "conversations", "tools", "chat_template", "tokenize", "return_assistant_tokens_mask"),
    *("add_generation_prompt", "continue_final_message"),
}
_MOST_JSON = limits.MIB  # characters of the tools, and of the template's variables
_MOST_NAME = 256
_MOST_FPS = 1000
_TOOL_CHOICES = 'tool_choice must be auto, none, required or {"type": "function", "function": {"name": NAME}}.'


@dataclass(frozen=True)
class ChatOptions:
    definitions: list[dict[str, Any]]  # the tools as the template gets them; none if the reply may not call
    tools: dict[str, Tool]  # those that the reply may call, by name
    call_required: bool
    parallel_calls: bool
    reasoning_effort: str | None
    variables: dict[str, Any]  # for the template
    continue_final_message: bool
    add_generation_prompt: bool
    min_pixels: int | None
    max_pixels: int | None
    fps: float | None

    @classmethod
    def parse(cls, given: Mapping[str, Any], checker: FieldChecker) -> "ChatOptions":
        """`given` holds some of `CHAT_KEYWORDS`, in OpenAI's and vLLM's shapes."""
        if unknown := sorted(given.keys() - {*CHAT_KEYWORDS}):
            raise RequestError(f"Not supported: {', '.join(unknown):.200}.", unknown[0])
        definitions = _json_option(given, "tools", list)
        tools = _tools(definitions, checker)
        names, required, is_named = _choice(given.get("tool_choice"), tools)
        if (effort := given.get("reasoning_effort")) not in (None, *_EFFORTS):
            raise RequestError(f"reasoning_effort must be one of {', '.join(_EFFORTS)}.", "reasoning_effort")
        variables = _json_option(given, "chat_template_kwargs", dict)
        checker.only(variables, (*(variables.keys() - _NOT_VARIABLES),), "chat_template_kwargs")
        flag(variables.get("enable_thinking"), "chat_template_kwargs.enable_thinking", False)
        continues = flag(given.get("continue_final_message"), "continue_final_message", False)
        if (adds := flag(given.get("add_generation_prompt"), "add_generation_prompt", not continues)) and continues:
            raise RequestError("continue_final_message needs add_generation_prompt off.", "add_generation_prompt")
        media = _json_option(given, "mm_processor_kwargs", dict)
        checker.only(media, ("min_pixels", "max_pixels", "fps"), "mm_processor_kwargs")
        if (fps := media.get("fps")) is not None and not (type(fps) in (int, float) and 1e-6 <= fps <= _MOST_FPS):
            raise RequestError(f"fps must be a number above 0, up to {_MOST_FPS}.", "mm_processor_kwargs.fps")
        return cls(
            definitions=[
                {key: value for key, value in one.items() if key in ("type", "function")}
                for one, name in zip(definitions, tools, strict=True)
                if is_named or name in names  # so that naming one leaves the prompt, and its cached blocks, as they are
            ],
            tools={name: tools[name] for name in names},
            call_required=required,
            parallel_calls=flag(given.get("parallel_tool_calls"), "parallel_tool_calls", True) and not is_named,
            reasoning_effort=effort,
            variables={
                key: value for key, value in variables.items() if value is not None and key not in _NOT_VARIABLES
            },
            continue_final_message=continues,
            add_generation_prompt=adds,
            min_pixels=pixel_count(media.get("min_pixels"), "min_pixels"),
            max_pixels=pixel_count(media.get("max_pixels"), "max_pixels"),
            fps=fps,
        )


def _json_option(given: Mapping[str, Any], name: str, kind: type) -> Any:
    """A copy of our own, of bounded size."""
    if given.get(name) is None:
        return kind()
    if len(text := json_text(given[name], name)) > _MOST_JSON:
        raise RequestError(f"{name} has {len(text):,} characters of JSON; the limit is {_MOST_JSON:,}.", name)
    if not isinstance(value := json_value(text, name), kind):
        raise RequestError(f"{name} must be {'a list' if kind is list else 'an object'}.", name)
    return value


def _tools(definitions: list[Any], checker: FieldChecker) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for index, definition in enumerate(definitions):
        function = definition.get("function") if isinstance(definition, dict) else None
        if not isinstance(function, dict) or definition.get("type", "function") != "function":
            wanted = '{"type": "function", "function": {...}}'
            raise RequestError(
                f"tools[{index}] must be {wanted}: no other kind of tool is supported.", f"tools[{index}]"
            )
        checker.only(definition, ("type", "function"), f"tools[{index}]")
        name = text_field(function, "name", where := f"tools[{index}].function")
        if not name or len(name) > _MOST_NAME or not name.isprintable():
            raise RequestError(f"{where}.name must be 1 to {_MOST_NAME} printable characters.", f"{where}.name")
        if name in tools:
            raise RequestError(f"Two tools are named {name!r}.", f"{where}.name")
        text_field(function, "description", where)
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise RequestError(f"{where}.parameters must be the JSON Schema of an object.", f"{where}.parameters")
        tools[name] = Tool(
            name, parameters, flag(function.get("strict"), f"{where}.strict", False), f"{where}.parameters"
        )
    return tools


def _choice(choice: Any, tools: Mapping[str, Tool]) -> tuple[list[str], bool, bool]:
    """The names that may be called, whether one must be, and whether the choice is of exactly one."""

    def name_in(named: Any) -> str:
        function = named.get("function") if isinstance(named, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
            raise RequestError(_TOOL_CHOICES, "tool_choice")
        if name not in tools:
            raise RequestError(f"tool_choice names {name!r:.60}, which is not among the tools.", "tool_choice")
        return name

    names, mode = list(tools), choice or "auto"
    if isinstance(choice, Mapping):
        allowed = choice.get("allowed_tools")
        if not (isinstance(allowed, Mapping) and isinstance(allowed.get("tools"), list)):
            return [name_in(choice)], True, True
        names, mode = list(dict.fromkeys(map(name_in, allowed["tools"]))), allowed.get("mode")
    if mode not in ("auto", "none", "required"):
        raise RequestError(_TOOL_CHOICES, "tool_choice")
    if mode == "required" and not names:
        raise RequestError("tool_choice is required, but there are no tools.", "tool_choice")
    return [] if mode == "none" else names, mode == "required", False
