"""How a model takes pictures; and how one of our own families resizes, cuts and marks them up. All of it is pure."""

from abc import ABC, abstractmethod
from typing import Protocol

from PIL import Image

from ..models.encoders.vision_spec import VisionNames, VisionSpec, vision_table
from ..models.loading.weights import Table
from .protocol import Footage as Footage
from .protocol import ImagePlan as ImagePlan
from .protocol import PixelRange as PixelRange
from .protocol import Size as Size
from .protocol import VideoPlan as VideoPlan
from .text.chat_format import VIEW


class TowerMemory(Protocol):
    """What the memory plan asks of a tower. `VisionSpec` documents it."""

    @property
    def row_width(self) -> int: ...

    def working_bytes(self, tokens: int, item_size: int, fused: bool) -> int: ...

    def graph_bytes(self, tokens: int, item_size: int) -> int: ...

    def paused_bytes(self, tokens: int, item_size: int, in_attention: bool) -> int: ...


class Vision(ABC):
    spec: TowerMemory
    filter: Image.Resampling
    video_placeholder: str | int | None = None  # None: it takes no video
    own_range: PixelRange  # the checkpoint's
    smallest_view: Size
    tiled: bool = True  # whether every view counts as one of the smallest size

    @abstractmethod
    def plan(self, size: Size, pixels: PixelRange) -> ImagePlan:
        """Never more tokens than `pixels.most` stands for, which is at least the smallest view."""

    @abstractmethod
    def processor_settings(self, plan: ImagePlan, pixels: PixelRange) -> dict[str, object]:
        """What tells the published preprocessing to keep to the same limits."""

    @abstractmethod
    def table(self) -> Table:
        """The tower's weights."""

    @property
    @abstractmethod
    def token_pixels(self) -> int: ...

    @property
    def least_pixels(self) -> int:
        return self.smallest_view[0] * self.smallest_view[1]

    def tokens(self, pixels: int) -> int:
        return pixels // self.token_pixels

    def resized(self, picture: Image.Image, size: Size, padding: Size | None = None) -> Image.Image:
        if padding is None:
            return picture if size == picture.size else picture.resize(size, self.filter)
        width, height = (max(1, round(n * o / w)) for n, o, w in zip(size, picture.size, padding, strict=True))
        canvas = Image.new("RGB", size, "white")
        canvas.paste(picture.resize((width, height), self.filter))
        return canvas


class VisionProcessor(Vision):
    spec: VisionSpec
    names: VisionNames
    placeholder: str | int  # the token, or the mere id, that stands in the prompt for each image token
    rows_first: bool = True  # whether the published tower orders patches row by row, not token by token

    @abstractmethod
    def cut(self, picture: Image.Image, plan: ImagePlan) -> list[Image.Image]:
        """The views."""

    def table(self) -> Table:
        return vision_table(self.spec, self.names)

    def markup(self, plan: ImagePlan, number: int) -> str:
        """What stands in the prompt for the conversation's image `number`, with VIEW for each view."""
        return VIEW * len(plan.views)

    def plan_video(
        self, video: Footage, pixels: PixelRange, tokens: int, most_frames: int, fps: float | None = None
    ) -> VideoPlan:
        """`pixels` bounds each frame. A family that can shrink its frames does so to keep within `tokens`."""
        raise NotImplementedError

    def cut_frame(self, frame: Image.Image, plan: ImagePlan) -> list[Image.Image]:
        return self.cut(frame, plan)

    @property
    def token_pixels(self) -> int:
        return self.least_pixels // self.spec.tokens(*self.smallest_view)

    def planned(
        self, resizes: list[Size], views: list[Size], tiles: tuple[int, int] = (1, 1), padding: Size | None = None
    ) -> ImagePlan:
        tokens = sum(self.spec.tokens(*view) for view in views)
        return ImagePlan(tuple(resizes), tuple(views), tokens, tiles, padding)


def padding_for(size: Size, most_aspect: int) -> Size | None:
    thinnest = -(-max(size) // most_aspect)
    return (max(size[0], thinnest), max(size[1], thinnest)) if min(size) < thinnest else None


def tiles_of(picture: Image.Image, grid: tuple[int, int]) -> list[Image.Image]:
    """Row by row."""
    width, height = picture.width // grid[0], picture.height // grid[1]
    corners = [(column * width, row * height) for row in range(grid[1]) for column in range(grid[0])]
    return [picture.crop((x, y, x + width, y + height)) for x, y in corners]


def evenly_spaced(video: Footage, fps: float | None) -> range:
    """One frame a second, unless told otherwise."""
    return range(0, video.count, max(1, round(video.rate / (fps or 1))))
