"""The description of a decoder: its shape, what a checkpoint calls its tensors, and each rank's share."""

import math
from dataclasses import dataclass
from itertools import pairwise

from vergence_kernels.torch.activation import Activation
from vergence_kernels.torch.paged_attention import Grouping

from ...errors import SetupError
from ..loading.awq import Awq
from ..loading.weights import Source, Table, whole

K_SPLITS = 4  # of every sum that ranks share; see vergence_kernels.matmul


@dataclass(frozen=True)
class DecoderSpec:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    vocabulary: int
    context: int
    activation: Activation
    eps: float
    tied: bool
    gated: bool = True
    centered_norm: bool = False  # LayerNorm with a bias, not RMSNorm
    qkv_bias: bool = False
    other_biases: bool = False
    rope_theta: float | None = None  # None: learned positions
    rope_sections: tuple[int, ...] = ()  # M-RoPE: how many frequencies follow each axis
    rope_interleaved: bool = False  # the axes take turns, instead of each having one stretch of frequencies
    head_norm: bool = False  # queries and keys pass an RMSNorm, head by head
    embedding_scale: float = 1.0
    branch_scale: float = 1.0
    logit_scale: float = 1.0
    spare_rows: int = 0  # stored in the embedding and the head beyond `vocabulary`, and never used
    awq: Awq | None = None  # how the layers' matrices are quantized

    @property
    def axes(self) -> int:
        return len(self.rope_sections) or 1


@dataclass(frozen=True)
class DecoderNames:
    """The defaults are Llama's. Names from `attention_norm` on are inside a layer."""

    body: str
    head: str = "lm_head"
    embedding: str = "embed_tokens"
    positions: str = ""
    final_norm: str = "norm"
    layers: str = "layers"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one fused tensor
    qkv_by_group: bool = False  # the fused tensor holds, for each KV head in turn, its queries, its key and its value
    head_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"
    transposed: bool = False  # a layer's matrices are stored [inputs, outputs]


@dataclass(frozen=True)
class Shard:
    """One rank's share. Ranks whose query heads read the same KV head each hold a copy of it."""

    heads: range
    kv_heads: range
    grouping: Grouping
    mlp: range
    vocabulary: range
    vocabulary_stride: int  # the last rank's share is padded to this for the gather
    attention_bounds: tuple[int, ...]  # of the leaves, from the start of this rank's columns
    mlp_bounds: tuple[int, ...]


def shard(spec: DecoderSpec, rank: int, ranks: int, deterministic: bool) -> Shard:
    if ranks > spec.heads:
        raise SetupError(f"--tp {ranks} is more than the model's {spec.heads} attention heads. Lower it.")
    if deterministic and ranks > K_SPLITS:
        raise SetupError(
            f"--deterministic cuts each sum into {K_SPLITS} fixed parts, which {ranks} ranks cannot share. "
            f"Use --tp {K_SPLITS} or less, or drop the flag."
        )
    head_bounds, mlp_bounds = (
        [edge * unit for edge in _split_bounds(size // unit, rank, ranks, deterministic)]
        for size, unit in zip((spec.heads, spec.mlp_width), _units(spec, ranks), strict=True)
    )
    heads, group = range(head_bounds[0], head_bounds[-1]), spec.heads // spec.kv_heads
    stride = spec.vocabulary if ranks == 1 else -(-spec.vocabulary // (16 * ranks)) * 16
    if stride * (ranks - 1) >= spec.vocabulary:
        raise SetupError(f"--tp {ranks} is too many for a vocabulary of {spec.vocabulary} tokens. Lower it.")
    return Shard(
        heads=heads,
        kv_heads=range(heads.start // group, -(-heads.stop // group)),
        grouping=Grouping(group, heads.start % group),
        mlp=range(mlp_bounds[0], mlp_bounds[-1]),
        vocabulary=range(rank * stride, min((rank + 1) * stride, spec.vocabulary)),
        vocabulary_stride=stride,
        attention_bounds=tuple((edge - heads.start) * spec.head_size for edge in head_bounds),
        mlp_bounds=tuple(edge - mlp_bounds[0] for edge in mlp_bounds),
    )


def _units(spec: DecoderSpec, ranks: int) -> tuple[int, int]:
    """How many heads, and how many of the MLP's columns, stay together."""
    if spec.awq is None:  # aligned for the kernels, where the width is made of enough such pieces
        fitting = (n for n in (128, 16, 4) if spec.mlp_width % n == 0 and spec.mlp_width >= n * max(8, ranks))
        return 1, next(fitting, 1)
    group = spec.awq.group_size
    heads = group // math.gcd(group, spec.head_size)
    if ranks > (most := min(spec.heads // heads, spec.mlp_width // group)):
        raise SetupError(f"--tp {ranks} would split a quantization group of {group} columns. Use --tp {most} or less.")
    return heads, group


def _cut(start: int, stop: int, parts: int) -> list[int]:
    return [start - (-(stop - start) * part // parts) for part in range(parts + 1)]


def _split_bounds(units: int, rank: int, ranks: int, deterministic: bool) -> list[int]:
    """The edges of one rank's leaves. Every rank gets the same number, if need be by adding empty ones."""
    if not deterministic:
        start, stop = _cut(0, units, ranks)[rank : rank + 2]
        return _cut(start, stop, max(1, K_SPLITS // ranks))
    split_bounds = _cut(0, units, min(K_SPLITS, units))
    shares = list(pairwise(_cut(0, len(split_bounds) - 1, ranks)))
    first, last = shares[rank]
    most = max(stop - start for start, stop in shares)
    return split_bounds[first : last + 1] + [split_bounds[last]] * (most - (last - first))


def _heads_by_group(spec: DecoderSpec, part: Shard) -> list[range]:
    """Where a rank's queries, keys and values lie in a tensor that is stored group by group, counted in heads."""
    group = spec.heads // spec.kv_heads
    queries = [
        range(max(part.heads.start, kv * group) + 2 * kv, min(part.heads.stop, (kv + 1) * group) + 2 * kv)
        for kv in part.kv_heads
    ]
    keys_then_values = [kv * (group + 2) + group + role for role in (0, 1) for kv in part.kv_heads]
    return queries + [range(head, head + 1) for head in keys_then_values]


def decoder_table(spec: DecoderSpec, names: DecoderNames, part: Shard) -> Table:
    def norm(ours: str, theirs: str) -> Table:
        return whole(ours, theirs, (spec.width,), bias=spec.centered_norm)

    def by_vocabulary(theirs: str) -> list[Source]:
        return [Source(f"{theirs}.weight", (spec.vocabulary + spec.spare_rows, spec.width), rows=part.vocabulary)]

    def matrix(theirs: str, shape: tuple[int, int], rows: range | None, columns: range | None) -> Source:
        return Source(f"{theirs}.weight", shape[::-1] if names.transposed else shape, rows, columns, names.transposed)

    def matrices(ours: str, sources: list[Source]) -> Table:
        return spec.awq.entries(ours, sources) if spec.awq else {f"{ours}.weight": sources}

    def by_output(ours: str, pieces: list[tuple[str, int, range]], bias: bool) -> Table:
        table = matrices(ours, [matrix(name, (size, spec.width), rows, None) for name, size, rows in pieces])
        biases = [Source(f"{name}.bias", (size,), rows) for name, size, rows in pieces]
        return table | {f"{ours}.bias": biases} if bias else table

    def by_input(ours: str, theirs: str, size: int, columns: range) -> Table:
        table = matrices(ours, [matrix(theirs, (spec.width, size), None, columns)])
        return table | {f"{ours}.bias": [Source(f"{theirs}.bias", (spec.width,))]} if spec.other_biases else table

    def columns_of(heads: range, offset: int = 0) -> range:
        return range(offset + heads.start * spec.head_size, offset + heads.stop * spec.head_size)

    q, kv = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    shares = (part.heads, part.kv_heads, part.kv_heads)
    if names.qkv_by_group:
        qkv = [(names.qkv[0], q + 2 * kv, columns_of(heads)) for heads in _heads_by_group(spec, part)]
    elif len(names.qkv) == 1:
        qkv = [(names.qkv[0], q + 2 * kv, columns_of(*share)) for share in zip(shares, (0, q, q + kv), strict=True)]
    else:
        qkv = list(zip(names.qkv, (q, kv, kv), map(columns_of, shares), strict=True))

    table = {"embedding": by_vocabulary(names.body + names.embedding)}
    if spec.rope_theta is None:
        table |= whole("positions", names.body + names.positions, (spec.context, spec.width), bias=False)
    for index in range(spec.layers):
        layer = f"{names.body}{names.layers}.{index}."
        table |= norm(f"{index}.attention_norm", layer + names.attention_norm)
        table |= by_output(f"{index}.qkv", [(layer + name, size, rows) for name, size, rows in qkv], spec.qkv_bias)
        for ours, theirs in zip(("query_norm", "key_norm"), names.head_norms * spec.head_norm, strict=False):
            table |= whole(f"{index}.{ours}", layer + theirs, (spec.head_size,), bias=False)
        table |= by_input(f"{index}.attention_out", layer + names.attention_out, q, columns_of(part.heads))
        table |= norm(f"{index}.mlp_norm", layer + names.mlp_norm)
        mlp_in = [(layer + name, spec.mlp_width, part.mlp) for name in names.mlp_in]
        table |= by_output(f"{index}.mlp_in", mlp_in, spec.other_biases)
        table |= by_input(f"{index}.mlp_out", layer + names.mlp_out, spec.mlp_width, part.mlp)
    table |= norm("final_norm", names.body + names.final_norm)
    return table if spec.tied else table | {"head": by_vocabulary(names.head)}
