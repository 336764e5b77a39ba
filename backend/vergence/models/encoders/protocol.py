"""What the worker asks of anything that turns media into rows of the decoder's input."""

from collections.abc import Generator, Sequence
from typing import Protocol, TypeVar

from torch import Tensor

from ..layers import Recorder

Item = TypeVar("Item", contravariant=True)

# Yields the share that is done, so that the caller can do other work in between, and returns the rows.
Encoding = Generator[float, None, Tensor]


class ItemEncoder(Protocol[Item]):
    packs: bool  # whether one pass may take several items

    def encode_items(self, items: Sequence[Item], records: Sequence[Recorder | None]) -> Encoding:
        """One row for each token of each item, in order. `records` has an entry for each item."""

    def warm_up(self) -> None:
        """Launches every kernel variant once, so that no request waits for a compiler."""

    def capture(self, most_tokens: int) -> None:
        """Records CUDA graphs, if it has a use for any, for passes of up to so many tokens."""
