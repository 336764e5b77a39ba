"""The attention mixer: grouped queries over the paged KV cache."""

from dataclasses import dataclass

from torch import Tensor

from vergence_kernels.ops import Ops
from vergence_kernels.torch.paged_attention import Scope, decode_scratch_bytes
from vergence_kernels.torch.rotary import HeadNorm

from ..loading.weights import Table, Weights
from .heads import GroupedHeads, rows_of
from .names import LayerTables
from .parts import Batch, KVCacheSpec, SharedCacheSpec, StepSize
from .residual import ResidualStream

_FLOAT32_COPIES = 3  # of the queries, keys and values, in PyTorch's rotary
_MASK_BYTES = 1280  # for each query head of a group and token of the context, in PyTorch's attention


@dataclass(frozen=True)
class AttentionSpec(GroupedHeads):
    width: int
    qkv_bias: bool
    output_bias: bool
    head_norm_eps: float | None  # of an RMSNorm that queries and keys pass, head by head
    unit_offset: bool  # that norm multiplies by 1 + weight
    gated: bool  # each head's query is followed by a gate, whose sigmoid multiplies its result
    scope: Scope
    normed_values: bool = False  # they pass an RMSNorm without a weight
    values_from_keys: bool = False  # one matrix gives both
    reads_layer: int | None = None  # whose keys and values it takes, having none of its own

    @property
    def cache(self) -> KVCacheSpec | SharedCacheSpec:
        return self._kv if self.reads_layer is None else SharedCacheSpec(self.reads_layer)

    def table(self, layer: LayerTables) -> Table:
        names, size = layer.names, self.head_size
        q, kv = self.total_heads * size, self.total_kv_heads * size

        def rows(heads: range, offset: int = 0) -> range:
            return rows_of(heads, size, offset)

        shares = (self.heads, self.kv_heads, self.kv_heads)
        if names.qkv_by_group:
            qkv = [(names.qkv[0], q + 2 * kv, rows(heads)) for heads in self._heads_by_group()]
        elif len(names.qkv) == 1:
            qkv = [(names.qkv[0], q + 2 * kv, rows(*share)) for share in zip(shares, (0, q, q + kv), strict=True)]
        else:
            stored = (*names.qkv[:2], names.qkv[1]) if self.values_from_keys else names.qkv
            qkv = list(zip(stored, (q, kv, kv), map(rows, shares), strict=True))
        if self.gated:
            queries, gates = (
                [(names.qkv[0], 2 * q, rows(range(1), (2 * h + n) * size)) for h in self.heads] for n in (0, 1)
            )
            qkv = queries + qkv[1:] + gates
        has_keys = self.reads_layer is None
        table = layer.column_parallel("qkv", qkv if has_keys else qkv[:1], self.qkv_bias)
        if self.head_norm_eps is not None:
            for ours, theirs in zip(("query_norm", "key_norm"), names.head_norms[: 1 + has_keys], strict=False):
                table |= layer.norm(ours, theirs, size)
        return table | layer.row_parallel("attention_out", names.attention_out, q, rows(self.heads), self.output_bias)

    def working_bytes(self, step: StepSize) -> int:
        needed = step.tokens * 2 * self._qkv_columns * step.dtype.itemsize
        if step.fused:  # decode's partial sums: the graphs keep one set, and a mixed step needs another
            return needed + 2 * decode_scratch_bytes(step.requests, len(self.heads), self.head_size)
        gathered = 2 * self._kv.token_bytes(step.dtype) + _MASK_BYTES * self.grouping.size  # one sequence's context
        return needed + step.tokens * _FLOAT32_COPIES * 4 * self._qkv_columns + step.context * gathered

    def flop(self, tokens: int) -> int:
        columns, beyond = len(self.heads) * self.head_size, max(0, tokens - (self.scope.window or tokens))
        return 2 * tokens * self.width * (self._qkv_columns + columns) + 2 * (tokens**2 - beyond**2) * columns

    def build(self, weights: Weights, ops: Ops) -> "Attention":
        return Attention(self, weights, ops)

    @property
    def _kv(self) -> KVCacheSpec:
        return KVCacheSpec(len(self.kv_heads), self.head_size, self.scope.window)

    @property
    def _qkv_columns(self) -> int:
        kv_heads = len(self.kv_heads) if self.reads_layer is None else 0
        return ((1 + self.gated) * len(self.heads) + 2 * kv_heads) * self.head_size

    def _heads_by_group(self) -> list[range]:
        """Where this rank's queries, keys and values lie in a tensor that is stored group by group, in heads."""
        group, heads = self.grouping.size, self.heads
        queries = [
            range(max(heads.start, kv * group) + 2 * kv, min(heads.stop, (kv + 1) * group) + 2 * kv)
            for kv in self.kv_heads
        ]
        keys_then_values = [kv * (group + 2) + group + role for role in (0, 1) for kv in self.kv_heads]
        return queries + [range(head, head + 1) for head in keys_then_values]


class Attention:
    def __init__(self, spec: AttentionSpec, weights: Weights, ops: Ops) -> None:
        self.spec, self.ops = spec, ops
        self.qkv, self.output = weights.projection("qkv", ops), weights.projection("attention_out", ops)
        self.head_norm = None
        if spec.head_norm_eps is not None:
            scales = (of_queries := weights["query_norm.weight"]), weights.get("key_norm.weight", of_queries)
            self.head_norm = HeadNorm(*scales, spec.head_norm_eps, spec.unit_offset, spec.normed_values)

    def forward(self, stream: ResidualStream, batch: Batch, cache: Tensor) -> None:
        spec, ops, heads, gates = self.spec, self.ops, len(self.spec.heads), None
        batch = batch.windowed if spec.scope.window and batch.windowed else batch
        rotation = batch.cos_sin, cache if spec.reads_layer is None else None, batch.slot_mapping
        if (fused := stream.one_row(self.qkv)) and batch.cos_sin is not None and not (self.head_norm or spec.gated):
            qkv = fused.norm_project_rotate(stream.values, stream.norm, self.qkv.weight, self.qkv.bias, *rotation)
        else:
            qkv = stream.project(self.qkv).unflatten(1, (-1, spec.head_size))
            if spec.gated:
                qkv, gates = qkv[:, :-heads], qkv[:, -heads:].flatten(1)
            ops.rotate_and_cache(qkv, heads, *rotation, self.head_norm)
        mixed = ops.paged_attention(qkv, heads, cache, batch.paged, spec.grouping, spec.scope).flatten(1)
        stream.add(mixed if gates is None else ops.sigmoid_gate(mixed, gates), self.output, spec.split_bounds)
