"""Sorts a reply's text, as it comes, into thinking, answer and calls. How the text is cut up makes no difference."""

import functools
import json
import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import regex  # which, unlike `re`, can tell that a text ends in the start of a match

from .call_formats import CallFormat
from .results import ToolCall, ToolCallDelta
from .tools import Tool

_BLANKS = r"\s{0,16}"  # dropped before a tag. Bounded, so that a reply of nothing but blanks still streams
_JSON_MARK = re.compile(r'\\.?|["{}\[\]<]', re.DOTALL)


class Thinking(NamedTuple):
    opening: str
    closing: str
    gap: str  # between `closing` and the answer
    is_open: bool = False  # the prompt has written `opening`


THINKING_FORMATS = (Thinking("<think>", "</think>", "\n\n"), Thinking("<|channel>thought\n", "<channel|>", ""))


@dataclass(slots=True)
class Delta:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)


class ReplyParser:
    """For one reply. Each state is a method that takes what it can from `_unread`, and returns the next state.

    What only looks like a call is passed on as text. With `calls_anywhere`, a call may follow text, or end thinking
    that was never closed; without, the answer is either calls or text, in which tags mean nothing.
    """

    def __init__(
        self,
        thinking: Thinking | None,
        call_format: CallFormat | None = None,
        tools: Mapping[str, Tool] | None = None,
        calls_anywhere: bool = False,
    ) -> None:
        self._thinking, self._format, self._tools = thinking, call_format, tools or {}
        self._anywhere = call_format if calls_anywhere else None
        self._is_thinking = bool(thinking and thinking.is_open)
        self._state: _State = self._prose if self._is_thinking else self._start
        self._unread, self._ended, self._delta = "", False, Delta()
        self._thoughts: list[str] = []
        self._calls: list[list[ToolCallDelta]] = []
        self._after_tag = self._has_text = False  # newlines between a tag and the text that follows are dropped
        self._body = self._searched = 0  # offsets in `_unread`, while that starts with a call
        self._depth, self._in_string = 0, False  # within streamed arguments
        self.reasoning_tokens = 0

    @property
    def reasoning(self) -> str | None:
        return "".join(self._thoughts) or None

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [
            ToolCall(str(deltas[0].id), str(deltas[0].name), "".join(delta.arguments for delta in deltas))
            for deltas in self._calls
        ]

    def push(self, text: str) -> Delta:
        """Takes one token's text."""
        self._unread += text
        self._delta, was_thinking = Delta(), self._is_thinking
        while following := self._state():
            self._state = following
        self.reasoning_tokens += was_thinking or self._is_thinking
        return self._delta

    def finish(self, text: str = "") -> Delta:
        """Takes the last token's text, and gives up all that was held back."""
        self._ended = True
        return self.push(text)

    def _start(self) -> "_State | None":
        if self._thinking and (found := self._match(_tags(self._thinking.opening))):
            if found.partial:
                return None
            self._unread, self._is_thinking, self._after_tag = self._unread[found.end() :], True, True
            return self._prose
        return self._answer

    def _answer(self) -> "_State | None":
        if self._anywhere:
            return self._prose
        if self._format and (found := self._match(_tags(None, self._format))):
            return None if found.partial else self._enter_call(found)
        return self._plain

    def _plain(self) -> None:
        self._pass_on(len(self._unread))

    def _prose(self) -> "_State | None":
        closing = self._thinking.closing if self._thinking and self._is_thinking else None
        found = _tags(closing, self._anywhere).search(self._unread, partial=not self._ended)
        if found is None and self._calls and self._ended:
            self._unread = re.sub(rf"{_BLANKS}\Z", "", self._unread)
        self._pass_on(found.start() if found else len(self._unread))
        if found is None or found.partial:
            return None
        if found["call"]:
            return self._enter_call(found)
        self._unread, self._is_thinking, self._after_tag = self._unread[len(found[0]) :], False, True
        return self._answer

    def _enter_call(self, found: Any) -> "_State":
        self._body = self._searched = found.end("call") - found.start()
        return self._call

    def _call(self) -> "_State | None":
        """A closing tag counts only if a whole call comes before it, since a string may hold one."""
        form, text = self._format, self._unread
        assert form
        if form.head and (head := form.head.match(text, self._body)):
            self._unread, self._depth, self._in_string = text[head.end() :], 0, False
            self._open_call(head["name"], "")
            return self._arguments
        while (at := text.find(form.closing, self._searched)) >= 0:
            self._searched = at + len(form.closing)
            if self._read_call(text[self._body : at]):
                self._unread = text[self._searched :]
                return self._answer
        self._searched = max(self._searched, len(text) - len(form.closing))
        if not self._ended:
            return None
        if self._read_call(text[self._body :]):  # only the closing tag is missing
            self._unread = ""
            return None
        self._pass_on(self._body)
        return self._prose if self._anywhere else self._plain

    def _arguments(self) -> "_State | None":
        """Sends JSON on as it was written, up to its closing brace, or to a tag that shows that to be missing."""
        end, following = len(self._unread), None
        for mark in _JSON_MARK.finditer(self._unread):
            if mark[0] == "\\" and not self._ended:  # half of an escape
                end = mark.start()
            elif mark[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += (mark[0] in "{[") - (mark[0] in "}]")
                if not self._depth or mark[0] == "<":
                    end, following = mark.start() if mark[0] == "<" else mark.end(), self._after_arguments
                    break
        if end:
            self._add(ToolCallDelta(len(self._calls) - 1, arguments=self._unread[:end]))
        self._unread = self._unread[end:]
        return following

    def _after_arguments(self) -> "_State | None":
        assert self._format
        self._unread, closing = self._unread.lstrip(" \t\r\n}"), self._format.closing
        if closing.startswith(self._unread) and self._unread != closing:
            return None
        self._unread = self._unread.removeprefix(closing)
        return self._answer

    def _read_call(self, body: str) -> bool:
        assert self._format
        try:
            name, arguments = self._format.read(body, self._tools)
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            (name + text).encode()  # an escape may have given half of a surrogate pair
        except (ValueError, RecursionError):
            return False
        self._open_call(name, text)
        return True

    def _open_call(self, name: str, arguments: str) -> None:
        self._is_thinking, self._after_tag = False, not self._has_text
        self._calls.append([])
        self._add(ToolCallDelta(len(self._calls) - 1, f"call_{secrets.token_hex(12)}", name, arguments))

    def _add(self, delta: ToolCallDelta) -> None:
        self._calls[-1].append(delta)
        self._delta.tool_calls.append(delta)

    def _match(self, pattern: Any) -> Any:
        return pattern.match(self._unread, partial=not self._ended)

    def _pass_on(self, count: int) -> None:
        text, self._unread = self._unread[:count], self._unread[count:]
        if not (text := text.lstrip("\n") if self._after_tag else text):
            return
        self._after_tag = False
        if self._is_thinking:
            self._delta.reasoning += text
            self._thoughts.append(text)
        else:
            self._delta.text += text
            self._has_text = True


_State = Callable[[], "_State | None"]


@functools.lru_cache(64)
def _tags(tag: str | None, calls: CallFormat | None = None) -> Any:
    """Matches `tag`, or the start of a call, whose opening tag is the group `call`."""
    call = f"(?P<call>{regex.escape(calls.opening)}){_BLANKS}{regex.escape(calls.lead)}" if calls else "(?P<call>(?!))"
    return regex.compile(f"{_BLANKS}(?:{regex.escape(tag) + '|' if tag else ''}{call})")
