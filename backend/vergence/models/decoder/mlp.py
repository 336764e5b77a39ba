"""The dense feed-forward part."""

import functools
from dataclasses import dataclass

from vergence_kernels.ops import Ops
from vergence_kernels.torch.activation import Activation

from ..loading.weights import Table, Weights
from .names import LayerTables
from .parts import Placement, StepSize
from .residual import ResidualStream

_ALIGNMENTS = (128, 16, 4)  # of a rank's columns, best first
_COPIES = 3  # of a row of the hidden width: the gate, the other half, and their product
_FLOAT32_COPIES = 4  # more, in PyTorch's activation


@dataclass(frozen=True)
class MlpSpec:
    width: int
    hidden: int
    activation: Activation
    gated: bool
    bias: bool
    column_group: int  # quantized columns that must stay on one rank
    placement: Placement

    @property
    def most_ranks(self) -> int:
        return self.hidden // self.column_group

    @functools.cached_property
    def columns(self) -> range:
        """This rank's share of the hidden width."""
        return range(self._bounds[0], self._bounds[-1])

    @functools.cached_property
    def split_bounds(self) -> tuple[int, ...]:
        return tuple(bound - self.columns.start for bound in self._bounds)

    def table(self, layer: LayerTables) -> Table:
        pieces = [(name, self.hidden, self.columns) for name in layer.names.mlp_in]
        table = layer.column_parallel("mlp_in", pieces, self.bias, self.gated)
        return table | layer.row_parallel("mlp_out", layer.names.mlp_out, self.hidden, self.columns, self.bias)

    def working_bytes(self, step: StepSize) -> int:
        copies = _COPIES * step.dtype.itemsize + (0 if step.fused else 4 * _FLOAT32_COPIES)
        return step.tokens * len(self.columns) * copies

    def flop(self, tokens: int) -> int:
        return 2 * tokens * self.width * len(self.columns) * (3 if self.gated else 2)

    def build(self, weights: Weights, ops: Ops) -> "Mlp":
        return Mlp(self, weights, ops)

    @functools.cached_property
    def _bounds(self) -> list[int]:
        unit, pieces = self.column_group, max(8, self.placement.ranks)
        if unit == 1:  # aligned for the kernels, where the width is made of enough such pieces
            unit = next((n for n in _ALIGNMENTS if self.hidden % n == 0 and self.hidden >= n * pieces), 1)
        return [bound * unit for bound in self.placement.split_bounds(self.hidden // unit)]


class Mlp:
    def __init__(self, spec: MlpSpec, weights: Weights, ops: Ops) -> None:
        self.spec = spec
        self.input, self.output = weights.projection("mlp_in", ops), weights.projection("mlp_out", ops)

    def forward(self, stream: ResidualStream, record_routes: object) -> None:
        spec = self.spec
        stream.add(stream.project(self.input, spec.activation, spec.gated), self.output, spec.split_bounds)
