"""The gated delta net: a mixer that keeps a state of fixed size for each request, in place of keys and values."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from vergence_kernels.ops import Ops
from vergence_kernels.torch.delta_net import DeltaNet, DeltaShape

from ..loading.source import Source
from ..loading.weights import Table, Weights
from .heads import GroupedHeads, rows_of
from .names import LayerTables
from .parts import Batch, StateSpec, StepSize
from .residual import ResidualStream


@dataclass(frozen=True)
class DeltaNetSpec(GroupedHeads):
    """Its `heads` are the value heads. Each of its `kv_heads` is a query and a key."""

    width: int
    key_size: int
    taps: int  # of the causal convolution
    eps: float

    @functools.cached_property
    def shape(self) -> DeltaShape:
        return DeltaShape(len(self.kv_heads), len(self.heads), self.key_size, self.head_size, self.taps, self.grouping)

    @property
    def cache(self) -> StateSpec:
        return StateSpec(self.shape.state)

    def table(self, layer: LayerTables) -> Table:
        own, heads, size = layer.names.delta_net, self.heads, self.head_size
        keys, values = self.total_kv_heads * self.key_size, self.total_heads * size
        qkv = [rows_of(self.kv_heads, self.key_size, offset) for offset in (0, keys)] + [rows_of(heads, size, 2 * keys)]
        pieces = [(f"{own}.in_proj_qkv", 2 * keys + values, rows) for rows in qkv]
        pieces += [(f"{own}.in_proj_z", values, rows_of(heads, size))]
        gates, stored = [(f"{own}.in_proj_{name}", self.total_heads, heads) for name in "ba"], layer.stored(own)
        # Quantized checkpoints mostly leave the gates plain.
        alike = len({layer.is_quantized(Source(f"{stored}.in_proj_{name}.weight", ())) for name in "za"}) == 1
        return {
            **layer.column_parallel("delta_in", pieces + gates * alike, bias=False),
            **({} if alike else layer.column_parallel("delta_gates", gates, bias=False)),
            "convolution": [Source(f"{stored}.conv1d.weight", (2 * keys + values, 1, self.taps), rows) for rows in qkv],
            "a_log": [Source(f"{stored}.A_log", (self.total_heads,), heads, float32=True)],
            "dt_bias": [Source(f"{stored}.dt_bias", (self.total_heads,), heads, float32=True)],
            "delta_norm": [Source(f"{stored}.norm.weight", (size,), float32=True)],
            **layer.row_parallel("delta_out", f"{own}.out_proj", values, rows_of(heads, size), bias=False),
        }

    def working_bytes(self, step: StepSize) -> int:
        return step.tokens * self._columns * step.dtype.itemsize + self.shape.scratch_bytes(
            step.tokens, step.dtype, step.fused
        )

    def flop(self, tokens: int) -> int:
        """A head's matrix is read twice and written once for each token."""
        return 2 * tokens * (self.width * self._columns + 3 * len(self.heads) * self.key_size * self.head_size)

    def build(self, weights: Weights, ops: Ops) -> "GatedDeltaNet":
        return GatedDeltaNet(self, weights, ops)

    @property
    def _columns(self) -> int:
        """That come out of the first product, and go into the last."""
        return sum(self.shape.columns) + len(self.heads) * self.head_size


class GatedDeltaNet:
    def __init__(self, spec: DeltaNetSpec, weights: Weights, ops: Ops) -> None:
        self.spec, self.ops = spec, ops
        self.input, self.output = weights.projection("delta_in", ops), weights.projection("delta_out", ops)
        self.gates = weights.projection("delta_gates", ops) if "delta_gates.weight" in weights.matrices else None
        convolution, a_log, dt_bias, norm = (
            weights[name] for name in ("convolution", "a_log", "dt_bias", "delta_norm")
        )
        self.net = DeltaNet(spec.shape, convolution, a_log, dt_bias, norm, spec.eps)

    def forward(self, stream: ResidualStream, batch: Batch, cache: Tensor) -> None:
        assert batch.state_slots
        projected = stream.project(self.input)
        projected = torch.cat((projected, stream.project(self.gates)), 1) if self.gates else projected
        mixed = self.ops.delta_net(projected, self.net, cache, batch.state_slots, batch.paged)
        stream.add(mixed, self.output, self.spec.split_bounds)
