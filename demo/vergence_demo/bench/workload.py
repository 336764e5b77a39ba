"""The requests that are timed. Each has a picture and words of its own, so that no cache helps."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from vergence.inputs.vision import Size, VisionProcessor

Messages = list[dict[str, Any]]
_TEXT = (
    "the picture and list each thing that you can see in it with its color size and place "
    "then say what is left or right of the center and why"
)
_QWEN_TOKEN_SIDE = 28


@dataclass(frozen=True)
class Workload:
    picture: Size | None  # the usual request's
    large_picture: Size | None
    max_pixels: int | None  # the usual request's
    reply_tokens: int
    batch: int

    @classmethod
    def suited_to(cls, vision: VisionProcessor | None, most_pixels: int, on_gpu: bool) -> "Workload":
        """On a GPU: 1,280 image tokens, or four tiles and an overview. On a CPU: one view of 512 pixels a side."""
        reply_tokens, batch = (128, 32) if on_gpu else (32, 4)
        if vision is None:
            return cls(None, None, None, reply_tokens, batch)
        if not on_gpu:
            return cls((512, 512), None, min(512**2, most_pixels), reply_tokens, batch)
        if vision.tiled:
            width, height = vision.smallest_view
            return cls((2 * width, 2 * height), None, min(5 * width * height, most_pixels), reply_tokens, batch)
        side = vision.spec.token_side
        large = (128 * side, 128 * side) if most_pixels >= (128 * side) ** 2 else None
        return cls((40 * side, 32 * side), large, min(1280 * side**2, most_pixels), reply_tokens, batch)

    @classmethod
    def for_any_model(cls, on_gpu: bool) -> "Workload":
        """Qwen2-VL's picture, and the server's own pixel limits."""
        if on_gpu:
            return cls((40 * _QWEN_TOKEN_SIDE, 32 * _QWEN_TOKEN_SIDE), None, None, 128, 32)
        return cls((512, 512), None, None, 32, 4)

    def usual(self, seed: int | None = None) -> Messages:
        return _request(self.picture, seed)

    def large(self) -> Messages:
        return _request(self.large_picture, None)

    def follow_up(self, first: Messages) -> Messages:
        return [*first, {"role": "assistant", "content": "It is a pattern of colours."}, *_request(None, None)]

    def crowd(self, seed: int | None = None) -> list[Messages]:
        """Requests that arrive at once. Equal seeds give equal files."""
        return [self.usual(number) for number in np.random.default_rng(seed).integers(2**62, size=self.batch).tolist()]


def _request(picture: Size | None, seed: int | None) -> Messages:
    """The words are shuffled, not drawn, so that every request has as many tokens."""
    random = np.random.default_rng(seed)
    text = " ".join(["Describe", *random.permutation(_TEXT.split())]) + "."
    content: list[dict[str, Any]] = [{"type": "text", "text": text}]
    if picture:
        blotches = Image.fromarray(random.integers(0, 256, (64, 64, 3), dtype=np.uint8))
        blotches.resize(picture).save(file := io.BytesIO(), "JPEG", quality=90)
        content.insert(0, {"type": "image", "image": file.getvalue()})
    return [{"role": "user", "content": content}]
