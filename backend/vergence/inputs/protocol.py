"""What the engine asks of a model in order to turn media into tokens, positions and the encoder's items.

Each file goes through the same steps. It is *planned* from its header. The plan alone gives its place in the prompt,
so a request can be refused, or given memory before anything is decoded. Then it is *processed* into items.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from .items import Item

Size = tuple[int, int]  # width, height, as in Pillow

_VIEW_BYTES = 4 + 3 + 3  # a pixel: Pillow's copy, and the two through which it reaches an array
_FILTER_BYTES = 64  # a row or column: the resampling filter's weights


class PixelRange(NamedTuple):
    """Bounds on the area that the encoder is fed for one image."""

    least: int
    most: int


class Footage(Protocol):
    size: Size
    count: int  # frames
    rate: float  # frames a second


@dataclass(frozen=True)
class ImagePlan:
    """How a picture of a given size will be shown to the model."""

    resizes: tuple[Size, ...]  # applied in turn; the last is what `tiles` cuts
    views: tuple[Size, ...]  # what the encoder gets, each on its own
    tokens: int
    tiles: tuple[int, int] = (1, 1)  # columns and rows
    padding: Size | None = None  # a picture that is too thin first goes in the corner of a white one of this shape
    approximate: bool = False  # transformers' processor cuts it up, and the last size is an estimate from the tokens
    cropped: bool = False  # that processor keeps only the middle

    @property
    def drawn_size(self) -> Size:
        """At which a PDF's page is drawn."""
        return self.resizes[-1]

    @property
    def pixels(self) -> int:
        return sum(width * height for width, height in self.views)

    @property
    def nbytes(self) -> int:
        """Of its items."""
        return 3 * self.pixels

    def working_bytes(self, size: Size) -> int:
        """A bound on what processing a picture of this size allocates. Pillow resizes across first, and then down."""
        steps = [
            *zip((size, *self.resizes), self.resizes, strict=False),
            *[(size, self.views[0])] * (len(self.views) > 1),
        ]
        resizing = sum(4 * new[0] * (old[1] + new[1]) + _FILTER_BYTES * sum(old) for old, new in steps)
        return resizing + _VIEW_BYTES * self.pixels


@dataclass(frozen=True)
class VideoPlan:
    indices: list[int]  # of the frames shown
    frame: ImagePlan  # how each is cut
    markup: str  # with VIEW for each view
    together: int = 1  # frames that share a view
    times: list[int] | None = None  # with M-RoPE: each view's place in time, where they all share one origin
    settings: dict[str, object] = field(default_factory=dict)  # with which transformers would cut these frames alike

    @property
    def tokens(self) -> int:
        return len(self.indices) // self.together * self.frame.tokens

    @property
    def nbytes(self) -> int:
        return len(self.indices) * self.frame.nbytes

    def working_bytes(self, size: Size) -> int:
        return self.frame.working_bytes(size) + (self.together - 1) * _VIEW_BYTES * self.frame.pixels


@dataclass(frozen=True)
class AudioPlan:
    tokens: int
    rate: int  # at which the model takes it
    nbytes: int  # of its items
    working_bytes: int  # a bound on what processing it allocates


Plan = ImagePlan | VideoPlan | AudioPlan


class Placeholder(NamedTuple):
    """The run of tokens whose embeddings one item will supply."""

    token: str | int  # a special token, or a mere id if the model has none for it
    length: int
    grid: Size | None = None  # columns and rows of tokens, for positions that follow the picture
    time: int | None = None  # as in `Span`
    first: int = 0  # likewise. If it is not 0, the run goes on with the item of the one before it


class Replacement(NamedTuple):
    """What stands in the prompt for one file."""

    markup: str  # with VIEW for each placeholder
    placeholders: list[Placeholder]


class MediaProcessor(Hashable, Protocol):
    """Every method is pure and safe from several threads. Only those for the kinds that it `takes` are called."""

    @property
    def takes(self) -> tuple[str, ...]:
        """Of "image", "video" and "audio"."""

    @property
    def least_pixels(self) -> int:
        """That an image gets, whatever is asked for."""

    @property
    def most_seconds(self) -> float:
        """Of a recording."""

    def for_images(self, count: int) -> "MediaProcessor":
        """The one that plans the pictures of a conversation with so many."""

    def plan_image(self, size: Size, pixels: PixelRange) -> ImagePlan: ...

    def plan_video(
        self, video: Footage, pixels: PixelRange, tokens: int, most_frames: int, fps: float | None = None
    ) -> VideoPlan:
        """`pixels` bounds each frame. A model that can shrink its frames does so to keep within `tokens`.

        `fps` takes the place of the model's own rate of frames.
        """

    def plan_audio(self, samples: int, rate: int) -> AudioPlan: ...

    def replacement(self, plan: Plan, number: int) -> Replacement:
        """`number` counts the conversation's files of this kind from 0."""

    def positions(self, length: int, placeholders: Sequence[tuple[int, Placeholder]]) -> np.ndarray:
        """int32 `[axes, length]` for a whole prompt, in which each placeholder starts at the index beside it."""

    def process_image(self, picture: Image.Image, plan: ImagePlan) -> list[Item]:
        """One item for each placeholder that starts one, from an upright RGB picture. So for the two below."""

    def process_video(self, frames: Iterable[Image.Image], plan: VideoPlan) -> list[Item]:
        """The frames of `plan.indices` come one at a time, at full size. Do not keep them."""

    def process_audio(self, samples: np.ndarray, rate: int) -> list[Item]:
        """One float32 channel. A `RequestError` holds a phrase that goes on from the recording's name."""
