"""The requests that are timed. Each has a picture and words of its own, so that no cache helps."""

import io
import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from vergence.core import Core

Messages = list[dict[str, Any]]
_WORDS = "describe the picture and list each thing that you can see in it with its colour size and place".split()  # noqa: SIM905


@dataclass
class Workload:
    picture: tuple[int, int] | None  # the usual request's
    large_picture: tuple[int, int] | None
    max_pixels: int | None
    reply_tokens: int
    batch: int
    _seeds: "itertools.count[int]" = field(default_factory=itertools.count)

    @classmethod
    def suited_to(cls, core: Core) -> "Workload":
        """On a GPU: 1,280 image tokens and 32 requests. On a CPU: one 512-pixel view and 4 requests."""
        on_gpu, sight, pixels = core.device_type == "cuda", core.family.sight, core.decisions.pixels
        reply_tokens, batch = (128, 32) if on_gpu else (32, 4)
        if sight is None or pixels is None:
            return cls(None, None, None, reply_tokens, batch)
        side = sight.spec.token_side
        usual = (40 * side, 32 * side) if on_gpu else (512, 512)
        has_large = on_gpu and not sight.tiled and pixels.default.most >= (128 * side) ** 2
        most = min(usual[0] * usual[1], pixels.default.most)
        return cls(usual, (128 * side, 128 * side) if has_large else None, most, reply_tokens, batch)

    def request(self, picture: tuple[int, int] | None) -> Messages:
        random = np.random.default_rng(next(self._seeds))
        content: list[dict[str, Any]] = [{"type": "text", "text": " ".join(random.choice(_WORDS, 32))}]
        if picture:
            blotches = Image.fromarray(random.integers(0, 256, (64, 64, 3), dtype=np.uint8))
            file = io.BytesIO()
            blotches.resize(picture).save(file, "JPEG", quality=90)
            content.insert(0, {"type": "image", "image": file.getvalue()})
        return [{"role": "user", "content": content}]
