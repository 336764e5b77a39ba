"""A checkpoint's tokenizer and chat template, used so that a user's text can never become a control token."""

import functools
import re
from collections.abc import Iterable
from typing import Any

from ...checkpoint import Checkpoint
from ...errors import RequestError, SetupError
from .chat_format import ChatFormat
from .messages import Turn
from .streaming import TextStream
from .vocabularies import LibraryVocabulary, SentencePieceVocabulary, Vocabulary

_FIRST_SURROGATE = 0xD800


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, chat_format: ChatFormat) -> None:
        self.chat_format = chat_format
        self._vocabulary: Vocabulary = (
            SentencePieceVocabulary(checkpoint)
            if chat_format.tokenizer_class == "SentencePiece"
            else LibraryVocabulary(checkpoint, chat_format.tokenizer_class, chat_format.needed)
        )
        self.special = special = self._vocabulary.special
        self.size = self._vocabulary.size
        self.template: str | None = None if chat_format.own_format else chat_template(checkpoint)
        lacking = [
            f"token {token}" for token in (*chat_format.needed, *chat_format.stop_tokens) if token not in special
        ]
        if chat_format.needed and self.template is None and not chat_format.own_format:
            lacking.insert(0, "chat template")
        if lacking:
            raise SetupError(f"{checkpoint.name} has no {lacking[0]}. Copy the original checkpoint's tokenizer files.")

        controls = {token: number for token, number in special.items() if token not in chat_format.visible}
        self._control_pattern, self._special_pattern = _any_of(controls), _any_of(special)
        self._visible_pattern = _any_of(special.keys() - controls.keys())
        # While the prompt is written, a user's "<" travels as a lone surrogate, which no valid text can contain.
        openers = sorted({ord(token[0]) for token in controls})
        self._disguise = {opener: _FIRST_SURROGATE + index for index, opener in enumerate(openers)}
        self._restore = {disguised: opener for opener, disguised in self._disguise.items()}
        hidden = {ids[0]: notice for token, notice in chat_format.hidden.items() if len(ids := self.encode(token)) == 1}
        self._unseen = {*controls.values(), *hidden}
        self.notices = {token: notice for token, notice in hidden.items() if notice}  # for a reply that starts so
        self.stop_ids = self._stop_ids(checkpoint)

    def id_of(self, token: str | int) -> int:
        return token if isinstance(token, int) else self.special[token]

    def render(self, turns: list[Turn], add_generation_prompt: bool = True) -> str:
        """The prompt as text, with the users' words disguised. Without a template, the turns are joined by newlines."""
        disguised = [
            Turn(turn.role, [_valid(p).translate(self._disguise) if isinstance(p, str) else p for p in turn.parts])
            for turn in turns
        ]
        return self.chat_format.write(disguised, functools.partial(self._apply_template, add_generation_prompt))

    def encode_rendered(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, piece in enumerate(self._special_pattern.split(text)):
            ids += [self.special[piece]] if index % 2 else self.encode(piece.translate(self._restore))
        return ids

    def encode_plain(self, text: str) -> list[int]:
        """Text to be continued as it is, with whatever the tokenizer puts before every text."""
        return self._vocabulary.encode(_valid(text), opening=True)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, piece in enumerate(self._visible_pattern.split(text)):
            ids += [self.special[piece]] if index % 2 else self._vocabulary.encode(piece, False) if piece else []
        return ids

    def decode(self, ids: list[int]) -> str:
        """Control tokens, and ids beyond the tokenizer's vocabulary, have no text."""
        return self._vocabulary.decode([token for token in ids if token >= 0 and token not in self._unseen])

    def pieces(self, ids: list[int]) -> list[str]:
        """Each token's share of the text; a character goes to the token that completes it."""
        return list(map(TextStream(self.decode, ()).push, ids))

    def spelling(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="backslashreplace")

    def has_control(self, text: str) -> bool:
        return bool(self._control_pattern.search(text))

    def token_bytes(self, token: int) -> bytes:
        """One token may hold only part of a character."""
        return self._vocabulary.token_bytes(token) if token >= 0 else b""

    def _apply_template(self, add_generation_prompt: bool, messages: list[dict[str, Any]]) -> str:
        if self.template is None or not isinstance(self._vocabulary, LibraryVocabulary):
            return "\n".join(message["content"] for message in messages)
        try:
            return self._vocabulary.apply_template(self.template, messages, add_generation_prompt)
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"The model's chat template refuses these messages: {error}", "messages") from error

    def _stop_ids(self, checkpoint: Checkpoint) -> frozenset[int]:
        """The checkpoint's end ids, and the token with which its template ends a reply, which some configs omit."""
        generation = checkpoint.fields("generation_config.json", optional=True)
        declared = checkpoint.config.overlaid(generation).values.get("eos_token_id", self._vocabulary.eos)
        ids: list[object] = [*(declared if isinstance(declared, list) else [declared])]
        ids += map(self.id_of, self.chat_format.stop_tokens)
        if self.template is not None:
            try:
                text = self.render([Turn("user", ["?"]), Turn("assistant", ["\0"])], add_generation_prompt=False)
            except RequestError as error:
                raise SetupError(f"The chat template of {checkpoint.name} does not run: {error.__cause__}") from error
            if end_of_turn := self._control_pattern.search(text.partition("\0")[2]):
                ids.append(self.special[end_of_turn[0]])
        return frozenset(token for token in ids if isinstance(token, int))


def chat_template(checkpoint: Checkpoint) -> str | None:
    if checkpoint.has("chat_template.jinja"):
        return checkpoint.text("chat_template.jinja")
    files = ("chat_template.json", "tokenizer_config.json")
    templates = (checkpoint.fields(file, optional=True).get("chat_template", str, "") for file in files)
    return next(filter(None, templates), None)


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError("The text is not valid Unicode: it holds half of a surrogate pair.", "messages") from error
    return text
