"""Flash attention over the paged cache: causal for prefill, split-KV for decode.

Both cut the context into the same fixed segments, take a softmax of each with `_segment`, and fold the segments in
order with `_merge`. Prefill does that in one loop; decode spreads the segments over the GPU and folds afterwards.
The arithmetic is the same, so a token has the same bits either way.

A tile's rows are (token, head of the group) pairs, so a group's heads share one read of their keys and values.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..torch import paged_attention as twin
from ..torch.paged_attention import Grouping, PagedBatch
from .launch import await_inputs, multiprocessors, overlapped, power_of_two

FLOOR = tl.constexpr(twin.FLOOR)


@triton.jit
def _segment(
    query: tl.tensor,
    last_visible: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    start: int,
    length: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The peak score (base 2), the sum of the weights and the weighted sum of the values."""
    position = start + tl.arange(0, SEGMENT)
    slot = tl.load(blocks + position // BLOCK_SIZE, position < length, 0) * BLOCK_SIZE + position % BLOCK_SIZE
    column = tl.arange(0, query.shape[1])[None, :]
    where = slot.to(tl.int64)[:, None] * (KV_HEADS * SIZE) + column
    inside = (position < length)[:, None] & (column < SIZE)  # stale slots may hold another request's NaN
    key, value = tl.load(keys + where, inside, 0.0), tl.load(values + where, inside, 0.0)
    scores = tl.dot(query, key.T, input_precision="ieee") * scale
    scores = tl.where(position[None, :] <= last_visible[:, None], scores, float("-inf"))
    peak = tl.maximum(tl.max(scores, 1), FLOOR)
    weights = tl.exp2(scores - peak[:, None])
    return peak[:, None], tl.sum(weights, 1)[:, None], tl.dot(weights.to(value.dtype), value, input_precision="ieee")


@triton.jit
def _merge(
    peak: tl.tensor, mass: tl.tensor, mixed: tl.tensor, new_peak: tl.tensor, new_mass: tl.tensor, new_mixed: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    raised = tl.maximum(peak, new_peak)
    old, new = tl.exp2(peak - raised), tl.exp2(new_peak - raised)
    return raised, tl.fma(mass, old, new_mass * new), tl.fma(mixed, old, new_mixed * new)


@triton.jit(do_not_specialize=["first_sequence", "max_segments"])
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    stats: tl.tensor,
    table: tl.tensor,
    blocks: tl.tensor,
    first_sequence: int,
    max_segments: int,
    scale: float,
    Q_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_OFFSET: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    SEGMENT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """With `stats`, the decode half: axis 0 shares out segments and `out` takes each one's unmerged result."""
    kv_head, sequence = tl.program_id(1), first_sequence + tl.program_id(2)
    await_inputs(OVERLAP)
    extent = table + 4 * sequence
    first_row, queries, length = tl.load(extent), tl.load(extent + 1), tl.load(extent + 2)
    blocks += tl.load(extent + 3)
    keys += kv_head * SIZE
    values += kv_head * SIZE

    tile = 0 if stats is not None else tl.num_programs(0) - 1 - tl.program_id(0)  # the longest tiles start first
    pair = tile * ROWS + tl.arange(0, ROWS)
    token, head = pair // GROUP, kv_head * GROUP + pair % GROUP - GROUP_OFFSET
    real = ((token < queries) & (head >= 0) & (head < HEADS))[:, None]
    row = (first_row + token).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    query = tl.load(q + (row * Q_STRIDE + head * SIZE)[:, None] + column, real & (column < SIZE), 0.0)
    last_visible = length - queries + token

    if stats is not None:
        for index in range(tl.program_id(0), tl.cdiv(length, SEGMENT), tl.num_programs(0)):
            peak, mass, mixed = _segment(
                *(query, last_visible, keys, values, blocks, index * SEGMENT, length, scale),
                *(KV_HEADS, SIZE, BLOCK_SIZE, SEGMENT),
            )
            part = ((row * HEADS + head) * max_segments + index)[:, None]
            tl.store(stats + 2 * part, peak, real)
            tl.store(stats + 2 * part + 1, mass, real)
            tl.store(out + part * COLUMNS + column, mixed, real)
    elif tile * ROWS < queries * GROUP:
        peak = tl.full((ROWS, 1), FLOOR, tl.float32)
        mass = tl.zeros((ROWS, 1), tl.float32)
        mixed = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, tl.minimum(length, length - queries + tl.cdiv((tile + 1) * ROWS, GROUP)), SEGMENT):
            new_peak, new_mass, new_mixed = _segment(
                *(query, last_visible, keys, values, blocks, start, length, scale),
                *(KV_HEADS, SIZE, BLOCK_SIZE, SEGMENT),
            )
            peak, mass, mixed = _merge(peak, mass, mixed, new_peak, new_mass, new_mixed)
        tl.store(out + ((row * HEADS + head) * SIZE)[:, None] + column, mixed / mass, real & (column < SIZE))


@triton.jit(do_not_specialize=["max_segments"])
def _merge_segments(
    parts: tl.tensor,
    stats: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    max_segments: int,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    SEGMENT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    column = tl.arange(0, COLUMNS)
    peak = tl.full((COLUMNS,), FLOOR, tl.float32)
    mass = tl.zeros((COLUMNS,), tl.float32)
    mixed = tl.zeros((COLUMNS,), tl.float32)
    await_inputs(OVERLAP)
    segments = tl.cdiv(tl.load(table + 4 * tl.program_id(1) + 2), SEGMENT)
    for first in range(0, segments, 16):
        for step in tl.static_range(16):  # unrolled, so that the loads do not wait for one another
            part, real = head * max_segments + first + step, first + step < segments
            new_peak, new_mass = tl.load(stats + 2 * part, real, FLOOR), tl.load(stats + 2 * part + 1, real, 0.0)
            new_mixed = tl.load(parts + part * COLUMNS + column, real, 0.0)
            peak, mass, mixed = _merge(peak, mass, mixed, new_peak, new_mass, new_mixed)
    tl.store(out + head * SIZE + column, mixed / tl.where(segments > 0, mass, 1.0), column < SIZE)


def paged_attention(qkv: Tensor, heads: int, cache: Tensor, batch: PagedBatch, grouping: Grouping) -> Tensor:
    out = qkv.new_empty(len(qkv), heads, qkv.shape[2])
    if batch.decodes:
        decode(qkv, out, cache, batch, grouping)
    if batch.decodes < len(batch.extents):
        prefill(qkv, out, cache, batch, grouping)
    return out


def prefill(qkv: Tensor, out: Tensor, cache: Tensor, batch: PagedBatch, grouping: Grouping) -> None:
    """Fills the rows of `out` that belong to sequences with several queries."""
    settings = _settings(qkv, out, cache, batch, grouping)
    extents = batch.extents[batch.decodes :]
    tiles = -(-max(extent.queries for extent in extents) * grouping.size // settings["ROWS"])
    _attend[tiles, cache.shape[2], len(extents)](
        qkv, *cache, out, None, batch.table, batch.blocks, batch.decodes, 0, **settings
    )


def decode(qkv: Tensor, out: Tensor, cache: Tensor, batch: PagedBatch, grouping: Grouping) -> None:
    """Fills the rows of `out` that belong to sequences with one query."""
    settings = _settings(qkv, out, cache, batch, grouping)
    (_, heads, size), kv_heads = out.shape, cache.shape[2]
    columns, segment = settings["COLUMNS"], settings["SEGMENT"]
    segments = -(-batch.max_length // segment)
    parts = qkv.new_empty(batch.decodes, heads, segments, columns, dtype=torch.float32)
    stats = parts.new_empty(batch.decodes, heads, segments, 2)
    splits = min(segments, max(2, 2 * multiprocessors(qkv.device) // (batch.decodes * kv_heads)), 64)
    _attend[splits, kv_heads, batch.decodes](
        qkv, *cache, parts, stats, batch.table, batch.blocks, 0, segments, **settings
    )
    _merge_segments[heads, batch.decodes](
        *(parts, stats, out, batch.table, segments, size, columns, segment),
        enable_fp_fusion=False,
        **overlapped(qkv.device),
    )


def _settings(qkv: Tensor, out: Tensor, cache: Tensor, batch: PagedBatch, grouping: Grouping) -> dict[str, Any]:
    _, heads, size = out.shape
    # Decode keeps prefill's tile though most rows are empty: another tile would sum the weights in another order.
    rows = 16 if qkv.dtype == torch.float32 else 64
    return {
        "scale": math.log2(math.e) / math.sqrt(size),
        "Q_STRIDE": qkv.stride(0),
        "HEADS": heads,
        "KV_HEADS": cache.shape[2],
        "GROUP": grouping.size,
        "GROUP_OFFSET": grouping.offset,
        "SIZE": size,
        "COLUMNS": power_of_two(size),
        "BLOCK_SIZE": batch.block_size,
        "ROWS": max(rows, power_of_two(grouping.size)),
        "SEGMENT": twin.segment_length(qkv.dtype),
        "num_warps": 4,
        "num_stages": 1,
        "enable_fp_fusion": False,  # the compiler must not fuse differently in the three kernels
        **overlapped(qkv.device),
    }
