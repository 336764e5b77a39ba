"""Lays text and placeholders out as token ids and positions, and refuses what the context cannot hold."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .. import limits
from ..errors import ContextOverflow, RequestError
from .host_memory import Lease
from .prompt import TOKEN_BYTES, MediaInfo
from .protocol import MediaProcessor, Placeholder
from .text.chat_format import VIEW
from .text.tokenizer import TOKENISING_BYTES, Tokenizer

_PIECE = 2**15  # characters
_TOKENS_A_CUT = 32  # cutting a text in two adds no more than this many
_REMEDIES = {
    "text": "Shorten the text.",
    "image": "Send fewer images, or lower max_pixels.",
    "video": "Send fewer videos, or lower max_pixels.",
    "audio": "Send fewer recordings, or shorter ones.",
}


class Layout(NamedTuple):
    token_ids: list[int]
    positions: np.ndarray
    placeholders: list[tuple[int, Placeholder]]  # each with its start

    @property
    def length(self) -> int:
        return max(len(self.token_ids), int(self.positions.max()) + 1)


class PromptBuilder:
    """Every layout's tokens stay reserved on the lease that it was made with."""

    def __init__(self, processor: MediaProcessor, tokenizer: Tokenizer, vocabulary: int, max_length: int) -> None:
        self._processor, self._tokenizer, self._vocabulary, self._context = processor, tokenizer, vocabulary, max_length

    def check_characters(self, count: int) -> None:
        if count > (most := self._context * limits.CHARACTERS_PER_TOKEN):
            raise ContextOverflow(
                f"The text has {count:,} characters; a context of {self._context:,} tokens takes {most:,} at most.",
                "messages",
                context=self._context,
                text_tokens=self._context,
            )

    def from_chat(self, texts: Sequence[str], media: Sequence[MediaInfo], lease: Lease) -> Layout:
        """`texts` are what the template wrote before, between and after the media."""
        replacements = [self._processor.replacement(one.plan, one.number - 1) for one in media]
        text = texts[0] + "".join(one.markup + after for one, after in zip(replacements, texts[1:], strict=True))
        counts = Counter[str]()
        for one in media:
            counts[one.kind] += one.tokens
        ids, *afters = self._tokenise(text, self._tokenizer.encode_rendered, counts, lease)
        lease.reserve(TOKEN_BYTES * sum(one.tokens for one in media))
        placed = []
        for run, after in zip((run for one in replacements for run in one.placeholders), afters, strict=True):
            placed.append((len(ids), run))
            ids += [self._tokenizer.id_of(run.token)] * run.length + after
        layout = self._with_positions(ids, placed)
        if layout.length >= self._context:
            counts["video"] += layout.length - len(ids)
            cause = f"The video's running time takes {layout.length:,} positions"
            raise self._overflow(cause, counts, "Send a shorter video.")
        return layout

    def from_text(self, text: str, lease: Lease) -> Layout:
        self.check_characters(len(text))
        return self._with_positions(self._tokenise(text, self._tokenizer.encode_plain, None, lease)[0], [])

    def from_ids(self, ids: Sequence[int], lease: Lease) -> Layout:
        self._check_length(Counter(text=len(ids)))
        if not all(0 <= token < self._vocabulary for token in ids):
            raise RequestError(f"Token ids must be between 0 and {self._vocabulary - 1}.", "prompt")
        lease.reserve(TOKEN_BYTES * len(ids))
        return self._with_positions(list(ids), [])

    def _tokenise(
        self, text: str, encode: Callable[[str], list[int]], media_counts: Counter[str] | None, lease: Lease
    ) -> list[list[int]]:
        """The ids between each VIEW and the next, or with no `media_counts` all in one. Adds its own count to those."""
        counts = Counter[str]() if media_counts is None else media_counts
        if len(text) > max(_PIECE, self._context // 4):
            self._refuse_early(text.replace(VIEW, ""), encode, counts, lease)
        size = len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
        with lease.scratch(TOKENISING_BYTES * size, keep=TOKEN_BYTES * min(size, self._context)):
            pieces = [encode(text)] if media_counts is None else self._tokenizer.encode_around_views(text)
        counts["text"] = sum(map(len, pieces))
        self._check_length(counts)
        return pieces

    def _refuse_early(self, text: str, encode: Callable[[str], list[int]], counts: Counter[str], lease: Lease) -> None:
        """Counts a long text piece by piece, so that one far past the context costs little more than one that fits."""
        for start in range(0, len(text), _PIECE):
            with lease.scratch(4 * TOKENISING_BYTES * _PIECE):
                counts["text"] += max(0, len(encode(text[start : start + _PIECE])) - _TOKENS_A_CUT)
            if counts["text"] >= self._context:
                self._check_length(counts, "at least ")

    def _with_positions(self, ids: list[int], placeholders: list[tuple[int, Placeholder]]) -> Layout:
        if max(ids) >= self._vocabulary:
            raise RequestError(f"The tokenizer gave id {max(ids)}, for which the model has no embedding.", "messages")
        return Layout(ids, self._processor.positions(len(ids), placeholders), placeholders)

    def _check_length(self, counts: Counter[str], hedge: str = "") -> None:
        if not counts.total():
            raise RequestError("The prompt is empty.", "prompt")
        if counts.total() >= self._context:
            kinds = [kind for kind in _REMEDIES if counts[kind] or kind in ("text", "image")]
            *some, last = (f"{counts[kind]} {kind} tokens" for kind in kinds)
            cause = f"The prompt has {hedge}{', '.join(some)} and {last}"
            raise self._overflow(cause, counts, _REMEDIES[max(kinds, key=counts.__getitem__)])

    def _overflow(self, cause: str, counts: Counter[str], remedy: str) -> ContextOverflow:
        return ContextOverflow(
            f"{cause}, which leaves no room for a reply in the context of {self._context} tokens.",
            "messages",
            context=self._context,
            remedy=remedy,
            **{f"{kind}_tokens": counts[kind] for kind in _REMEDIES},
        )
