"""Texts that a reply is likely to follow: the caller's prediction, and the text layers of PDF pages.

The model never sees them. They serve only as drafts, so a text layer that cannot be had is no error.
"""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ..errors import Overloaded, RequestError, TooLarge
from .host_memory import Lease
from .media.documents import Page
from .media.pdf import Pdf
from .text.tokenizer import TOKENISING_BYTES, Tokenizer

_MOST_LAYER_CHARACTERS, _LAYERS_SECONDS = 100_000, 1.0  # of one request; its later pages go without
_PAGE_CHARACTERS, _RECENT_PAGES = 20_000, 64
_LINE_END_HYPHENS = dict.fromkeys(map(ord, "\ufffe\x02"))  # as PDFium marks them


class DraftTexts:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, most_characters: int) -> None:
        self._tokenizer, self._vocabulary, self._most_characters = tokenizer, vocabulary, most_characters
        self._recent: dict[tuple[bytes, int], str] = {}

    def prediction(self, given: Any, lease: Lease) -> np.ndarray | None:
        """Of a string, or of OpenAI's object."""
        if given is None:
            return None
        if len(text := _predicted_text(given)) > self._most_characters:
            limit = f"the limit is {self._most_characters:,}"
            raise TooLarge(f"The prediction has {len(text):,} characters; {limit}.", "prediction")
        return self._ids(text, lease)

    def text_layers(self, sources: Iterable[object], lease: Lease) -> np.ndarray | None:
        """With their lines joined, as a model writes a paragraph."""
        text, deadline = "", time.monotonic() + _LAYERS_SECONDS
        for page in sources:
            in_bounds = len(text) < _MOST_LAYER_CHARACTERS and time.monotonic() < deadline
            if in_bounds and isinstance(page, Page) and isinstance(page.document, Pdf):
                text += self._layer(page.document, page.number, lease) + "\n"
        with suppress(RequestError, Overloaded):
            return self._ids(" ".join(text.translate(_LINE_END_HYPHENS).split()), lease)
        return None

    def _layer(self, pdf: Pdf, number: int, lease: Lease) -> str:
        """Remembered, since each turn of a conversation brings its pages again."""
        if (text := self._recent.get(key := (pdf.file.digest(lease), number))) is None:
            text = ""
            with suppress(RequestError, Overloaded):
                text = pdf.text_layer(number, _PAGE_CHARACTERS, lease)
            # Replaced, not changed, since other threads read it.
            self._recent = dict(list(self._recent.items())[1 - _RECENT_PAGES :]) | {key: text}
        return text

    def _ids(self, text: str, lease: Lease) -> np.ndarray | None:
        if not (encoded := text.encode(errors="replace")):
            return None
        with lease.scratch(TOKENISING_BYTES * len(encoded)):
            ids = np.array(self._tokenizer.encode(encoded.decode()), np.int32)
        return ids[ids < self._vocabulary]


def _predicted_text(given: Any) -> str:
    match given:
        case str(text) | {"type": "content", "content": str(text)}:
            return text
        case {"type": "content", "content": [*parts]} if all(map(_is_text_part, parts)):
            return "".join(part["text"] for part in parts)
    wanted = 'a string, or {"type": "content", "content": ...} with a string or text parts'
    raise RequestError(f"prediction must be {wanted}.", "prediction")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
