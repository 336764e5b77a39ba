"""A checkpoint's tokenizer and chat template, used so that a user's text can never become a control token.

Only what structures a prompt is control: the marks of turns and roles, media placeholders, begin, end and padding.
Other special tokens, such as a grounding tag or a fine-tune's label, reach the model when typed, and the reader.
"""

import functools
from dataclasses import replace
from itertools import pairwise
from typing import Any

from ...checkpoint import Checkpoint
from ...errors import RequestError, SetupError
from ...parsing.parser import THINKING_FORMATS
from .chat_format import BREAK, CUT, VIEW, ChatFormat, words
from .control_tokens import ControlGuard, any_of, turn_marks
from .messages import Turn
from .streaming import TextStream
from .template import TOKENIZER_FILE, load_template
from .tool_use import ToolUse
from .vocabularies import COPY_TOKENIZER, open_vocabulary

TOKENISING_BYTES = 160  # for each byte of UTF-8: the library keeps offsets, pieces and words


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, chat_format: ChatFormat, with_template: bool = True) -> None:
        """`with_template=False` lets `check` go on to the vocabulary after a fault in the template."""
        self.chat_format = chat_format
        self._vocabulary = vocabulary = open_vocabulary(checkpoint, chat_format.tokenizer_class)
        template = load_template(checkpoint, chat_format) if with_template else None
        self.template = template and replace(template, named_tokens=vocabulary.named_tokens)
        self.size = vocabulary.size
        for token in (*chat_format.needed, *chat_format.stop_tokens):
            if vocabulary.id_of(token) is None:
                raise SetupError(f"{checkpoint.name} has no token {token}.", COPY_TOKENIZER)

        controls = self._find_controls(checkpoint)
        vocabulary.mark_special(controls)
        self.special = vocabulary.special
        self._special_pattern = any_of(self.special)
        self.control_ids = frozenset(map(self.id_of, controls))
        self._guard = ControlGuard(controls, source := self.template.source if self.template else "")

        declared_format = checkpoint.fields(TOKENIZER_FILE, optional=True).values.get("response_template")
        self.tool_use = ToolUse(self._write, vocabulary.added, declared_format)
        self.thinking = next(
            (one for one in THINKING_FORMATS if one.opening.strip() in source or one.closing in source), None
        )
        self.knows_tools, self.thinks = self.tool_use.knows_tools, self.thinking is not None
        self.thinking_switch = self._thinking_switch()
        grounding = chat_format.grounding
        self.grounding = grounding if grounding and grounding.token in (None, *vocabulary.added) else None

        hidden = {ids[0]: notice for token, notice in chat_format.hidden.items() if len(ids := self.encode(token)) == 1}
        self.notices = {token: notice for token, notice in hidden.items() if notice}  # for a reply that starts so
        self._skipped: dict[bool | None, set[int]] = {  # by `skip_special_tokens`
            None: {*self.control_ids, *hidden},
            True: {*self.special.values(), *hidden} - self._reply_tag_ids(),
            False: set(),
        }
        self._token_texts = {
            skip: functools.cache(lambda token, skip=skip: self.decode([token], skip)) for skip in self._skipped
        }
        # transformers' chat templates write their own BOS. A processor, or a call with bare text, may add one.
        bos = vocabulary.named_tokens.get("bos_token", "")
        may_add = (chat_format.through_processor and chat_format.adds_bos) or not (
            self.template or chat_format.own_format
        )
        self._bos = bos if may_add and bos in self.special and self.encode_plain("")[:1] == [self.id_of(bos)] else ""
        declared: list[int | None] = [*checkpoint.declared_ids("eos_token_id")] or [vocabulary.eos]
        ends = {*declared, *map(self.id_of, chat_format.stop_tokens), self._end_of_turn()}
        self.stop_ids = frozenset(token for token in ends if token is not None)

    def id_of(self, token: str | int) -> int:
        return token if isinstance(token, int) else self.special[token]

    def fitted(self, turn: Turn) -> Turn:
        """The turn in the form in which the template will get it."""
        return self.template.fitted(turn) if self.template else turn

    def render(self, turns: list[Turn], /, continue_final_message: bool = False, **variables: Any) -> str:
        """The prompt as text, for `encode_rendered`. No string in `turns` or `variables` can become a control token."""

        def write(given: Any) -> str:
            turns, variables = given
            if continue_final_message:
                turns[-1].parts[-1] += f"{CUT} "  # the guard's copy. The space shows whether the template trims
            turns, tools = self.tool_use.fitted(turns, variables.get("tools"))
            text = self._write(turns, **{"add_generation_prompt": True, **variables, "tools": tools})
            return _up_to_cut(text) if continue_final_message else text

        text = self._guard.write(write, (turns, variables))
        return text if text.startswith(self._bos) else self._bos + text

    def encode_rendered(self, text: str) -> list[int]:
        return [token for piece in text.split(BREAK) for token in self._encode(piece, opening=False)]

    def encode_around_views(self, text: str) -> list[list[int]]:
        """The ids before, between and after the VIEWs of a rendered text."""
        if not (anchor := self.chat_format.anchor):
            return list(map(self.encode_rendered, text.split(VIEW)))
        ids = self.encode_rendered(text.replace(VIEW, anchor))
        cuts = [-1, *(at for at, token in enumerate(ids) if token == self.special[anchor]), len(ids)]
        return [ids[start + 1 : stop] for start, stop in pairwise(cuts)]

    def last_turn(self, rendered: str) -> str:
        """All that follows the last control token."""
        return self._guard.pattern.split(rendered)[-1]

    def encode(self, text: str) -> list[int]:
        """A user's text."""
        return self._encode(self._guard.escape(text), opening=False)

    def encode_plain(self, text: str) -> list[int]:
        """A user's text that is to be continued as it is, with whatever the tokenizer puts before every text."""
        return self._encode(self._guard.escape(text), opening=True)

    def decode(self, ids: list[int], skip_special_tokens: bool | None = None) -> str:
        """None skips the control tokens. Ids beyond the tokenizer's vocabulary have no text."""
        skipped = self._skipped[skip_special_tokens]
        return self._vocabulary.decode([token for token in ids if 0 <= token < self.size and token not in skipped])

    def text_stream(
        self, stops: tuple[str, ...] = (), skip_special_tokens: bool | None = None, **options: Any
    ) -> TextStream:
        """A stop string that spells a special token ends the reply even where that token is skipped."""
        tokens = {self.special[stop] for stop in stops if stop in self.special}
        decode = functools.partial(self.decode, skip_special_tokens=skip_special_tokens)
        text_of = self._token_texts[skip_special_tokens] if self._vocabulary.joins_bytes else None
        return TextStream(decode, stops, tokens, text_of, **options)

    def pieces(self, ids: list[int]) -> list[str]:
        """Each token's share of the text; a character goes to the token that completes it."""
        return list(map(self.text_stream().push, ids))

    def spelling(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="backslashreplace")

    def has_control(self, text: str) -> bool:
        return bool(self._guard.pattern.search(text))

    def token_bytes(self, token: int) -> bytes:
        """One token may hold only part of a character."""
        return self._vocabulary.token_bytes(token) if 0 <= token < self.size else b""

    def _encode(self, text: str, opening: bool) -> list[int]:
        pieces = self._special_pattern.split(text)
        pieces[::2] = map(self._guard.unescape, pieces[::2])
        return self._vocabulary.encode(pieces, opening)

    def _write(self, turns: list[Turn], /, **variables: Any) -> str:
        if self.template:
            render = functools.partial(self.template.render, **variables)
            return self.chat_format.write(list(map(self.template.fitted, turns)), render)
        if self.chat_format.own_format:
            text, adds = self.chat_format.write(turns, str), variables.get("add_generation_prompt", True)
            return text if adds else text.removesuffix(self.chat_format.generation_prompt)
        return "\n".join(map(words, turns))

    def _find_controls(self, checkpoint: Checkpoint) -> set[str]:
        vocabulary, chat_format, roles = self._vocabulary, self.chat_format, ("bos", "eos", "pad")
        declared = {token for role in roles for token in checkpoint.declared_ids(f"{role}_token_id")}
        named = {vocabulary.named_tokens.get(f"{role}_token") for role in roles}
        listed = (*chat_format.needed, *chat_format.reserved, *chat_format.stop_tokens)
        return {
            *(token for token, number in vocabulary.special.items() if number in declared or token in named),
            *(token for token in listed if vocabulary.id_of(token) is not None),
            *turn_marks(self._write, vocabulary.added, vocabulary.special),
        }

    def _thinking_switch(self) -> bool | None:
        """The default of `enable_thinking`, if that changes the prompt."""
        try:
            default, on, off = (
                self._write([Turn("user", ["?"], True)], add_generation_prompt=True, **variables)
                for variables in ({}, {"enable_thinking": True}, {"enable_thinking": False})
            )
        except RequestError:
            return None
        return None if on == off else default == on

    def _reply_tag_ids(self) -> set[int]:
        """A reply's parser needs these, whatever is skipped."""
        calls, thinking = self.tool_use.call_format, self.thinking
        tags = [calls.opening, calls.closing, *calls.marks] if self.knows_tools else []
        tags += [thinking.opening, thinking.closing] if thinking else []
        return {self.special[token] for token in self._special_pattern.findall(" ".join(tags))}

    def _end_of_turn(self) -> int | None:
        """The token with which the template ends a reply, which some configs omit."""
        if self.template is None:
            return None
        try:
            text = self._write([Turn("user", ["?"], True), Turn("assistant", ["\0"], True)])
        except RequestError as error:
            raise self.template.failure(f"fails: {error.__cause__}") from error
        found = self._guard.pattern.search(text.partition("\0")[2])
        return self.id_of(found[0]) if found else None


def _up_to_cut(text: str) -> str:
    before, cut, after = text.rpartition(CUT)
    if not cut:
        raise RequestError(
            "The chat template drops the last message, so it cannot be continued.", "continue_final_message"
        )
    return (before if after.startswith(" ") else before.rstrip()).replace(CUT, "")
