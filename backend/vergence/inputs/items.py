"""What an encoder takes whole and turns into embeddings."""

from dataclasses import dataclass
from typing import Any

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


@dataclass(frozen=True, eq=False)
class Processed:
    """A picture as transformers' processor prepared it, for that model's own tower."""

    key: str
    inputs: dict[str, Any]  # the model's keywords, with arrays in place of tensors
    places: np.ndarray  # of its rows, among the embeddings that the model makes of them
    tokens: int
    record: bool = False

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self.inputs.values() if isinstance(value, np.ndarray))


Item = View | Sound | Processed
