"""The attention mixer: grouped queries over the paged KV cache."""

import functools
import math
from dataclasses import dataclass

from torch import Tensor

from vergence_kernels.ops import Ops
from vergence_kernels.torch.paged_attention import Grouping, decode_scratch_bytes
from vergence_kernels.torch.rotary import HeadNorm

from ...errors import SetupError
from ..loading.weights import Table, Weights
from .names import LayerTables
from .parts import Batch, KVCacheSpec, Placement, StepSize
from .residual import Branch, ResidualStream

_FLOAT32_COPIES = 3  # of the queries, keys and values, in PyTorch's rotary
_MASK_BYTES = 1280  # for each query head of a group and token of the context, in PyTorch's attention


@dataclass(frozen=True)
class AttentionSpec:
    """Ranks whose query heads read the same KV head each hold a copy of it."""

    width: int
    total_heads: int
    total_kv_heads: int
    head_size: int
    qkv_bias: bool
    output_bias: bool
    head_norm_eps: float | None  # of an RMSNorm that queries and keys pass, head by head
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
        return range(self.heads.start // self._group, -(-self.heads.stop // self._group))

    @functools.cached_property
    def grouping(self) -> Grouping:
        return Grouping(self._group, self.heads.start % self._group)

    @functools.cached_property
    def split_bounds(self) -> tuple[int, ...]:
        return tuple((head - self.heads.start) * self.head_size for head in self._head_bounds)

    @property
    def cache(self) -> KVCacheSpec:
        return KVCacheSpec(len(self.kv_heads), self.head_size)

    def table(self, layer: LayerTables) -> Table:
        names, size = layer.names, self.head_size
        q, kv = self.total_heads * size, self.total_kv_heads * size

        def rows(heads: range, offset: int = 0) -> range:
            return range(offset + heads.start * size, offset + heads.stop * size)

        shares = (self.heads, self.kv_heads, self.kv_heads)
        if names.qkv_by_group:
            qkv = [(names.qkv[0], q + 2 * kv, rows(heads)) for heads in self._heads_by_group()]
        elif len(names.qkv) == 1:
            qkv = [(names.qkv[0], q + 2 * kv, rows(*share)) for share in zip(shares, (0, q, q + kv), strict=True)]
        else:
            qkv = list(zip(names.qkv, (q, kv, kv), map(rows, shares), strict=True))
        table = layer.column_parallel("qkv", qkv, self.qkv_bias)
        if self.head_norm_eps is not None:
            for ours, theirs in zip(("query_norm", "key_norm"), names.head_norms, strict=True):
                table |= layer.norm(ours, theirs, size)
        return table | layer.row_parallel("attention_out", names.attention_out, q, rows(self.heads), self.output_bias)

    def working_bytes(self, step: StepSize) -> int:
        needed = step.tokens * 2 * self._qkv_columns * step.dtype.itemsize
        if step.fused:  # decode's partial sums: the graphs keep one set, and a mixed step needs another
            return needed + 2 * decode_scratch_bytes(step.requests, len(self.heads), self.head_size)
        gathered = 2 * self.cache.token_bytes(step.dtype) + _MASK_BYTES * self._group  # one sequence's context
        return needed + step.tokens * _FLOAT32_COPIES * 4 * self._qkv_columns + step.context * gathered

    def flop(self, tokens: int) -> int:
        columns = len(self.heads) * self.head_size
        return 2 * tokens * self.width * (self._qkv_columns + columns) + 2 * tokens**2 * columns

    def build(self, weights: Weights, ops: Ops) -> "Attention":
        return Attention(self, weights, ops)

    @property
    def _group(self) -> int:
        return self.total_heads // self.total_kv_heads

    @property
    def _qkv_columns(self) -> int:
        return (len(self.heads) + 2 * len(self.kv_heads)) * self.head_size

    @property
    def _heads_together(self) -> int:
        return self.column_group // math.gcd(self.column_group, self.head_size)

    @functools.cached_property
    def _head_bounds(self) -> list[int]:
        return [bound * self._heads_together for bound in self.placement.split_bounds(self.most_ranks)]

    def _heads_by_group(self) -> list[range]:
        """Where this rank's queries, keys and values lie in a tensor that is stored group by group, in heads."""
        group, heads = self._group, self.heads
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
            self.head_norm = HeadNorm(weights["query_norm.weight"], weights["key_norm.weight"], spec.head_norm_eps)

    def forward(self, stream: ResidualStream, batch: Batch, cache: Tensor) -> Branch:
        spec = self.spec
        qkv = stream.project_qkv(self.qkv, self.head_norm, batch.cos_sin, cache, batch.slot_mapping)
        mixed = self.ops.paged_attention(qkv, len(spec.heads), cache, batch.paged, spec.grouping)
        return Branch(mixed.flatten(1), self.output, spec.split_bounds)
