"""The requests that are timed. Each has a picture and words of its own, so that no cache helps."""

import io
import math
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
from PIL import Image

from vergence import RequestError, VisionInfo

Messages = list[dict[str, Any]]
Size = tuple[int, int]  # width and height

GREEDY = {"temperature": 0}
TOP_P = {"temperature": 0.7, "top_p": 0.8, "top_k": -1}  # -1 keeps every token, in other servers too
PENALTY = TOP_P | {"top_k": 20, "presence_penalty": 1.5}
# The noise alone chooses, so rounding changes no token, and a reply never repeats itself as random weights do.
RANDOM_TOKENS = {"temperature": 100, "top_p": 1, "top_k": -1}
LOGPROBS = GREEDY | {"top_logprobs": 5}


def _object(**fields: Any) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


# Random weights never end a string by themselves, so only values with bounds take them from field to field.
_ITEM = {
    "code": {"type": "string", "pattern": r"^[A-Z]{3}-[0-9]{4}$"},
    "quantity": {"type": "integer", "minimum": 1, "maximum": 99},
    "price": {"type": "string", "pattern": r"^[0-9]{1,3}\.[0-9]{2}$"},
    "category": {"enum": ["food", "drink", "household", "other"]},
    "taxed": {"type": "boolean"},
}


def _receipt(items: int, **more_fields: Any) -> dict[str, Any]:
    rows = {"type": "array", "minItems": items, "maxItems": items, "items": _object(**more_fields, **_ITEM)}
    schema = _object(date={"type": "string", "format": "date"}, items=rows, note={"type": "string"})
    return GREEDY | {"schema": schema, "confidence": False}


SCHEMA = _receipt(4)  # some 200 tokens of fields, and then free text
BOUNDED_STRINGS = _receipt(64, name={"type": "string", "maxLength": 40})  # the slowest masks are near a maxLength

_TEXT = (
    "the picture and list each thing that you can see in it with its color size and place "
    "then say what is left or right of the center and why"
)
_SYSTEM_WORDS = 12
_QWEN_TOKEN_SIDE = 28


@dataclass(frozen=True)
class Workload:
    """None leaves out the rows that need a field."""

    reply_tokens: int
    batch: int
    text_batch: int
    wide_batch: int | None = None
    long_batch: int | None = None
    long_reply_tokens: int = 512
    record_tokens: int = 32  # of a batch job's replies
    text_prompt_tokens: int = 120
    text_reply_tokens: int = 256
    picture: Size | None = None  # the usual request's
    small_picture: Size | None = None
    large_picture: Size | None = None
    max_pixels: int | None = None  # of all but the large picture

    @classmethod
    def suited_to(cls, vision: VisionInfo | None, most_pixels: int, on_gpu: bool) -> "Workload":
        """On a GPU: 1,280 image tokens, or four tiles and an overview. On a CPU: one view of 512 pixels a side."""
        work = cls.for_any_model(on_gpu)
        if vision is None:
            return replace(work, picture=None, small_picture=None)
        if vision.adapted:  # transformers' side could not be held to a limit
            return work
        if not on_gpu:
            return replace(work, max_pixels=min(512**2, most_pixels))
        if vision.tiled:
            width, height = vision.smallest_view
            return replace(work, picture=(2 * width, 2 * height), max_pixels=min(5 * width * height, most_pixels))
        side = math.isqrt(vision.token_pixels)
        large = (128 * side, 128 * side) if most_pixels >= (128 * side) ** 2 else None
        most = min(1280 * side**2, most_pixels)
        return replace(work, picture=(40 * side, 32 * side), large_picture=large, max_pixels=most)

    @classmethod
    def for_any_model(cls, on_gpu: bool) -> "Workload":
        """Qwen2-VL's picture, and the server's own pixel limits."""
        if not on_gpu:
            return cls(reply_tokens=32, batch=4, text_batch=16, picture=(512, 512))
        return cls(
            reply_tokens=128,
            batch=32,
            text_batch=64,
            wide_batch=256,
            long_batch=128,
            picture=(40 * _QWEN_TOKEN_SIDE, 32 * _QWEN_TOKEN_SIDE),
            small_picture=(448, 448),
        )

    def usual(self, seed: int | None = None) -> Messages:
        return _request(self.picture, seed)

    def small(self) -> Messages:
        return _request(self.small_picture, None)

    def large(self) -> Messages:
        return _request(self.large_picture, None)

    def follow_up(self, first: Messages) -> Messages:
        return [*first, {"role": "assistant", "content": "It is a pattern of colours."}, *_request(None, None)]

    def crowd(self, requests: int, seed: int | None = None) -> list[Messages]:
        """Usual requests that arrive at once. Equal seeds give equal files."""
        with ThreadPoolExecutor() as painters:
            return list(painters.map(self.usual, np.random.default_rng(seed).integers(2**62, size=requests).tolist()))

    def text_requests(self, tokens_of: Callable[[Messages], int]) -> Callable[[], Messages]:
        """Makes requests of the fewest words that reach `text_prompt_tokens`, template included."""
        system = True
        try:
            tokens_of(_text_request(1, system))
        except RequestError:  # some models have no system role
            system = False
        counts, wanted = range(1, self.text_prompt_tokens), self.text_prompt_tokens
        words = 1 + bisect_left(counts, wanted, key=lambda words: tokens_of(_text_request(words, system)))
        return partial(_text_request, words, system)


def _text_request(words: int, system: bool) -> Messages:
    """A system message of its own displaces the template's default one, which the prefix cache would supply."""
    first = [{"role": "system", "content": _shuffled("Use", _SYSTEM_WORDS, None)}] if system else []
    return [*first, {"role": "user", "content": _shuffled("Describe", words, None)}]


def _request(picture: Size | None, seed: int | None) -> Messages:
    content: list[dict[str, Any]] = [{"type": "text", "text": _shuffled("Describe", len(_TEXT.split()), seed)}]
    if picture:
        blotches = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 64, 3), dtype=np.uint8))
        blotches.resize(picture).save(file := io.BytesIO(), "JPEG", quality=90)
        content.insert(0, {"type": "image", "image": file.getvalue()})
    return [{"role": "user", "content": content}]


def _shuffled(first: str, words: int, seed: int | None) -> str:
    """The words are shuffled, not drawn, so that every such sentence has as many tokens."""
    return " ".join([first, *np.random.default_rng(seed).permutation(list(islice(cycle(_TEXT.split()), words)))]) + "."
