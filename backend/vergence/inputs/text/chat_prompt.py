"""Writes a conversation under a request's options, and works out from that what form its reply may take."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...errors import RequestError
from ...parsing.parser import Thinking
from ...parsing.reply_format import Calls, ReplyFormat
from .chat_options import ChatOptions
from .fields import json_value
from .messages import Turn
from .tokenizer import Tokenizer

NO_TOOLS = (
    "This model's chat template has no tools, so it answered without them. "
    'With tool_choice "required", or a tool\'s name, it does call one.'
)


class ChatPrompt:
    def __init__(self, tokenizer: Tokenizer, options: ChatOptions) -> None:
        self._tokenizer, self._options = tokenizer, options
        self.notices: list[str] = []
        self._calls: Calls | None = None
        self._variables = dict(options.variables)
        self._set_thinking()
        self._set_tools()
        self.characters = len(json.dumps(self._variables, ensure_ascii=False)) if self._variables else 0

    def write(self, turns: list[Turn]) -> tuple[str, ReplyFormat | None]:
        """The text is for `Tokenizer.encode_rendered`. No format means that the reply is all answer."""
        options = self._options
        if options.continue_final_message and (turns[-1].calls or not isinstance(turns[-1].parts[-1], str)):
            raise RequestError(
                "continue_final_message needs a last message that ends in text.", "continue_final_message"
            )
        text = self._tokenizer.render(
            [replace(turn, calls=list(map(_decoded, turn.calls))) if turn.calls else turn for turn in turns],
            add_generation_prompt=options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
            **self._variables,
        )
        thinking = self._thinking_after(text)
        if thinking and self._thinks is False and self._tokenizer.thinking_switch is None:
            opening = "" if thinking.is_open else thinking.opening
            text, thinking = f"{text}{opening}\n{thinking.closing}{thinking.gap}", None
        return text, ReplyFormat(thinking, self._calls) if thinking or self._calls else None

    def _set_thinking(self) -> None:
        """A template has a switch, or takes the effort itself. If it has neither, "none" closes the block for it."""
        tokenizer, effort = self._tokenizer, self._options.reasoning_effort
        source = tokenizer.template.source if tokenizer.template else ""
        self._thinks = self._variables.get("enable_thinking", effort and effort != "none")
        if self._thinks is not None:
            self._variables["enable_thinking"] = self._thinks
        if effort and "reasoning_effort" in source:
            self._variables.setdefault("reasoning_effort", effort)
        elif self._thinks and not tokenizer.thinks:
            self.notices.append("This model does not think, so it answered at once.")
        if unread := [key for key in self._options.variables if key not in source and key != "enable_thinking"]:
            self.notices.append(f"The chat template does not read {', '.join(unread):.200}, of chat_template_kwargs.")

    def _set_tools(self) -> None:
        options, use = self._options, self._tokenizer.tool_use
        if not options.tools:
            return
        if not (use.knows_tools or options.call_required):
            self.notices.append(NO_TOOLS)
            return
        self._variables["tools"] = [
            one for one in options.definitions if use.knows_tools or one["function"]["name"] in options.tools
        ]
        self._calls = Calls(options.tools, use.call_format, options.call_required, options.parallel_calls)

    def _thinking_after(self, text: str) -> Thinking | None:
        """None if the reply cannot start in, or with, a block of thinking."""
        if not (thinking := self._tokenizer.thinking):
            return None
        opening, closing = thinking.opening.rstrip(), thinking.closing
        if self._options.continue_final_message:
            begun = self._tokenizer.last_turn(text)
            return thinking._replace(is_open=True) if begun.rfind(opening) > begun.rfind(closing) else None
        ending = text[-256:].rstrip()
        return None if ending.endswith(closing) else thinking._replace(is_open=ending.endswith(opening))


def _decoded(call: dict[str, Any]) -> dict[str, Any]:
    """Templates take arguments as a mapping. Broken JSON that a model once wrote stays text, so its chat can go on."""
    with suppress(RequestError):
        if isinstance(arguments := json_value(call["arguments"], "arguments"), dict):
            return call | {"arguments": arguments}
    return call
