"""The residual stream: each part of a layer reads it through a norm, and adds its branch to it."""

from typing import NamedTuple

from torch import Tensor

from vergence_kernels.ops import Ops
from vergence_kernels.torch.activation import Activation
from vergence_kernels.torch.norm import Norm

from ..collectives import Collectives
from ..linear import Projection


class Branch(NamedTuple):
    """A part's result, short of its last product. Ranks each hold some of the columns of `x`."""

    x: Tensor
    output: Projection
    split_bounds: tuple[int, ...]


class ResidualStream:
    """It stays in float32 whatever the weights' dtype. A sum and the norm after it are one kernel."""

    def __init__(self, values: Tensor, norm: Norm, ops: Ops, peers: Collectives, branch_scale: Tensor | None) -> None:
        self.values, self._norm, self._ops, self._peers, self._scale = values, norm, ops, peers, branch_scale
        self._normed = ops.add_norm(values, norm)

    def normed(self) -> Tensor:
        return self._normed

    def project(self, projection: Projection, activation: Activation | None = None, gated: bool = False) -> Tensor:
        return projection(self._normed, activation, gated)

    def add(self, branch: Branch, next_norm: Norm) -> None:
        k_splits = self._peers.combine(branch.output.k_splits(branch.x, branch.split_bounds))
        self._norm = next_norm
        self._normed = self._ops.add_norm(self.values, next_norm, k_splits, branch.output.bias, self._scale)

    def add_to_rows(self, first: int, features: Tensor) -> None:
        rows = slice(first, first + len(features))
        self._ops.add_norm(self.values[rows].add_(features), self._norm, out=self._normed[rows])
