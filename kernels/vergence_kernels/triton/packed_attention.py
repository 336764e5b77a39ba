"""Flash attention over packed sequences, non-causal.

A head of 72 or 80 is handled as 64 columns plus a rest of 16: padding it to 128 would waste 40% of the products.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..torch.packed_attention import Packing
from .launch import is_hopper_or_newer, power_of_two


@triton.jit
def _rows(
    base: tl.tensor, stride: int, length: int, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor_descriptor:
    """One head of one sequence. Reads past its edges give zeros, and writes there are dropped."""
    return tl.make_tensor_descriptor(base, [length, SIZE], [stride, 1], [ROWS, COLUMNS])


@triton.jit
def _weigh(scores: tl.tensor, peak: tl.tensor, scale: float) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax: the tile's weights, the factor for what came before, and the new peak."""
    raised = tl.maximum(peak, tl.max(scores, 1) * scale)
    return tl.exp2(scores * scale - raised[:, None]), tl.exp2(peak - raised), raised


@triton.jit
def _mix(mixed: tl.tensor, decay: tl.tensor, weights: tl.tensor, values: tl.tensor) -> tl.tensor:
    if values.dtype == tl.float32:  # summing each tile apart keeps float32's accuracy over long sequences
        return tl.fma(mixed, decay[:, None], tl.dot(weights, values, input_precision="ieee"))
    else:
        return tl.dot(weights.to(values.dtype), values, mixed * decay[:, None])


@triton.jit
def _packed_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    stride: int,
    out_stride: int,
    scale: float,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    first = tl.program_id(0) * QUERIES
    start = tl.load(starts + tl.program_id(2))
    length = tl.load(starts + tl.program_id(2) + 1) - start
    if first >= length:
        return
    head = tl.program_id(1) * SIZE
    origin = start.to(tl.int64) * stride + head
    row = first + tl.arange(0, QUERIES)[:, None]
    main = tl.arange(0, MAIN)[None, :]
    query = tl.load(q + origin + row.to(tl.int64) * stride + main, (row < length) & (main < SIZE), 0.0)
    keys = _rows(k + origin, stride, length, SIZE, KEYS, MAIN)
    values = _rows(v + origin, stride, length, SIZE, KEYS, MAIN)
    mixed = tl.zeros((QUERIES, MAIN), tl.float32)
    if REST:
        rest = MAIN + tl.arange(0, REST)[None, :]
        query_rest = tl.load(q + origin + row.to(tl.int64) * stride + rest, (row < length) & (rest < SIZE), 0.0)
        keys_rest = _rows(k + origin, stride, length, SIZE, KEYS, REST)
        values_rest = _rows(v + origin, stride, length, SIZE, KEYS, REST)
        mixed_rest = tl.zeros((QUERIES, REST), tl.float32)
    peak = tl.full((QUERIES,), float("-inf"), tl.float32)
    mass = tl.zeros((QUERIES,), tl.float32)

    whole = length // KEYS * KEYS
    for ragged in tl.static_range(2):  # only the last tile pays for a mask
        for at in tl.range(whole if ragged else 0, length if ragged else whole, KEYS, num_stages=1 if ragged else None):
            # All loads come first. Otherwise Triton 3.6 lets a narrow tile reuse a wide one's memory, and misreads it.
            key, value = keys.load([at, 0]), values.load([at, 0])
            if REST:
                key_rest, value_rest = keys_rest.load([at, MAIN]), values_rest.load([at, MAIN])
            scores = tl.dot(query, key.T, input_precision="ieee")
            if REST:
                scores = tl.dot(query_rest, key_rest.T, scores, input_precision="ieee")
            if ragged:
                scores = tl.where(at + tl.arange(0, KEYS)[None, :] < length, scores, float("-inf"))
            weights, decay, peak = _weigh(scores, peak, scale)
            mass = mass * decay + tl.sum(weights, 1)
            mixed = _mix(mixed, decay, weights, value)
            if REST:
                mixed_rest = _mix(mixed_rest, decay, weights, value_rest)

    target = out + (start + row).to(tl.int64) * out_stride + head
    tl.store(target + main, mixed / mass[:, None], (row < length) & (main < SIZE))
    if REST:
        tl.store(target + rest, mixed_rest / mass[:, None], (row < length) & (rest < SIZE))


def choose_tile(dtype: torch.dtype, device: torch.device) -> tuple[int, int, int, int]:
    """Queries, keys, warps and pipeline stages. They never follow the lengths, so an image's bits do not either."""
    if dtype == torch.float32:
        return 32, 32, 4, 2
    return (128, 64, 8, 3) if is_hopper_or_newer(device) else (128, 64, 4, 2)


def _scratch(size: int, alignment: int, stream: int | None) -> Tensor:
    """Memory in which a kernel builds its descriptors for the copy engine."""
    return torch.empty(size, dtype=torch.int8, device="cuda")


def packed_attention(q: Tensor, k: Tensor, v: Tensor, packing: Packing) -> Tensor:
    """`q`, `k` and `v` are views of one projection: they share their strides. The head size is a multiple of 8."""
    _, heads, size = q.shape
    main = max(16, 1 << (size.bit_length() - 1))
    rest = power_of_two(size - main) if size > main else 0
    queries, keys, warps, stages = choose_tile(q.dtype, q.device)
    out = q.new_empty(q.shape)
    triton.set_allocator(_scratch)
    _packed_attention[-(-max(packing.lengths) // queries), heads, len(packing.lengths)](
        *(q, k, v, out, packing.starts, q.stride(0), out.stride(0), math.log2(math.e) / math.sqrt(size)),
        *(size, main, rest, queries, keys),
        num_warps=warps,
        num_stages=stages,
    )
    return out
