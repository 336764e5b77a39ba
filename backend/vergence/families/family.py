"""What a family must tell the engine."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

from PIL import Image

from ..checkpoint import Checkpoint, StoredTensor
from ..models.decoder_spec import DecoderNames, DecoderSpec, Shard, decoder_table
from ..models.vision import VisionNames, VisionSpec, vision_table
from ..models.weights import Table

Size = tuple[int, int]  # width, height, as in Pillow
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|base_model\.model\.)+")  # what trainers put before every name


class PixelRange(NamedTuple):
    """Bounds on the area that the encoder is fed for one image."""

    least: int
    most: int


@dataclass(frozen=True)
class ImagePlan:
    """How a picture of a given size will be shown to the model."""

    resizes: tuple[Size, ...]  # applied in turn
    views: tuple[Size, ...]  # what the encoder gets, each on its own
    tiles: tuple[int, int] = (1, 1)  # columns and rows that the resized picture is cut into
    padded: bool = False

    @property
    def pixels(self) -> int:
        return sum(width * height for width, height in self.views)


class Sight(ABC):
    """How a family sees pictures. All of it is pure and runs on the CPU."""

    spec: VisionSpec
    names: VisionNames
    placeholder: str  # the token that the chat template writes for an image
    own_range: PixelRange  # the checkpoint's
    smallest_view: Size
    rows_first: bool  # whether the published tower orders patches row by row, not token by token
    tiled: bool  # whether every view has the smallest size

    @abstractmethod
    def plan(self, size: Size, pixels: PixelRange) -> ImagePlan:
        """Never more than `pixels.most`, which is at least the smallest view."""

    @abstractmethod
    def cut(self, picture: Image.Image, plan: ImagePlan) -> list[Image.Image]:
        """The views."""

    @abstractmethod
    def processor_settings(self, plan: ImagePlan, pixels: PixelRange) -> dict[str, object]:
        """What tells transformers' processor to keep to the same limits."""

    def markup(self, plan: ImagePlan) -> str:
        """What takes the placeholder's place in the prompt. It holds the placeholder once for each view."""
        return self.placeholder

    @property
    def least_pixels(self) -> int:
        return self.smallest_view[0] * self.smallest_view[1]

    def tokens(self, pixels: int) -> int:
        return pixels // self.spec.token_side**2


@dataclass(frozen=True)
class Family:
    title: str
    decoder: DecoderSpec
    names: DecoderNames
    sight: Sight | None = None
    renames: tuple[tuple[str, str], ...] = ()  # (prefix in other layouts, prefix in the published one)
    buffers: str = r"\.inv_freq$"  # stored tensors that are no weights

    def tables(self, part: Shard) -> tuple[Table, Table]:
        """The decoder's and the vision tower's."""
        vision = vision_table(self.sight.spec, self.sight.names) if self.sight else {}
        return decoder_table(self.decoder, self.names, part), vision

    def stored(self, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
        """The checkpoint's weights under their published names."""
        return {
            self._published(name): tensor
            for name, tensor in checkpoint.tensors.items()
            if not re.search(self.buffers, name)
        }

    def fitted_to(self, checkpoint: Checkpoint) -> "Family":
        """A stored head is used even if the config calls it tied: it may have been trained."""
        if f"{self.names.head}.weight" not in self.stored(checkpoint):
            return self
        return replace(self, decoder=replace(self.decoder, tied=False))

    def _published(self, name: str) -> str:
        name = _WRAPPERS.sub("", name)
        return next((new + name.removeprefix(old) for old, new in self.renames if name.startswith(old)), name)
