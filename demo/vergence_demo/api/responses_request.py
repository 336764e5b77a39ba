"""A request to OpenAI's Responses route, and the chat completion that it stands for.

Only shapes are changed here. Fields that this module does not know go along, so the engine names them if it must.
"""

import re
from typing import Annotated, Any

from pydantic import Field, SkipValidation, StringConstraints

from vergence import RequestError

from .schemas import MOST_NAMED, STATELESS, Body, ChatRequest, Json, MediaOptions, SamplingFields, Strict, refusal

_LOGPROBS = "message.output_text.logprobs"
_Label = Annotated[str, StringConstraints(max_length=512)]
# What clients send back with an earlier output.
_BOOKKEEPING = ("type", "id", "status", "phase", "annotations", "logprobs", "parsed", "parsed_arguments")
_CHAT_NAMES = {"messages": "input", "response_format": "text.format", "reasoning_effort": "reasoning.effort"}


class TextOptions(Strict):
    format: Json = Field(default={"type": "text"}, description="Its `type` is `text`, `json_object` or `json_schema`.")


class ReasoningOptions(Strict):
    effort: str | None = None


class NoOptions(Strict):
    pass


class SharedFields(SamplingFields):
    """Those that mean the same in a chat completion."""

    stream: bool = False
    top_logprobs: int | None = None
    parallel_tool_calls: bool | None = None
    structured_outputs: Json | None = None
    chat_template_kwargs: Json | None = None
    mm_processor_kwargs: MediaOptions = MediaOptions()
    boxes: bool = False


class ResponsesRequest(SharedFields, Body):
    input: SkipValidation[str | list[Any]] = Field(
        description="One user message, or the whole conversation: messages, function calls, their outputs, reasoning.",
        examples=["Hello"],
    )
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: list[Any] = Field([], description="Functions that the model may call.")
    tool_choice: SkipValidation[str | Json] = "auto"
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field([], max_length=MOST_NAMED, description=f"Only `{_LOGPROBS}` adds anything.")
    metadata: dict[_Label, _Label] = Field({}, max_length=MOST_NAMED, fail_fast=True)
    stream_options: NoOptions = NoOptions()

    def repeated(self) -> Json:
        """The settings that a response states again."""
        names = ("instructions", "max_output_tokens", "metadata", "temperature", "top_p", "tools", "tool_choice")
        return {name: getattr(self, name) for name in names} | {
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "reasoning": {"effort": self.reasoning.effort},
            "text": {"format": self.text.format},
            "store": False,
        }


class AsChat:
    """`request` is the chat completion. `renamed` puts a refusal of it in the words of the client's own request."""

    def __init__(self, asked: ResponsesRequest) -> None:
        self._messages: list[Json] = []
        self._origins: list[str] = []  # of each message
        self._faults: dict[str, str | None] = {}
        if asked.instructions:
            self._append({"role": "system", "content": asked.instructions}, "instructions")
        if isinstance(asked.input, list):
            for index, item in enumerate(asked.input):
                self._add_item(item, f"input[{index}]")
        elif isinstance(asked.input, str):
            self._append({"role": "user", "content": asked.input}, "input")
        else:
            self._fault("input", "It must be a string or a list of items.")
        tools = [self._tool(tool, f"tools[{index}]") for index, tool in enumerate(asked.tools)]
        if self._faults:
            raise refusal(self._faults)
        self.request = ChatRequest.parse(
            asked.values_of(SharedFields)
            | {
                "model": asked.model,
                "messages": self._messages,
                "max_tokens": asked.max_output_tokens,
                "tools": tools,
                "tool_choice": _tool_choice(asked.tool_choice),
                "response_format": _response_format(asked.text.format),
                "reasoning_effort": asked.reasoning.effort,
                "logprobs": _LOGPROBS in asked.include or None,
            }
        )

    def renamed(self, error: RequestError) -> RequestError:
        def rename(text: str) -> str:
            text = re.sub(r"\bmessages\[(\d+)\]", lambda found: self._origin(int(found[1])), text)
            return re.sub(f"^({'|'.join(_CHAT_NAMES)})\\b(\\.json_schema)?", lambda found: _CHAT_NAMES[found[1]], text)

        error.args, error.param = (rename(str(error)),), error.param and rename(error.param)
        return error

    def _origin(self, index: int) -> str:
        return self._origins[index] if index < len(self._origins) else "input"

    def _add_item(self, item: Any, where: str) -> None:
        if not isinstance(item, dict):
            return self._fault(where, "It must be an object.")
        fields = _without(item, *_BOOKKEEPING)
        match item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message"):
            case "message":
                message = fields | {"content": self._content(item.get("content"), f"{where}.content")}
                last = self._messages[-1] if self._messages else {}
                is_begun = last.get("role") == item.get("role") == "assistant" and last["content"] is None
                last.update(message) if is_begun else self._append(message, where)
            case "reasoning":
                parts = item.get("content") or item.get("summary") or []
                if not (isinstance(parts, list) and all(_has_text(part) for part in parts)):
                    return self._fault(f"{where}.content", "It must be a list of parts with text.")
                if thoughts := "".join(part["text"] for part in parts):
                    self._append({"role": "assistant", "content": None, "reasoning_content": thoughts}, where)
            case "function_call":
                if not self._messages or self._messages[-1].get("role") != "assistant":
                    self._append({"role": "assistant", "content": None}, where)
                if isinstance(calls := self._messages[-1].setdefault("tool_calls", []), list):
                    calls.append(
                        {"id": item.get("call_id"), "type": "function", "function": _without(fields, "call_id")}
                    )
            case "function_call_output":
                content = self._content(item.get("output"), f"{where}.output")
                result = {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
                self._append(_without(fields, "call_id", "output") | result, where)
            case "item_reference":
                self._fault(f"{where} (an item_reference)", STATELESS)
            case other:
                self._fault(f"{where}.type", f"{other!r:.60} is not supported.")

    def _content(self, content: Any, where: str) -> Any:
        if not isinstance(content, list):
            return content
        return [self._part(part, f"{where}[{index}]") for index, part in enumerate(content)]

    def _part(self, part: Any, where: str) -> Any:
        if not isinstance(part, dict):
            return part
        if part.get("file_id"):
            self._fault(f"{where}.file_id", STATELESS)
        fields = _without(part, *_BOOKKEEPING, "prompt_cache_breakpoint")
        match part.get("type"):
            case "input_text" | "output_text":
                return fields | {"type": "text"}
            case "refusal":
                return {"type": "text", "text": part.get("refusal")}
            case "input_image":
                return {
                    "type": "image_url",
                    "image_url": _without(fields, "image_url") | {"url": part.get("image_url")},
                }
            case "input_file":
                return {"type": "file", "file": _without(fields, "detail") if part.get("detail") != "low" else fields}
        return part

    def _tool(self, tool: Any, where: str) -> Any:
        if isinstance(tool, dict) and tool.get("type") != "function":
            self._fault(f"{where}.type", f"{tool.get('type')!r:.60} is not supported; only functions are.")
        return _nested(tool)

    def _append(self, message: Json, origin: str) -> None:
        self._messages.append(message)
        self._origins.append(origin)

    def _fault(self, name: str, cause: str) -> None:
        if len(self._faults) < MOST_NAMED:
            self._faults[name] = cause


def _nested(given: Any) -> Any:
    """Chat completions have `{"type": "function", "function": {"name": ...}}` where this route has all in one."""
    if isinstance(given, dict) and isinstance(kind := given.get("type"), str):
        return {"type": kind, kind: _without(given, "type")}
    return given


def _tool_choice(choice: Any) -> Any:
    if isinstance(choice, dict) and isinstance(allowed := choice.get("tools"), list):
        choice = choice | {"tools": list(map(_nested, allowed))}
    return _nested(choice)


def _response_format(given: Json) -> Json:
    return _nested(given) if given.get("type") == "json_schema" else given


def _has_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _without(given: Json, *names: str) -> Json:
    """Nor those that are null."""
    return {name: value for name, value in given.items() if name not in names and value is not None}
