"""What a layer is made of: a mixer, which lets tokens see each other, and a feed-forward part.

A part's *spec* declares one rank's share of it: weights, cached state, working memory and arithmetic. The loader,
the memory plan and `check` only add these up. `build` makes the part that runs, which reads the
residual stream and adds to it once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from vergence_kernels.ops import Ops
from vergence_kernels.torch.delta_net import StateSlots
from vergence_kernels.torch.paged_attention import PagedBatch

from ..loading.weights import Table, Weights
from .names import LayerTables
from .residual import ResidualStream

K_SPLITS = 4  # of every sum that ranks share; see vergence_kernels.torch.matmul


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # int32 [rows]
    positions: Tensor  # int32 [axes, rows]; after an image these run behind the cache index
    slot_mapping: Tensor  # int32 [rows]: where each row's key and value go
    paged: PagedBatch
    state_slots: StateSlots | None = None  # for a model with recurrent state
    cos_sin: Tensor | None = None  # float32 [rows, rotary size]; the decoder fills it in
    # A first row, and `[rows, layers, width]` that are added to the stream from there, after each of the first layers.
    deepstack_features: tuple[tuple[int, Tensor], ...] = ()
    windowed: "Batch | None" = None  # the same rows as the layers with a sliding window see them


class Placement(NamedTuple):
    rank: int
    ranks: int
    deterministic: bool

    def split_bounds(self, units: int) -> list[int]:
        """This rank's k-splits of a sum over `units`. Every rank gets as many, if need be by adding empty ones."""
        if not self.deterministic:
            start, stop = _cut(0, units, self.ranks)[self.rank : self.rank + 2]
            return _cut(start, stop, max(1, K_SPLITS // self.ranks))
        bounds = _cut(0, units, min(K_SPLITS, units))
        shares = list(pairwise(_cut(0, len(bounds) - 1, self.ranks)))
        first, last = shares[self.rank]
        most = max(stop - start for start, stop in shares)
        return bounds[first : last + 1] + [bounds[last]] * (most - (last - first))


def _cut(start: int, stop: int, parts: int) -> list[int]:
    return [start - (-(stop - start) * part // parts) for part in range(parts + 1)]


class StepSize(NamedTuple):
    """The largest step, for which working memory is planned."""

    tokens: int
    requests: int
    context: int
    dtype: torch.dtype
    fused: bool  # Triton's kernels do the work; PyTorch's versions make float32 copies


class KVCacheSpec(NamedTuple):
    """What one layer keeps for each token, on one rank."""

    heads: int
    head_size: int
    window: int = 0  # if not 0, only the last so many tokens are kept

    def token_bytes(self, dtype: torch.dtype) -> int:
        return 2 * self.heads * self.head_size * dtype.itemsize


class SharedCacheSpec(NamedTuple):
    """A layer that keeps nothing, and reads an earlier one's keys and values."""

    layer: int


class StateSpec(NamedTuple):
    """What one layer keeps for each request, whatever its length, on one rank. It is float32."""

    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * torch.float32.itemsize


class Mixer(Protocol):
    def forward(self, stream: ResidualStream, batch: Batch, cache: Tensor) -> None: ...


class FeedForward(Protocol):
    def forward(self, stream: ResidualStream, record_routes: Callable[[Tensor], None] | None) -> None: ...


class PartSpec(Protocol):
    @property
    def most_ranks(self) -> int:
        """That can share it without splitting a group of quantized columns."""

    def table(self, layer: LayerTables) -> Table: ...

    def working_bytes(self, step: StepSize) -> int: ...

    def flop(self, tokens: int) -> int:
        """For a prompt of so many tokens."""


class MixerSpec(PartSpec, Protocol):
    @property
    def cache(self) -> KVCacheSpec | SharedCacheSpec | StateSpec: ...

    def build(self, weights: Weights, ops: Ops) -> Mixer: ...


class FeedForwardSpec(PartSpec, Protocol):
    def build(self, weights: Weights, ops: Ops) -> FeedForward: ...


class LayerSpec(NamedTuple):
    mixer: MixerSpec
    feed_forward: FeedForwardSpec
