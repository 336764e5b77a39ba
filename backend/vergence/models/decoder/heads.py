"""One rank's share of heads that read, in groups, a smaller number of key heads."""

import functools
import math
from dataclasses import dataclass

from vergence_kernels.torch.paged_attention import Grouping

from ...errors import SetupError
from .parts import Placement


@dataclass(frozen=True)
class GroupedHeads:
    """Ranks whose heads read the same key head each hold a copy of it."""

    total_heads: int
    total_kv_heads: int
    head_size: int
    column_group: int  # quantized columns that must stay on one rank
    placement: Placement

    def __post_init__(self) -> None:
        ranks = self.placement.ranks
        if ranks > self.total_heads:
            raise SetupError(f"--tp {ranks} is more than the model's {self.total_heads} attention heads.", "Lower it.")

    @property
    def most_ranks(self) -> int:
        return self.total_heads // self._heads_together

    @functools.cached_property
    def heads(self) -> range:
        return range(self._head_bounds[0], self._head_bounds[-1])

    @functools.cached_property
    def kv_heads(self) -> range:
        return range(self.heads.start // self.grouping.size, -(-self.heads.stop // self.grouping.size))

    @functools.cached_property
    def grouping(self) -> Grouping:
        size = self.total_heads // self.total_kv_heads
        return Grouping(size, self.heads.start % size)

    @functools.cached_property
    def split_bounds(self) -> tuple[int, ...]:
        return tuple((head - self.heads.start) * self.head_size for head in self._head_bounds)

    @property
    def _heads_together(self) -> int:
        return self.column_group // math.gcd(self.column_group, self.head_size)

    @functools.cached_property
    def _head_bounds(self) -> list[int]:
        return [bound * self._heads_together for bound in self.placement.split_bounds(self.most_ranks)]


def rows_of(heads: range, size: int, offset: int = 0) -> range:
    return range(offset + heads.start * size, offset + heads.stop * size)
