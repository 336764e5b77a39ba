"""The `MediaProcessor` of a model that runs through the adapter. Pixel limits scale a picture before its processor."""

import copy
import functools
import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from PIL import Image

from ..errors import RequestError, one_line
from ..models.loading.weights import Table
from .items import Item, Processed
from .protocol import Footage, ImagePlan, PixelRange, Placeholder, Plan, Replacement, Size
from .transformers_processor import Outline, TransformersProcessor
from .vision import Vision

MOST_HANDED_PIXELS = 4096**2  # planning processes a blank picture of the same size
_SHRINK, _TRIES = 0.8, 12  # of the area, while a picture takes more tokens than its limit stands for
_HANDED_BYTES, _ARRAY_COPIES = 24, 5  # what a processor allocates: for each pixel that it gets, and beside its result
_MOST_PADDED_ASPECT = 4


@dataclass(frozen=True, kw_only=True)
class AdaptedPlan(ImagePlan):
    handed: Size  # to the processor
    alone: bool
    outline: Outline

    @property
    def drawn_size(self) -> Size:
        return self.handed

    @property
    def nbytes(self) -> int:
        return self.outline.nbytes

    def working_bytes(self, size: Size) -> int:
        return super().working_bytes(size) + _HANDED_BYTES * math.prod(self.handed) + _ARRAY_COPIES * self.nbytes


@dataclass(frozen=True)
class MeasuredTower:
    """The memory that a dry run took in 16 bits. It grows no slower than the tokens, so a line between is a bound."""

    row_width: int
    tokens: tuple[int, int]  # of the smallest picture and the largest
    peak_bytes: tuple[int, int]

    def working_bytes(self, tokens: int, item_size: int, fused: bool) -> int:
        beyond = max(1, tokens / self.tokens[1]) ** 2
        return int(np.interp(tokens, self.tokens, self.peak_bytes) * beyond) * item_size // 2

    def graph_bytes(self, tokens: int, item_size: int) -> int:
        return 0

    def paused_bytes(self, tokens: int, item_size: int, in_attention: bool) -> int:
        return tokens * self.row_width * item_size


@dataclass(eq=False)
class AdaptedVision(Vision):
    config: Any  # transformers'
    weights: Table  # of the tower, under the names that its modules have
    processor: TransformersProcessor
    placeholders: frozenset[int]  # the tokens whose embeddings the tower supplies
    spec: MeasuredTower
    smallest_view: Size
    own_range: PixelRange
    pixels_a_token: int
    axes: int
    minds_company: bool
    why_one_image: str | None

    takes, most_seconds, tiled, filter = ("image",), 0.0, False, Image.Resampling.BICUBIC
    _alone = True

    @property
    def token_pixels(self) -> int:
        return self.pixels_a_token

    def table(self) -> Table:
        return self.weights

    def for_images(self, count: int) -> "AdaptedVision":
        if count > 1 and self.why_one_image:
            raise RequestError(f"This model takes one image in a conversation: {self.why_one_image}.", "messages")
        return self._in_company if count > 1 and self.minds_company else self

    def plan(self, size: Size, pixels: PixelRange) -> AdaptedPlan:
        """Within the checkpoint's own limits the processor gets the picture as it is."""
        own, area = self.own_range, math.prod(size)
        area = min(area, MOST_HANDED_PIXELS, pixels.most if pixels.most < own.most else area)
        area = max(area, min(pixels.least, MOST_HANDED_PIXELS) if pixels.least > own.least else 0)
        squarer = (max(size[0], size[1] // _MOST_PADDED_ASPECT), max(size[1], size[0] // _MOST_PADDED_ASPECT))
        failure = ""
        for shape in dict.fromkeys((size, squarer)):
            for attempt in range(_TRIES):
                handed = _with_area(shape, area * _SHRINK**attempt)
                try:
                    outline = self.processor.outline(handed, self._alone)
                except Exception as error:  # each processor has its own ways to refuse a shape
                    failure = f"is refused by the model's processor ({one_line(error)})."
                    break
                if 0 < (tokens := sum(token in self.placeholders for token in outline.ids)) <= self.tokens(pixels.most):
                    return self._planned(size, handed, None if shape == size else shape, outline, tokens)
                failure = f"has a shape that takes {tokens:,} tokens, where {self.tokens(pixels.most):,} are allowed."
        raise RequestError(failure)

    plan_image = plan

    def processor_settings(self, plan: ImagePlan, pixels: PixelRange) -> dict[str, object]:
        return {}

    def replacement(self, plan: Plan, number: int) -> Replacement:
        assert isinstance(plan, AdaptedPlan)
        return self.processor.replacement(plan.outline.ids, self.placeholders)

    def positions(self, length: int, placeholders: Sequence[tuple[int, Placeholder]]) -> np.ndarray:
        return np.tile(np.arange(length, dtype=np.int32), (self.axes, 1))

    def handed(self, picture: Image.Image, plan: ImagePlan) -> Image.Image:
        assert isinstance(plan, AdaptedPlan)
        return self.resized(picture, plan.handed, plan.padding)

    def process_image(self, picture: Image.Image, plan: ImagePlan) -> list[Item]:
        assert isinstance(plan, AdaptedPlan)
        ids, inputs = self.processor.process(picture := self.handed(picture, plan), plan.alone)
        if tuple(ids) != plan.outline.ids:
            raise RequestError("gets other tokens from the processor than its size implies, which is not supported.")
        key = f"{picture.size}:{plan.alone}:{hashlib.sha256(picture.tobytes()).hexdigest()}"
        return [Processed(key, inputs, np.flatnonzero(np.isin(ids, list(self.placeholders))), plan.tokens)]

    def plan_video(
        self, video: Footage, pixels: PixelRange, tokens: int, most_frames: int, fps: float | None = None
    ) -> NoReturn:
        raise NotImplementedError

    def plan_audio(self, samples: int, rate: int) -> NoReturn:
        raise NotImplementedError

    def process_video(self, frames: Iterable[Image.Image], plan: Plan) -> NoReturn:
        raise NotImplementedError

    def process_audio(self, samples: np.ndarray, rate: int) -> NoReturn:
        raise NotImplementedError

    @functools.cached_property
    def _in_company(self) -> "AdaptedVision":
        other = copy.copy(self)
        other._alone = False
        return other

    def _planned(self, size: Size, handed: Size, padding: Size | None, outline: Outline, tokens: int) -> AdaptedPlan:
        """Only a lone `[3, height, width]` tells the size that the tower gets. Otherwise that goes by the tokens."""
        *others, height, width = outline.shape
        is_one_view = math.prod(others) == 3 * (2 - self._alone) and others[-1] == 3
        fed = (width, height) if is_one_view else _with_area(handed, tokens * self.token_pixels)
        cropped = is_one_view and self.processor.crops and size[0] * height != size[1] * width
        return AdaptedPlan(
            resizes=(fed,) if handed == size else (handed, fed),
            views=(fed,),
            tokens=tokens,
            padding=padding,
            approximate=not is_one_view,
            cropped=cropped,
            handed=handed,
            alone=self._alone,
            outline=outline,
        )


def _with_area(shape: Size, area: float) -> Size:
    scale = math.sqrt(area / math.prod(shape))
    return max(1, int(shape[0] * scale)), max(1, int(shape[1] * scale))
