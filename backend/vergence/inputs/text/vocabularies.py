"""Text to ids and back, for the two forms in which checkpoints keep their tokenizer. Control tokens are left out."""

from collections.abc import Collection
from typing import Any, Protocol

from tokenizers import AddedToken
from tokenizers.decoders import ByteLevel

from ...checkpoint import Checkpoint
from ...errors import SetupError, one_line

FILES = [
    *("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt"),
]
# Byte-level BPE writes printable bytes as themselves, and the others as U+0100 onwards.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_OF = {chr(byte): byte for byte in range(256)} | {chr(256 + n): byte for n, byte in enumerate(_UNPRINTABLE)}


class Vocabulary(Protocol):
    special: dict[str, int]
    eos: int | None
    size: int  # one more than the highest id

    def encode(self, text: str, opening: bool) -> list[int]:
        """A special token's spelling stays text. `opening` adds what the tokenizer puts before every text."""

    def decode(self, ids: list[int]) -> str:
        """Special tokens are spelled out. Ids beyond the vocabulary have no text."""

    def token_bytes(self, token: int) -> bytes:
        """One token may hold only part of a character."""


class LibraryVocabulary:
    """tokenizer.json, or vocab.json with merges.txt, read by transformers."""

    def __init__(self, checkpoint: Checkpoint, class_name: str, controls: Collection[str]) -> None:
        import transformers

        if not checkpoint.has("tokenizer.json") and not all(map(checkpoint.has, ("vocab.json", "merges.txt"))):
            raise SetupError(f"{checkpoint.name} has no tokenizer.json. Copy it from the original checkpoint.")
        declared = checkpoint.fields("tokenizer_config.json", optional=True).values.get("tokenizer_class")
        if class_name == "AutoTokenizer" and declared in ("Qwen2Tokenizer", "Qwen2TokenizerFast"):
            class_name = "Qwen2Tokenizer"  # the same class, without the seconds that AutoTokenizer takes to import
        # Only AutoTokenizer needs config.json, and a family that names its class has one that transformers rejects.
        with checkpoint.plain_copy(FILES if class_name == "AutoTokenizer" else FILES[1:]) as folder:
            try:
                self._library = getattr(transformers, class_name).from_pretrained(folder, trust_remote_code=False)
            except Exception as error:  # the Rust side raises bare Exceptions
                raise SetupError(f"The tokenizer of {checkpoint.name} does not load: {one_line(error)}") from error
        self._backend = backend = self._library.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        backend.add_special_tokens(
            [AddedToken(c, special=True) for c in controls if backend.token_to_id(c) is not None]
        )
        backend.encode_special_tokens = True
        self._added = backend.get_added_tokens_decoder()
        self.special = {token.content: number for number, token in self._added.items() if token.special}
        self.eos: int | None = self._library.eos_token_id
        self.size: int = max([backend.get_vocab_size(with_added_tokens=False) - 1, *self._added]) + 1

    def encode(self, text: str, opening: bool) -> list[int]:
        # The batch form releases the GIL, so a long text does not hold up the engine's thread.
        return self._backend.encode_batch_fast([text], add_special_tokens=opening)[0].ids

    def decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def token_bytes(self, token: int) -> bytes:
        if token in self._added or not isinstance(self._backend.decoder, ByteLevel):
            return self.decode([token]).encode()
        return bytes(_BYTE_OF[symbol] for symbol in self._backend.id_to_token(token) or "")

    def apply_template(self, template: str, messages: list[dict[str, Any]], add_generation_prompt: bool) -> str:
        return self._library.apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=add_generation_prompt
        )


class SentencePieceVocabulary:
    """tokenizer.model, with the added tokens of tokenizer_config.json. transformers' reading of it adds spaces."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        import sentencepiece

        if not checkpoint.has("tokenizer.model"):
            raise SetupError(f"{checkpoint.name} has no tokenizer.model. Copy it from the original checkpoint.")
        sentencepiece.set_min_log_level(2)
        try:
            self._model = sentencepiece.SentencePieceProcessor(str(checkpoint.path("tokenizer.model")))
        except (RuntimeError, OSError) as error:
            too_strict = sentencepiece.__version__ == "0.2.2"
            remedy = "Install a sentencepiece other than 0.2.2." if too_strict else "Download it again."
            raise SetupError(
                f"tokenizer.model of {checkpoint.name} does not load: {one_line(error)}. {remedy}"
            ) from error
        added = checkpoint.fields("tokenizer_config.json").section("added_tokens_decoder")
        self._added = {int(key): added.section(key).get("content", str) for key in added.values if key.isdecimal()}
        self.special = {content: number for number, content in self._added.items()}
        self.eos: int | None = self._model.eos_id()
        self.size: int = max([self._model.vocab_size() - 1, *self._added]) + 1

    def encode(self, text: str, opening: bool) -> list[int]:
        ids = self._model.encode(text)
        if self._added.keys().isdisjoint(ids):
            return [self._model.bos_id()] * opening + ids
        # A piece such as [UNUSED_TOKEN_145] has the id of a control token. Typed, it is spelled letter by letter.
        spelled = (self._letters(token) if token in self._added else [token] for token in ids)
        return [self._model.bos_id()] * opening + [token for tokens in spelled for token in tokens]

    def decode(self, ids: list[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        if token in self._added or not 0 <= token < self._model.vocab_size():
            return self._added.get(token, "").encode()
        piece = self._model.id_to_piece(token)
        return bytes.fromhex(piece[3:5]) if self._model.is_byte(token) else piece.replace("\u2581", " ").encode()

    def _letters(self, token: int) -> list[int]:
        return [number for letter in self._model.id_to_piece(token) for number in self._model.encode(letter)]
