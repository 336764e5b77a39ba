"""What a chat template does with tools, found by trying it; and what is written in its place where it does nothing."""

import itertools
import json
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from ...errors import RequestError
from ...parsing.call_formats import JSON_CALLS, call_format_in
from .chat_format import BREAK, SLOT, words
from .control_tokens import any_of, map_strings
from .messages import MediaPart, Turn, media_of

_TOOL, _CALL, _RESULT = "probe_tool", "probe_call", "probe_result"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "?"}}, "required": ["x"]}
_DEFINITIONS = [{"type": "function", "function": {"name": _TOOL, "description": "?", "parameters": _PARAMETERS}}]
_QUESTION = Turn("user", ["?"], True)
_CALLING = Turn("assistant", [""], True, [{"id": "call00001", "name": _CALL, "arguments": {"x": "?"}}])
_ANSWERED = Turn("tool", [_RESULT], True, extras={"tool_call_id": "call00001"})

Tools = list[dict[str, Any]]


class ToolUse:
    def __init__(self, write: Callable[..., str], added: Collection[str], response_template: Any = None) -> None:
        """`write(turns, **variables)` is the template, and `added` are the vocabulary's added tokens."""

        def written(turns: list[Turn], tools: Tools | None = None) -> str:
            try:
                return write(turns, tools=tools, add_generation_prompt=True)
            except RequestError:
                return ""

        loop = [_QUESTION, _CALLING, _ANSWERED]
        listing, history = written([_QUESTION], _DEFINITIONS), written(loop, _DEFINITIONS)
        own_format = call_format_in(history + listing, response_template)
        self.knows_tools = bool(own_format) and _TOOL in listing
        self.call_format = own_format or JSON_CALLS
        self._writes_calls = _CALL in history
        self._writes_results = self._writes_calls and _RESULT in history
        showing = Turn("tool", [MediaPart("image", b"")], extras=_ANSWERED.extras)
        self._results_take_images = self._writes_results and SLOT in written([_QUESTION, _CALLING, showing])
        tokens = any_of(token for token in added if token.strip() and not token.isalnum())
        plain = written([_QUESTION, Turn("assistant", ["?"], True), _QUESTION])
        marks = {*tokens.findall(written(*self._fitted(loop, _DEFINITIONS)))} - {*tokens.findall(plain)}
        self._mark = any_of(marks - {"<think>", "</think>"})

    def fitted(self, turns: list[Turn], tools: Tools | None) -> tuple[list[Turn], Tools | None]:
        """As the template can take them. The tags around tools and results are only spelled where those hold them.

        Otherwise a result could close itself, and go on as the user in whose turn it stands.
        """
        return self._fitted(list(map(self._without_marks, turns)), map_strings(self._broken, tools))

    def _fitted(self, turns: list[Turn], tools: Tools | None) -> tuple[list[Turn], Tools | None]:
        if tools and not self.knows_tools:
            turns, tools = _with_tools_described(turns, tools), None
        if not self._writes_calls:
            turns = list(map(_with_calls_spelled, turns))
        if not self._results_take_images and any(turn.role == "tool" for turn in turns):
            turns = _pictures_after_results(turns) if self._writes_results else _results_from_the_user(turns)
        return turns, tools

    def _without_marks(self, turn: Turn) -> Turn:
        if turn.role != "tool":
            return replace(turn, calls=map_strings(self._broken, turn.calls)) if turn.calls else turn
        parts = _joined(turn.parts) if self._mark.search(words(turn)) else turn.parts  # a mark may span two
        return map_strings(self._broken, replace(turn, parts=parts))

    def _broken(self, text: str) -> str:
        return self._mark.sub(_break, text)


def _break(mark: re.Match[str]) -> str:
    return mark[0][0] + BREAK + mark[0][1:]


def _with_text(turn: Turn, text: str) -> Turn:
    *parts, last = turn.parts
    ending: list[str | MediaPart] = [last + "\n" * bool(last) + text] if isinstance(last, str) else [last, text]
    return replace(turn, parts=[*parts, *ending])


def _with_tools_described(turns: list[Turn], tools: Tools) -> list[Turn]:
    """Before the last question: not every model has a system role, and a small one copies from what it read last."""
    functions = ({key: value for key, value in tool["function"].items() if key != "strict"} for tool in tools)
    text = "Answer by calling a function:\n" + "\n".join(json.dumps(one, ensure_ascii=False) for one in functions)
    if turns[-1].role != "user":
        return [*turns, Turn("user", [text], True)]
    first, *others = turns[-1].parts
    opening: list[str | MediaPart] = [f"{text}\n\n{first}"] if isinstance(first, str) else [f"{text}\n\n", first]
    return [*turns[:-1], replace(turns[-1], parts=[*opening, *others])]


def _with_calls_spelled(turn: Turn) -> Turn:
    if not turn.calls:
        return turn
    calls = (JSON_CALLS.write({"name": call["name"], "arguments": call["arguments"]}) for call in turn.calls)
    return _with_text(replace(turn, calls=[]), JSON_CALLS.separator.join(calls))


def _results_from_the_user(turns: list[Turn]) -> list[Turn]:
    """A run of results, and a question that follows it, make one turn, since some templates insist on alternation."""
    fitted: list[Turn] = []
    for before, turn in itertools.pairwise([_QUESTION, *turns]):
        parts = ["<tool_response>\n", *turn.parts, "\n</tool_response>"] if turn.role == "tool" else turn.parts
        if before.role == "tool" and turn.role in ("tool", "user"):
            fitted.append(_from_the_user([*fitted.pop().parts, "\n", *parts]))
        else:
            fitted.append(_from_the_user(parts) if turn.role == "tool" else turn)
    return fitted


def _from_the_user(parts: list[str | MediaPart]) -> Turn:
    joined = _joined(parts)
    return Turn("user", joined, is_string=all(isinstance(part, str) for part in joined))


def _joined(parts: list[str | MediaPart]) -> list[str | MediaPart]:
    """With each run of texts as one."""
    joined: list[str | MediaPart] = []
    for is_text, group in itertools.groupby(parts, lambda part: isinstance(part, str)):
        run: list[Any] = list(group)
        joined += ["".join(run)] if is_text else run
    return joined


def _pictures_after_results(turns: list[Turn]) -> list[Turn]:
    fitted: list[Turn] = []
    for is_result, group in itertools.groupby(turns, lambda turn: turn.role == "tool"):
        run = list(group)
        if not (is_result and (pictures := media_of(run))):
            fitted += run
            continue
        fitted += [replace(turn, parts=[one for one in turn.parts if isinstance(one, str)] or [""]) for turn in run]
        fitted.append(Turn("user", list(pictures)))
    return fitted
