"""Text to ids and back, for the two forms in which checkpoints keep their tokenizer."""

import re
import secrets
from collections.abc import Collection
from typing import Any, Protocol

from tokenizers import AddedToken
from tokenizers.decoders import ByteLevel

from ...checkpoint import DOWNLOAD_AGAIN, Checkpoint
from ...errors import SetupError, one_line

TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model"),
)
COPY_TOKENIZER = "Copy the tokenizer's files from the checkpoint that these weights belong to."
# Byte-level BPE writes printable bytes as themselves, and the others as U+0100 onwards.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_OF = {chr(byte): byte for byte in range(256)} | {chr(256 + n): byte for n, byte in enumerate(_UNPRINTABLE)}
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")


class Vocabulary(Protocol):
    added: dict[str, int]
    special: dict[str, int]  # some of `added`
    named_tokens: dict[str, Any]  # `bos_token` and the like
    eos: int | None
    size: int  # one more than the highest id
    joins_bytes: bool  # whether decoding only joins the tokens' bytes, whatever their neighbours

    def id_of(self, token: str) -> int | None: ...

    def mark_special(self, tokens: Collection[str]) -> None:
        """Adds these to `special`. It is called once, before `encode`."""

    def encode(self, pieces: list[str], opening: bool) -> list[int]:
        """`pieces` are text and special tokens in turn. Inside text, a special token's spelling stays text.

        `opening` adds what the tokenizer puts before every text.
        """

    def decode(self, ids: list[int]) -> str:
        """Special tokens are spelled out."""

    def token_bytes(self, token: int) -> bytes:
        """One token may hold only part of a character."""


def vocabulary_forms(class_name: str) -> list[list[str]]:
    """Each set of files that would do."""
    library = [["tokenizer.json"], ["vocab.json", "merges.txt"]]
    return [["tokenizer.model"]] if class_name == "SentencePiece" else [*library, ["tokenizer.model"]]


def vocabulary_files(checkpoint: Checkpoint, class_name: str) -> list[str]:
    forms = vocabulary_forms(class_name)
    if found := next((form for form in forms if all(map(checkpoint.has, form))), None):
        return found
    for fault in filter(None, (checkpoint.stub_fault(file) for form in forms for file in form)):
        raise fault
    halves = [file for form in forms if any(map(checkpoint.has, form)) for file in form if not checkpoint.has(file)]
    raise SetupError(f"{checkpoint.name} has no {' and no '.join([*forms[0], *halves])}.", COPY_TOKENIZER)


def open_vocabulary(checkpoint: Checkpoint, class_name: str) -> Vocabulary:
    for file in (files := vocabulary_files(checkpoint, class_name)):
        checkpoint.require(file)
    if class_name == "SentencePiece":
        return SentencePieceVocabulary(checkpoint)
    # Only AutoTokenizer needs config.json, and a family that names its class has one that transformers rejects.
    others = [*TOKENIZER_FILES[:-1], *["config.json"] * (class_name == "AutoTokenizer")]
    return LibraryVocabulary(checkpoint, class_name, {*files, *others})


class LibraryVocabulary:
    """Read by transformers.

    The library is told to leave special tokens as text. Each gets an alias that no user can guess, under which it is
    encoded. So a prompt is still encoded in one piece, and spaces beside a special token fare as in transformers.
    """

    def __init__(self, checkpoint: Checkpoint, class_name: str, files: Collection[str]) -> None:
        import transformers

        with checkpoint.plain_copy(files) as folder:
            try:
                library = getattr(transformers, class_name).from_pretrained(folder, trust_remote_code=False)
                self._backend = backend = library.backend_tokenizer
            except Exception as error:  # the Rust side raises bare Exceptions
                cause = f"The tokenizer of {checkpoint.name} does not load: {one_line(error)}"
                raise SetupError(cause, COPY_TOKENIZER) from error
        if backend.get_vocab_size(with_added_tokens=False) <= 1:  # its class does not read the files that there are
            raise SetupError(f"{checkpoint.name} has no tokenizer.json, which its tokenizer needs.", COPY_TOKENIZER)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        self._added = backend.get_added_tokens_decoder()
        self.added = {token.content: number for number, token in self._added.items()}
        self.special = {token.content: number for number, token in self._added.items() if token.special}
        self.named_tokens: dict[str, Any] = dict(library.special_tokens_map)
        self.joins_bytes = isinstance(backend.decoder, ByteLevel)
        self._spells_spaces = (
            bool(backend.decoder) and backend.decoder.decode(["a", "\u2581b"]) == "a b"
        )  # as SentencePiece
        self.eos: int | None = library.eos_token_id
        self.size: int = max([backend.get_vocab_size(with_added_tokens=False) - 1, *self._added]) + 1

    def id_of(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def mark_special(self, tokens: Collection[str]) -> None:
        promoted = {token: self._backend.token_to_id(token) for token in tokens if token not in self.special}
        self._backend.add_special_tokens([AddedToken(token, special=True) for token in promoted])
        self.special |= promoted
        secret, plain = secrets.token_hex(16), AddedToken("")
        self._aliases = {token: f"\ue000{secret}{number}\ue000" for token, number in self.special.items()}
        originals = {alias: self._added.get(self.special[token], plain) for token, alias in self._aliases.items()}
        self._backend.add_tokens(
            [AddedToken(alias, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False) for alias, t in originals.items()]
        )
        self._real_ids = {self.id_of(alias): self.special[token] for token, alias in self._aliases.items()}

    def encode(self, pieces: list[str], opening: bool) -> list[int]:
        text = "".join(self._aliases[piece] if index % 2 else piece for index, piece in enumerate(pieces))
        # The batch form releases the GIL, so a long text does not hold up the engine's thread.
        ids = self._backend.encode_batch_fast([text], add_special_tokens=opening)[0].ids
        return [self._real_ids.get(token, token) for token in ids]

    def decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def token_bytes(self, token: int) -> bytes:
        if token in self._added or not (self.joins_bytes or self._spells_spaces):
            return self.decode([token]).encode()
        piece = self._backend.id_to_token(token) or ""
        if self.joins_bytes:
            return bytes(map(_BYTE_OF.__getitem__, piece))
        return (
            bytes.fromhex(byte[1]) if (byte := _BYTE_PIECE.fullmatch(piece)) else piece.replace("\u2581", " ").encode()
        )


class SentencePieceVocabulary:
    """tokenizer.model, with the added tokens of tokenizer_config.json. transformers' reading of it adds spaces."""

    joins_bytes = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        import sentencepiece

        sentencepiece.set_min_log_level(2)
        try:
            self._model = sentencepiece.SentencePieceProcessor(str(checkpoint.path("tokenizer.model")))
        except (RuntimeError, OSError) as error:
            too_strict = sentencepiece.__version__ == "0.2.2"
            remedy = "Install a sentencepiece other than 0.2.2." if too_strict else DOWNLOAD_AGAIN
            cause = f"tokenizer.model of {checkpoint.name} does not load: {one_line(error)}."
            raise SetupError(cause, remedy) from error
        added = checkpoint.fields("tokenizer_config.json").section("added_tokens_decoder")
        self._added = {int(key): added.section(key).get("content", str) for key in added.values if key.isdecimal()}
        self.added = self.special = {content: number for number, content in self._added.items()}
        self.named_tokens: dict[str, Any] = {
            f"{role}_token": self._added.get(number)
            for role, number in (("bos", self._model.bos_id()), ("eos", self._model.eos_id()))
        }
        self.eos: int | None = self._model.eos_id()
        self.size: int = max([self._model.vocab_size() - 1, *self._added]) + 1

    def id_of(self, token: str) -> int | None:
        return self.special.get(token)

    def mark_special(self, tokens: Collection[str]) -> None:
        """Every added token is special already."""

    def encode(self, pieces: list[str], opening: bool) -> list[int]:
        ids = [self._model.bos_id()] * opening
        for index, piece in enumerate(pieces):
            ids += [self.special[piece]] if index % 2 else self._encode_text(piece)
        return ids

    def decode(self, ids: list[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        if token in self._added or not 0 <= token < self._model.vocab_size():
            return self._added.get(token, "").encode()
        piece = self._model.id_to_piece(token)
        return bytes.fromhex(piece[3:5]) if self._model.is_byte(token) else piece.replace("\u2581", " ").encode()

    def _encode_text(self, text: str) -> list[int]:
        ids = self._model.encode(text)
        if self._added.keys().isdisjoint(ids):
            return ids
        # A piece such as [UNUSED_TOKEN_145] has the id of a control token. Typed, it is spelled letter by letter.
        return [part for token in ids for part in (self._letters(token) if token in self._added else [token])]

    def _letters(self, token: int) -> list[int]:
        return [number for letter in self._model.id_to_piece(token) for number in self._model.encode(letter)]
