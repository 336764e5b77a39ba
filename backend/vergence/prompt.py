"""Prepares a request on the caller's thread: messages in; token ids, positions and views out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from . import limits
from .errors import ContextOverflow, RequestError
from .families.family import Family, PixelRange, Sight
from .media.images import open_image
from .media.sources import Access, read_source
from .media.views import SeenImage, ViewMaker
from .runtime.protocol import View
from .text.messages import ImagePart, images_of, parse_messages, pixel_count
from .text.tokenizer import Tokenizer


class Span(NamedTuple):
    """The tokens whose embeddings a view supplies."""

    start: int
    view: View

    @property
    def stop(self) -> int:
        return self.start + self.view.tokens


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    positions: np.ndarray  # int32 [axes, tokens]
    spans: list[Span] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @property
    def image_tokens(self) -> int:
        return sum(span.view.tokens for span in self.spans)


@dataclass(frozen=True)
class PixelLimits:
    default: PixelRange
    ceiling_cause: str  # ends the sentence "... was held to N pixels, "


class Prompter:
    def __init__(self, family: Family, tokenizer: Tokenizer, max_length: int, pixels: PixelLimits | None) -> None:
        self._family, self._tokenizer, self._max_length, self._pixels = family, tokenizer, max_length, pixels
        self._views = ViewMaker(family.sight) if family.sight else None

    def chat(self, messages: Any, access: Access, min_pixels: Any = None, max_pixels: Any = None) -> Prompt:
        sight, tokenizer = self._family.sight, self._tokenizer
        turns = parse_messages(messages, takes_images=sight is not None)
        asked = (pixel_count(min_pixels, "min_pixels"), pixel_count(max_pixels, "max_pixels"))
        if sight is None and any(asked):
            raise RequestError("This model takes text only, so it has no pixel limits.", "max_pixels")
        self._check_characters(sum(len(part) for turn in turns for part in turn.parts if isinstance(part, str)))
        text = tokenizer.render(turns)
        if sight is None or not (parts := images_of(turns)):
            return self._assemble(tokenizer.encode_rendered(text), [], [])

        before, *afters = text.split(sight.placeholder)
        if len(afters) != len(parts):
            raise RequestError("The model's chat template has no place for an image in such a message.", "messages")
        images, notices = self._see(sight, parts, access, asked, text)
        text = before + "".join(sight.markup(image.plan) + after for image, after in zip(images, afters, strict=True))
        return self._assemble(tokenizer.encode_rendered(text), [view for im in images for view in im.views], notices)

    def completion(self, prompt: str | Sequence[int]) -> Prompt:
        """Text, or token ids, to be continued with no chat template."""
        if isinstance(prompt, str):
            self._check_characters(len(prompt))
            return self._assemble(self._tokenizer.encode_plain(prompt), [], [])
        self._check_length(len(prompt), 0)
        if not all(0 <= token < self._family.decoder.vocabulary for token in prompt):
            raise RequestError(f"Token ids must be between 0 and {self._family.decoder.vocabulary - 1}.", "prompt")
        return self._assemble(list(prompt), [], [])

    def _see(
        self, sight: Sight, parts: list[ImagePart], access: Access, asked: tuple[int | None, int | None], text: str
    ) -> tuple[list[SeenImage], list[str]]:
        assert self._views
        opened: list[tuple[bytes | Image.Image, PixelRange, list[str]]] = []
        tokens = size = 0
        for number, part in enumerate(parts, 1):
            with about_image(number):
                source = part.source if isinstance(part.source, Image.Image) else read_source(part.source, access)
                if (size := size + (len(source) if isinstance(source, bytes) else 0)) > limits.REQUEST_IMAGE_BYTES:
                    raise RequestError(f"takes the request past {limits.in_units(limits.REQUEST_IMAGE_BYTES)}.")
                pixels, held = self.pixel_range(sight, part.min_pixels or asked[0], part.max_pixels or asked[1])
                tokens += sight.tokens(sight.plan(open_image(source).size, pixels).pixels)
                opened.append((source, pixels, held))
        if tokens >= self._max_length:  # known from the headers, before anything is decoded
            self._check_length(len(self._tokenizer.encode_rendered(text)) - len(parts), tokens)

        images, notices = [], []
        for number, (source, pixels, held) in enumerate(opened, 1):
            with about_image(number):
                images.append(self._views.see(source, pixels))
            notices += [f"Image {number} {phrase}" for phrase in images[-1].notices + held]
            if self._pixels and (ceiling := self._pixels.default.most) == pixels.most and not held:
                width, height = open_image(source).size
                if width * height > ceiling:
                    notices.append(f"Image {number} {self._held()}")
        return images, notices

    def _held(self) -> str:
        assert self._pixels
        return f"was held to {self._pixels.default.most:,} pixels, {self._pixels.ceiling_cause}."

    def pixel_range(self, sight: Sight, least: int | None, most: int | None) -> tuple[PixelRange, list[str]]:
        assert self._pixels
        default, notices = self._pixels.default, []
        if least and most and least > most:
            raise RequestError(f"has min_pixels {least} above its max_pixels {most}.", "min_pixels")
        if max(least or 0, most or 0) > default.most:
            notices.append(self._held())
        if most and most < sight.least_pixels:
            notices.append(f"got {sight.least_pixels:,} pixels, the least that this model takes.")
        most = max(min(most or default.most, default.most), sight.least_pixels)
        return PixelRange(min(least or default.least, most), most), notices

    def _assemble(self, ids: list[int], views: list[View], notices: list[str]) -> Prompt:
        """`ids` holds the placeholder once for each view."""
        image_tokens = sum(view.tokens for view in views)
        self._check_length(len(ids) - len(views), image_tokens)
        sight, axes = self._family.sight, self._family.decoder.axes
        spans: list[Span] = []
        if views and sight:
            placeholder, upcoming, short, ids = self._tokenizer.id_of(sight.placeholder), iter(views), ids, []
            for token in short:
                if token == placeholder:
                    spans.append(Span(len(ids), next(upcoming)))
                ids += [token] * (spans[-1].view.tokens if token == placeholder else 1)
        if max(ids) >= self._family.decoder.vocabulary:
            raise RequestError(f"The tokenizer gave id {max(ids)}, for which the model has no embedding.", "messages")
        positions = np.tile(np.arange(len(ids), dtype=np.int32), (axes, 1))
        if sight and spans and axes > 1:
            _spread_over_axes(positions, spans, sight.spec.token_side)
        return Prompt(ids, positions, spans, notices)

    def _check_characters(self, count: int) -> None:
        if count > (most := self._max_length * limits.CHARACTERS_PER_TOKEN):
            raise ContextOverflow(
                f"The text has {count:,} characters; a context of {self._max_length:,} tokens takes {most:,} at most.",
                "messages",
            )

    def _check_length(self, text_tokens: int, image_tokens: int) -> None:
        if not text_tokens + image_tokens:
            raise RequestError("The prompt is empty.", "prompt")
        if text_tokens + image_tokens >= self._max_length:
            remedy = "Send fewer images, or lower max_pixels." if image_tokens > text_tokens else "Shorten the text."
            raise ContextOverflow(
                f"The prompt has {text_tokens} text tokens and {image_tokens} image tokens, which leaves no room "
                f"for a reply in the context of {self._max_length} tokens. {remedy}",
                "messages",
            )


def _spread_over_axes(positions: np.ndarray, spans: list[Span], token_side: int) -> None:
    """M-RoPE: an image's tokens count (time, row, column) from where it starts; text goes on after its longer side."""
    for span in spans:
        rows, columns = (side // token_side for side in span.view.pixels.shape[:2])
        origin = positions[0, span.start]
        positions[:, span.start : span.stop] = origin + np.indices((1, rows, columns)).reshape(3, -1)
        positions[:, span.stop :] -= rows * columns - max(rows, columns)


@contextmanager
def about_image(number: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"Image {number} {error}", error.param or "messages") from error
