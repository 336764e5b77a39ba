"""A prepared prompt: token ids, positions, and the items that the encoders turn into embeddings."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True, eq=False)
class View:
    """A picture or a tile that the encoder takes whole."""

    key: str  # a hash of the pixels
    pixels: np.ndarray  # uint8 [height, width, 3]; or [frames, height, width, 3], where frames share their tokens
    tokens: int
    record: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[-2], self.pixels.shape[-3]

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes


@dataclass(frozen=True, eq=False)
class Sound:
    """A recording, as the audio encoder takes it."""

    key: str
    features: np.ndarray  # float32 [frames, bins]
    tokens: int
    record: bool = False

    @property
    def nbytes(self) -> int:
        return self.features.nbytes


Item = View | Sound


class Span(NamedTuple):
    """The tokens whose embeddings a view or a recording supplies."""

    start: int
    item: Item
    time: int | None = None  # with M-RoPE: a later view of one video, this far along the time axis from the first

    @property
    def stop(self) -> int:
        return self.start + self.item.tokens


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]  # negative within a span, for a family that has no placeholder token
    positions: np.ndarray  # int32 [axes, tokens]
    spans: list[Span] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @property
    def image_tokens(self) -> int:
        return sum(span.item.tokens for span in self.spans if isinstance(span.item, View))

    @property
    def length(self) -> int:
        """How much of the context it takes. The positions of a long video may run ahead of its tokens."""
        return max(len(self.token_ids), int(self.positions.max()) + 1)
