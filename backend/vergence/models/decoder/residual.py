"""The residual stream: each part of a layer reads it through a norm, and adds its branch to it."""

from typing import NamedTuple

from torch import Tensor

from vergence_kernels.ops import OneRow, Ops
from vergence_kernels.torch.activation import Activation
from vergence_kernels.torch.norm import Norm
from vergence_kernels.torch.rotary import HeadNorm

from ..collectives import Collectives
from ..linear import Projection


class Branch(NamedTuple):
    """A part's result, short of its last product. Ranks each hold some of the columns of `x`."""

    x: Tensor
    output: Projection
    split_bounds: tuple[int, ...]


class ResidualStream:
    """It stays in float32 whatever the weights' dtype.

    A sum and the norm after it are one kernel. For a single row, both go inside the products instead, where the
    weights' storage has such kernels.
    """

    def __init__(self, values: Tensor, norm: Norm, ops: Ops, peers: Collectives, branch_scale: Tensor | None) -> None:
        self.values, self._norm, self._ops, self._peers, self._scale = values, norm, ops, peers, branch_scale
        self._normed: Tensor | None = None
        self._fusable = len(values) == 1 and peers.ranks == 1 and not norm.centered

    def normed(self) -> Tensor:
        if self._normed is None:
            self._normed = self._ops.add_norm(self.values, self._norm)
        return self._normed

    def project(self, projection: Projection, activation: Activation | None = None, gated: bool = False) -> Tensor:
        if fused := self._fused(projection):
            return fused.norm_project(self.values, self._norm, projection.weight, projection.bias, activation, gated)
        return projection(self.normed(), activation, gated)

    def project_qkv(
        self, projection: Projection, head_norm: HeadNorm | None, cos_sin: Tensor | None, cache: Tensor, slots: Tensor
    ) -> Tensor:
        """`[rows, heads, head size]`, with the queries and keys rotated, and the keys and values put in `cache`."""
        if (fused := self._fused(projection)) and cos_sin is not None and head_norm is None:
            weight, bias = projection.weight, projection.bias
            return fused.norm_project_rotate(self.values, self._norm, weight, bias, cos_sin, cache, slots)
        kv_heads, head_size = cache.shape[2:]
        qkv = self.project(projection).unflatten(1, (-1, head_size))
        self._ops.rotate_and_cache(qkv, qkv.shape[1] - 2 * kv_heads, cos_sin, cache, slots, head_norm)
        return qkv

    def add(self, branch: Branch, next_norm: Norm) -> None:
        output, self._norm, self._normed = branch.output, next_norm, None
        if fused := self._fused(output):
            fused.project_add(self.values, branch.x, output.weight, output.bias, self._scale)
        else:
            k_splits = self._peers.combine(output.k_splits(branch.x, branch.split_bounds))
            self._normed = self._ops.add_norm(self.values, next_norm, k_splits, output.bias, self._scale)

    def add_to_rows(self, first: int, features: Tensor) -> None:
        rows = slice(first, first + len(features))
        self.values[rows].add_(features)
        if self._normed is not None:
            self._ops.add_norm(self.values[rows], self._norm, out=self._normed[rows])

    def _fused(self, projection: Projection) -> OneRow | None:
        return projection.products.one_row if self._fusable else None
