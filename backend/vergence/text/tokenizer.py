"""A checkpoint's tokenizer and chat template, used so that a user's text can never become a control token."""

import re
from collections.abc import Iterable

import jinja2
from tokenizers import Tokenizer as Backend
from tokenizers.decoders import ByteLevel

from ..checkpoint import Checkpoint
from ..errors import RequestError, SetupError, one_line
from .messages import Turn
from .streaming import TextStream

FILES = [
    *("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt"),
]
_FIRST_SURROGATE = 0xD800
# Byte-level BPE writes printable bytes as themselves, and the others as U+0100 onwards.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_OF = {chr(byte): byte for byte in range(256)} | {chr(256 + n): byte for n, byte in enumerate(_UNPRINTABLE)}


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, placeholder: str | None, takes_parts: bool = False) -> None:
        from transformers import AutoTokenizer

        if not checkpoint.has("tokenizer.json") and not all(map(checkpoint.has, ("vocab.json", "merges.txt"))):
            raise SetupError(f"{checkpoint.name} has no tokenizer.json. Copy it from the original checkpoint.")
        with checkpoint.plain_copy(FILES) as folder:
            try:
                self._library = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            except Exception as error:  # the Rust side raises bare Exceptions
                raise SetupError(f"The tokenizer of {checkpoint.name} does not load: {one_line(error)}") from error
        self._backend: Backend = self._library.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.template: str | None = chat_template(checkpoint)
        self._takes_parts = takes_parts or placeholder is not None
        if placeholder and (self.template is None or self._backend.token_to_id(placeholder) is None):
            lacking = "chat template" if self.template is None else f"token {placeholder}"
            raise SetupError(f"{checkpoint.name} has no {lacking}. Copy the original checkpoint's tokenizer files.")
        self._backend.add_special_tokens([placeholder] if placeholder else [])
        self._backend.encode_special_tokens = True  # control tokens come from `_controls` alone

        added = self._backend.get_added_tokens_decoder()
        self._controls = {token.content: number for number, token in added.items() if token.special}
        self._added = set(added)
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        # While the template runs, a user's "<" travels as a lone surrogate, which no valid text can contain.
        openers = sorted({ord(token[0]) for token in self._controls})
        self._disguise = {opener: _FIRST_SURROGATE + index for index, opener in enumerate(openers)}
        self._restore = {disguised: opener for opener, disguised in self._disguise.items()}
        self.stop_ids = self._stop_ids(checkpoint)

    def id_of(self, control: str) -> int:
        return self._controls[control]

    def render(self, turns: list[Turn]) -> str:
        """The prompt as text, with the users' words disguised. Without a template, the turns are joined by newlines."""
        if self.template is None:
            return "\n".join(map(self._words, turns))
        try:
            return self._apply_template(turns, add_generation_prompt=True)
        except jinja2.TemplateError as error:
            raise RequestError(f"The model's chat template refuses these messages: {error}", "messages") from error

    def encode_rendered(self, text: str) -> list[int]:
        ids = []
        for index, piece in enumerate(self._control_pattern.split(text)):
            if index % 2:
                ids.append(self._controls[piece])
            elif piece:
                ids += self.encode(piece.translate(self._restore))
        return ids

    def encode_plain(self, text: str) -> list[int]:
        """Text to be continued as it is, with whatever the tokenizer puts before every text."""
        return self.encode(_valid(text), add_special_tokens=True)

    def decode(self, ids: list[int]) -> str:
        """Control tokens, and ids beyond the tokenizer's vocabulary, have no text."""
        return self._backend.decode(ids, skip_special_tokens=True)

    def pieces(self, ids: list[int]) -> list[str]:
        """Each token's share of the text; a character goes to the token that completes it."""
        return list(map(TextStream(self.decode, ()).push, ids))

    def spelling(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="backslashreplace")

    def has_control(self, text: str) -> bool:
        return bool(self._control_pattern.search(text))

    def token_bytes(self, token: int) -> bytes:
        """One token may hold only part of a character."""
        if token in self._added or not isinstance(self._backend.decoder, ByteLevel):
            return self._backend.decode([token], skip_special_tokens=False).encode()
        return bytes(_BYTE_OF[symbol] for symbol in self._backend.id_to_token(token) or "")

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # The batch form releases the GIL, so a long text does not hold up the engine's thread.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def _disguised(self, text: str) -> str:
        return _valid(text).translate(self._disguise)

    def _words(self, turn: Turn) -> str:
        return "".join(self._disguised(part) for part in turn.parts if isinstance(part, str))

    def _parts(self, turn: Turn) -> list[dict[str, str]]:
        return [
            {"type": "text", "text": self._disguised(part)} if isinstance(part, str) else {"type": "image"}
            for part in turn.parts
        ]

    def _apply_template(self, turns: list[Turn], add_generation_prompt: bool) -> str:
        content = self._parts if self._takes_parts else self._words
        return self._library.apply_chat_template(
            [{"role": turn.role, "content": content(turn)} for turn in turns],
            chat_template=self.template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
        )

    def _stop_ids(self, checkpoint: Checkpoint) -> frozenset[int]:
        """The checkpoint's end ids, and the token with which its template ends a reply, which some configs omit."""
        generation = checkpoint.fields("generation_config.json", optional=True)
        declared = checkpoint.config.overlaid(generation).values.get("eos_token_id", self._library.eos_token_id)
        ids: Iterable[object] = declared if isinstance(declared, list) else [declared]
        if self.template is not None:
            try:
                text = self._apply_template([Turn("user", ["?"]), Turn("assistant", ["\0"])], False)
            except jinja2.TemplateError as error:
                raise SetupError(f"The chat template of {checkpoint.name} does not run: {error}") from error
            if end_of_turn := self._control_pattern.search(text.partition("\0")[2]):
                ids = [*ids, self._controls[end_of_turn[0]]]
        return frozenset(token for token in ids if isinstance(token, int))


def chat_template(checkpoint: Checkpoint) -> str | None:
    if checkpoint.has("chat_template.jinja"):
        return checkpoint.text("chat_template.jinja")
    files = ("chat_template.json", "tokenizer_config.json")
    templates = (checkpoint.fields(file, optional=True).get("chat_template", str, "") for file in files)
    return next(filter(None, templates), None)


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError("The text is not valid Unicode: it holds half of a surrogate pair.", "messages") from error
    return text
