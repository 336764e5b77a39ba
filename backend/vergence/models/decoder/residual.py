"""The residual stream: each part of a layer reads it through a norm, and adds its branch to it."""

from collections.abc import Iterable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from vergence_kernels.ops import OneRow, Ops
from vergence_kernels.torch.activation import Activation
from vergence_kernels.torch.norm import Norm

from ..collectives import Collectives
from ..linear import Projection


class Junction(NamedTuple):
    """What happens where one part ends and the next begins."""

    norm: Norm  # through which the next part reads
    branch_norm: Norm | None = None  # which the last part's result passes before it is added
    sum_scale: Tensor | None = None  # multiplies the sum


class ResidualStream:
    """It stays in float32 whatever the weights' dtype.

    A sum and the norm after it are one kernel. For a single row, both go inside the products instead, where the
    weights' storage has such kernels.
    """

    def __init__(
        self, values: Tensor, junctions: Iterable[Junction], ops: Ops, peers: Collectives, branch_scale: Tensor | None
    ) -> None:
        """`junctions` are one before each part, and one after the last."""
        self.values, self._ops, self._peers, self._scale = values, ops, peers, branch_scale
        self._junctions = iter(junctions)
        self._next = next(self._junctions)
        self._normed: Tensor | None = None
        self.advance()
        self._fusable = len(values) == 1 and peers.ranks == 1 and not self.norm.centered

    def normed(self) -> Tensor:
        if self._normed is None:
            self._normed = self._ops.add_norm(self.values, self.norm)
        return self._normed

    def one_row(self, projection: Projection) -> OneRow | None:
        """The kernels that take `values` and `norm` as they are, if they apply."""
        return projection.products.one_row if self._fusable and not projection.order else None

    def project(self, projection: Projection, activation: Activation | None = None, gated: bool = False) -> Tensor:
        if fused := self.one_row(projection):
            return fused.norm_project(self.values, self.norm, projection.weight, projection.bias, activation, gated)
        return projection(self.normed(), activation, gated)

    def add(self, x: Tensor, output: Projection, split_bounds: tuple[int, ...]) -> None:
        """Ends a part with its last product. Ranks each hold some of the columns of `x`."""
        if output.order and self._peers.ranks > 1:  # then its columns meet other ranks' inputs
            own = output.order.own
            x = self._peers.sum(F.pad(x, (own.start, output.order.width - own.stop)))
        if not (fused := self.one_row(output)):
            self.add_k_splits(output.k_splits(x, split_bounds), output.bias)
        elif self._next.branch_norm:
            self.add_whole(fused.project(x, output.weight, output.bias)[None])
        else:
            fused.project_add(self.values, x, output.weight, output.bias, self._scale)
            self.advance()

    def add_k_splits(self, k_splits: Tensor, bias: Tensor | None = None) -> None:
        """Ends a part with this rank's share of its result."""
        self.add_whole(self._peers.combine(k_splits), bias)

    def add_whole(self, k_splits: Tensor, bias: Tensor | None = None) -> None:
        """Ends a part with a result that every rank has."""
        norm, branch_norm, sum_scale = self._next
        self.advance()
        self._normed = self._ops.add_norm(self.values, norm, k_splits, bias, self._scale, None, branch_norm, sum_scale)

    def advance(self) -> None:
        """Ends a part that has added to `values` itself."""
        self.norm, self._next = self._next.norm, next(self._junctions, self._next)
        self._normed = None

    def add_to_rows(self, first: int, features: Tensor) -> None:
        rows = slice(first, first + len(features))
        self.values[rows].add_(features)
        if self._normed is not None:
            self._ops.add_norm(self.values[rows], self.norm, out=self._normed[rows])
