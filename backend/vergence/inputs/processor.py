"""Prepares a request on the caller's thread: messages in; token ids, positions and the encoders' items out."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from .. import limits
from ..errors import ContextOverflow, RequestError
from ..families.family import Family
from .media.audio import process_audio
from .media.images import open_image
from .media.sources import Access, read_source
from .media.views import ViewMaker
from .prompt import Item, Prompt, Sound, Span, View
from .text.chat_format import SLOT, VIEW
from .text.messages import MediaPart, media_of, parse_messages, pixel_count
from .text.tokenizer import Tokenizer
from .vision import ImagePlan, PixelRange, VisionProcessor

_AUDIO_PLACEHOLDER = -500  # no token stands for sound; VITA's published code writes this id
_VIDEO_SHARE = 0.75  # of the context. It does not follow the text, so a follow-up question finds the same frames.


@dataclass(frozen=True)
class PixelLimits:
    default: PixelRange
    ceiling_cause: str  # ends the sentence "... was held to N pixels, "


class _Opened(NamedTuple):
    kind: str
    number: int  # among those of its kind, from 1
    source: bytes | Image.Image
    pixels: PixelRange
    notices: list[str]


class _Shown(NamedTuple):
    markup: str  # with VIEW for each item
    placeholder: str | int
    items: Sequence[Item]
    notices: list[str]
    times: list[int] | None = None


class InputProcessor:
    def __init__(
        self,
        family: Family,
        tokenizer: Tokenizer,
        max_length: int,
        pixels: PixelLimits | None,
        dither: float | None = None,
    ) -> None:
        self._family, self._tokenizer, self._max_length, self._pixels = family, tokenizer, max_length, pixels
        self._views, self._dither = ViewMaker(family.vision) if family.vision else None, dither

    def chat(self, messages: Any, access: Access, min_pixels: Any = None, max_pixels: Any = None) -> Prompt:
        vision, turns = self._family.vision, parse_messages(messages, self._family.takes)
        asked = (pixel_count(min_pixels, "min_pixels"), pixel_count(max_pixels, "max_pixels"))
        if vision is None and any(asked):
            raise RequestError("This model takes text only, so it has no pixel limits.", "max_pixels")
        self._check_characters(sum(len(part) for turn in turns for part in turn.parts if isinstance(part, str)))
        before, *afters = self._tokenizer.render(turns).split(SLOT)
        if len(afters) != len(parts := media_of(turns)):
            raise RequestError("The model's chat template has no place for an image in such a message.", "messages")
        if vision is None or not parts:
            return self._assemble(self._tokenizer.encode_rendered(before), [], [])

        opened, tokens = self._open(vision, parts, access, asked)
        if tokens >= self._max_length:  # known from the headers, before anything is decoded
            self._check_length(len(self._tokenizer.encode_rendered(before + "".join(afters))), tokens)
        shown, notices, video_tokens = [], [], self.video_tokens(sum(part.kind == "video" for part in parts))
        for one in opened:
            with about(one.kind, one.number):
                shown.append(self._show(vision, one, video_tokens))
            notices += [f"{one.kind.title()} {one.number} {phrase}" for phrase in shown[-1].notices + one.notices]
        text = before + "".join(media.markup + after for media, after in zip(shown, afters, strict=True))
        return self._assemble(*self._lay_out(text, shown), notices)

    def completion(self, prompt: str | Sequence[int]) -> Prompt:
        """Text, or token ids, to be continued with no chat template."""
        if isinstance(prompt, str):
            self._check_characters(len(prompt))
            return self._assemble(self._tokenizer.encode_plain(prompt), [], [])
        self._check_length(len(prompt), 0)
        if not all(0 <= token < self._family.decoder.vocabulary for token in prompt):
            raise RequestError(f"Token ids must be between 0 and {self._family.decoder.vocabulary - 1}.", "prompt")
        return self._assemble(list(prompt), [], [])

    def video_tokens(self, videos: int) -> int:
        """What each of a request's videos may take."""
        return int(_VIDEO_SHARE * self._max_length) // max(videos, 1)

    def pixel_range(self, vision: VisionProcessor, least: int | None, most: int | None) -> tuple[PixelRange, list[str]]:
        assert self._pixels
        default, notices = self._pixels.default, []
        if least and most and least > most:
            raise RequestError(f"has min_pixels {least} above its max_pixels {most}.", "min_pixels")
        if max(least or 0, most or 0) > default.most:
            notices.append(self._held())
        if most and most < vision.least_pixels:
            notices.append(f"got {vision.least_pixels:,} pixels, the least that this model takes.")
        most = max(min(most or default.most, default.most), vision.least_pixels)
        return PixelRange(min(least or default.least, most), most), notices

    def _open(
        self, vision: VisionProcessor, parts: list[MediaPart], access: Access, asked: tuple[int | None, int | None]
    ) -> tuple[list[_Opened], int]:
        """Reads the files, and counts the images' tokens from their headers."""
        assert self._pixels
        opened, numbers, tokens, size = [], Counter[str](), 0, 0
        for part in parts:
            numbers[part.kind] += 1
            with about(part.kind, numbers[part.kind]):
                source = (
                    part.source if isinstance(part.source, Image.Image) else read_source(part.source, access, part.kind)
                )
                if (size := size + (len(source) if isinstance(source, bytes) else 0)) > limits.REQUEST_IMAGE_BYTES:
                    raise RequestError(f"takes the request past {limits.in_units(limits.REQUEST_IMAGE_BYTES)}.")
                pixels, held = self.pixel_range(vision, part.min_pixels or asked[0], part.max_pixels or asked[1])
                if part.kind == "image":
                    width, height = open_image(source).size
                    tokens += vision.plan((width, height), pixels).tokens
                    if width * height > self._pixels.default.most == pixels.most and not held:
                        held = [self._held()]
                opened.append(_Opened(part.kind, numbers[part.kind], source, pixels, held * (part.kind != "audio")))
        return opened, tokens

    def _show(self, vision: VisionProcessor, media: _Opened, video_tokens: int) -> _Shown:
        assert self._views
        if media.kind == "image" or not isinstance(media.source, bytes):
            seen = self._views.process_image(media.source, media.pixels)
        elif media.kind == "video":
            seen = self._views.process_video(media.source, media.pixels, video_tokens)
        else:
            return self._process_audio(media.source)
        if isinstance(seen.plan, ImagePlan):
            return _Shown(vision.markup(seen.plan, media.number - 1), vision.placeholder, seen.views, seen.notices)
        assert vision.video_placeholder is not None
        return _Shown(seen.plan.markup, vision.video_placeholder, seen.views, seen.notices, seen.plan.times)

    def _process_audio(self, recording: bytes) -> _Shown:
        assert self._family.audio
        features, notices = process_audio(recording, self._family.audio, self._dither)
        key = f"sound:{hashlib.sha256(features.tobytes()).hexdigest()}"
        return _Shown(
            VIEW, _AUDIO_PLACEHOLDER, [Sound(key, features, self._family.audio.tokens(len(features)))], notices
        )

    def _held(self) -> str:
        assert self._pixels
        return f"was held to {self._pixels.default.most:,} pixels, {self._pixels.ceiling_cause}."

    def _lay_out(self, text: str, shown: list[_Shown]) -> tuple[list[int], list[Span]]:
        first, *others = map(self._tokenizer.encode_rendered, text.split(VIEW))
        ids, following, spans = first, iter(others), []
        for media in shown:
            for index, item in enumerate(media.items):
                spans.append(Span(len(ids), item, media.times[index] if media.times and index else None))
                ids += [self._tokenizer.id_of(media.placeholder)] * item.tokens + next(following)
        return ids, spans

    def _assemble(self, ids: list[int], spans: list[Span], notices: list[str]) -> Prompt:
        media_tokens = sum(span.item.tokens for span in spans)
        self._check_length(len(ids) - media_tokens, media_tokens)
        vision, axes = self._family.vision, self._family.decoder.axes
        if max(ids) >= self._family.decoder.vocabulary:
            raise RequestError(f"The tokenizer gave id {max(ids)}, for which the model has no embedding.", "messages")
        positions = np.tile(np.arange(len(ids), dtype=np.int32), (axes, 1))
        if vision and spans and axes > 1:
            _spread_over_axes(positions, spans, vision.spec.token_side)
        prompt = Prompt(ids, positions, spans, notices)
        if prompt.length >= self._max_length:
            raise ContextOverflow(
                f"The video's running time takes {prompt.length:,} positions, which leaves no room for a reply in "
                f"the context of {self._max_length:,}. Send a shorter video.",
                "messages",
            )
        return prompt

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
    """M-RoPE: an image's or a video's tokens count (time, row, column) from where it starts. Text goes on past all."""
    placed = following = origin = 0
    for span in spans:
        assert isinstance(span.item, View)
        positions[:, placed : span.start] = np.arange(following, following := following + span.start - placed)
        origin = following if span.time is None else origin
        columns, rows = (side // token_side for side in span.item.size)
        grid = origin + np.indices((1, rows, columns)).reshape(3, -1)
        grid[0] += span.time or 0
        positions[:, span.start : span.stop] = grid
        placed, following = span.stop, max(following, int(grid.max()) + 1)
    positions[:, placed:] = following + np.arange(positions.shape[1] - placed)


@contextmanager
def about(kind: str, number: int) -> Iterator[None]:
    """Puts the item's name before the phrase that an error holds."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{kind.title()} {number} {error}", error.param or "messages") from error
