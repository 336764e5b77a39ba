"""transformers' own processor, asked about one picture at a time."""

import functools
import itertools
import math
import threading
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from .protocol import Placeholder, Replacement, Size
from .text.chat_format import VIEW

COMPANION = (48, 48)  # the size of the blank picture beside one that is not alone in its request
_KEPT_SIZES = 512


class Output(NamedTuple):
    """For one picture."""

    ids: list[int]  # that stand for it in a prompt
    inputs: dict[str, Any]  # the model's keywords, for a prompt of those alone and any companion's


class Outline(NamedTuple):
    """An `Output` without its arrays. It follows from the picture's size."""

    ids: tuple[int, ...]
    nbytes: int
    shape: tuple[int, ...]  # of its pixel values


class TransformersProcessor:
    """Safe from several threads."""

    def __init__(self, processor: Any) -> None:
        self.processor, self.tokenizer, self.token = processor, processor.tokenizer, str(processor.image_token)
        settings = processor.image_processor
        self.frames = getattr(settings, "temporal_patch_size", None) or 1  # a picture is repeated so often
        self.crops = bool(getattr(settings, "do_center_crop", False) and not getattr(settings, "do_pad", False))
        self.outline = functools.lru_cache(_KEPT_SIZES)(self._outline)
        self._one_blank = threading.Lock()  # no request's memory covers it

    def call(self, text: str, pictures: Sequence[Image.Image], **settings: Any) -> dict[str, Any]:
        """As the processor's `apply_chat_template` calls it."""
        images = [list(pictures)] if pictures else None
        made = self.processor(text=[text], images=images, return_tensors="pt", **settings)
        return {name: _plain(value) for name, value in made.items() if name != "labels"}

    def process(self, picture: Image.Image, alone: bool) -> Output:
        """Some processors give a picture fewer tokens where the request has others."""
        pictures = [picture] if alone else [picture, blank(COMPANION)]
        inputs = self.call(self.token * len(pictures), pictures, add_special_tokens=False)
        ids = inputs["input_ids"][0].tolist()
        return Output(ids if alone else ids[: len(ids) - self._companions_tokens], inputs)

    def replacement(self, ids: Sequence[int], placeholders: Collection[int]) -> Replacement:
        markup, runs, rows = "", list[Placeholder](), 0
        for token, group in itertools.groupby(ids, lambda one: one if one in placeholders else None):
            run = list(group)
            if token is None:
                markup += self.tokenizer.decode(run, clean_up_tokenization_spaces=False)
            else:
                markup += VIEW
                runs.append(Placeholder(token, len(run), first=rows))
                rows += len(run)
        return Replacement(markup, runs)

    def costliest(self, sizes: Sequence[Size]) -> tuple[Size, bool]:
        """The size that takes most tokens, and whether all take as many."""
        try:
            counts = list(self.processor._get_num_multimodal_tokens([size[::-1] for size in sizes])["num_image_tokens"])
        except Exception:  # not every processor can count without a picture
            counts = [len(self.outline(size, True).ids) for size in sizes]
        return sizes[counts.index(max(counts))], min(counts) == max(counts)

    def _outline(self, size: Size, alone: bool) -> Outline:
        with self._one_blank:
            ids, inputs = self.process(blank(size), alone)
        arrays = [value for value in inputs.values() if isinstance(value, np.ndarray)]
        pixels = inputs.get("pixel_values", max(arrays, key=lambda array: array.nbytes))
        return Outline(tuple(ids), sum(array.nbytes for array in arrays), pixels.shape)

    @functools.cached_property
    def _companions_tokens(self) -> int:
        return math.ceil(
            self.call(self.token * 2, [blank(COMPANION)] * 2, add_special_tokens=False)["input_ids"].size / 2
        )


def blank(size: Size) -> Image.Image:
    return Image.new("RGB", size, "white")


def _plain(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.is_floating_point() else value).numpy()
