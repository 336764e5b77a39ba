"""Flash attention over the paged cache: causal for prefill, split-KV for decode.

A tile's rows are (token, head of the group) pairs, so a group's heads share one read of their keys and values.

In the fixed order, each tile of keys gets a softmax of its own, and these are merged from the left. Prefill does that
in one loop; decode may spread the tiles over the GPU and merge afterwards (`split_kv.py`). The arithmetic is the same,
so a token has the same bits either way.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..torch.matmul import FEW_ROWS
from ..torch.paged_attention import CAUSAL, PARTIAL_RESULTS, Grouping, PagedBatch, Scope
from .launch import await_inputs, first_that_fits, gpu, overlapped, power_of_two
from .split_kv import FLOOR, common_peak, keys_of, locate, merge_parts, pass_over, share_of, store_result

_FEW_SEQUENCES = 8  # up to here each has many parts, and the time to merge them is what counts
_AT_ONCE = tl.constexpr(32)  # prompts


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


@triton.jit
def _scores(query: tl.tensor, key: tl.tensor) -> tl.tensor:
    if query.dtype == tl.float32 and query.shape[1] > 128:  # one by one, so many terms would lose float32's accuracy
        PIECES: tl.constexpr = query.shape[1] // 32
        queries = query.reshape(query.shape[0], PIECES, 32).permute(1, 0, 2)
        keys = key.reshape(key.shape[0], PIECES, 32).permute(1, 2, 0)
        scores = tl.sum(tl.dot(queries, keys, input_precision="ieee"), 0)
    else:
        scores = tl.dot(query, key.T, input_precision="ieee")
    return scores


@triton.jit
def _attend(
    query: tl.tensor,
    last_visible: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    start: int,
    stop: int,
    seen_by_all: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    FIXED_ORDER: tl.constexpr,
    each_tile: tl.tuple | None,
    first_visible: tl.tensor | None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Over the keys `start:stop`: the peak score (base 2), the sum of the weights and the weighted sum of values.

    `each_tile` says whether and where to store the same for every tile of keys, in the fixed order.
    `first_visible` is each query's first key, under a window. The first query's is the earliest.
    """
    if first_visible is not None:
        earliest = tl.min(first_visible)
    peak = tl.full((query.shape[0],), FLOOR, tl.float32)
    mass = tl.zeros((query.shape[0],), tl.float32)
    mixed = tl.zeros(query.shape, tl.float32)
    step, column = tl.arange(0, KEYS), tl.arange(0, query.shape[1])[None, :]
    block = tl.load(blocks + (start + step) // BLOCK_SIZE, start + step < stop, 0)
    for at in range(start, stop, KEYS):
        position = at + step
        slot = block * BLOCK_SIZE + position % BLOCK_SIZE
        # Read a turn early, which leaves all of the pipeline's stages to the keys and values.
        block = tl.load(blocks + (position + KEYS) // BLOCK_SIZE, position + KEYS < stop, 0)
        where = slot.to(tl.int64)[:, None] * (KV_HEADS * SIZE) + column
        inside = (position < stop)[:, None] & (column < SIZE)  # stale slots may hold another request's NaN
        if first_visible is not None:
            inside &= (position >= earliest)[:, None]
        key, value = tl.load(keys + where, inside, 0.0), tl.load(values + where, inside, 0.0)
        scores = _scores(query, key)
        if at + KEYS > seen_by_all:
            scores = tl.where(position[None, :] <= last_visible[:, None], scores, float("-inf"))
        if first_visible is not None:
            scores = tl.where(position[None, :] >= first_visible[:, None], scores, float("-inf"))
        own_peak = tl.maximum(tl.max(scores, 1) * scale, FLOOR)
        peak, old, new = common_peak(peak, own_peak)
        weights = tl.exp2(tl.fma(scores, scale, -(own_peak if FIXED_ORDER else peak)[:, None]))
        own_mass = tl.sum(weights, 1)
        if FIXED_ORDER:
            own_mixed = tl.dot(weights.to(value.dtype), value, input_precision="ieee")
            mass, mixed = tl.fma(mass, old, own_mass * new), tl.fma(mixed, old[:, None], own_mixed * new[:, None])
            if each_tile is not None:
                wanted, partial, stats, place, stride, real = each_tile
                if wanted:
                    store_result(
                        partial, stats, place + (at - start) // KEYS * stride, real, own_peak, own_mass, own_mixed
                    )
        else:
            mass, mixed = tl.fma(mass, old, own_mass), tl.dot(weights.to(value.dtype), value, mixed * old[:, None])
    return peak, mass, mixed


@triton.jit
def _find_tile(
    number: int, table: tl.tensor, sequences: int, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles of queries are numbered through the batch. Returns one's sequence, and its index in that."""
    sequence, first_tile, counted = 0, 0, 0
    for first in range(0, sequences, _AT_ONCE):
        some = first + tl.arange(0, _AT_ONCE)
        counts = tl.cdiv(tl.load(table + 4 * some + 1, some < sequences, 0) * GROUP, ROWS)
        sequence, first_tile, counted = pass_over(number, counts, sequence, first_tile, counted)
    return sequence, number - first_tile


@triton.jit(do_not_specialize=["first_sequence", "sequences"])
def _prefill(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    blocks: tl.tensor,
    ahead: tl.tensor,
    first_sequence: int,
    sequences: int,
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
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    FIXED_ORDER: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    kv_head, table = tl.program_id(0) % KV_HEADS, table + 4 * first_sequence
    sequence, index = _find_tile(tl.program_id(0) // KV_HEADS, table, sequences, GROUP, ROWS)
    extent = table + 4 * tl.minimum(sequence, sequences - 1)
    first_row, queries, length = tl.load(extent), tl.load(extent + 1), tl.load(extent + 2)
    blocks += tl.load(extent + 3)
    tile = tl.cdiv(queries * GROUP, ROWS) - 1 - index  # the longest tiles start first
    await_inputs(OVERLAP)
    if sequence >= sequences:
        return
    pair = tile * ROWS + tl.arange(0, ROWS)
    token, head = pair // GROUP, kv_head * GROUP + pair % GROUP - GROUP_OFFSET
    row, column = (first_row + token).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    real = ((token < queries) & (head >= 0) & (head < HEADS))[:, None] & (column < SIZE)
    query = tl.load(q + (row * Q_STRIDE + head * SIZE)[:, None] + column, real, 0.0)
    cached = length - queries
    first_query, last_visible = cached + tile * ROWS // GROUP, cached + token
    stop = tl.minimum(length, cached + tl.cdiv((tile + 1) * ROWS, GROUP))
    if ahead is not None:
        last_visible += tl.load(ahead + row, token < queries, 0)
        stop = tl.minimum(length, tl.max(last_visible) + 1)
    start = tl.maximum(first_query - WINDOW + 1, 0) // KEYS * KEYS if WINDOW else 0
    _, mass, mixed = _attend(
        *(query, last_visible, keys + kv_head * SIZE, values + kv_head * SIZE, blocks),
        *(start, stop, first_query, scale, KV_HEADS, SIZE, BLOCK_SIZE, KEYS, FIXED_ORDER),
        None,
        cached + token - WINDOW + 1 if WINDOW else None,
    )
    tl.store(out + ((row * HEADS + head) * SIZE)[:, None] + column, mixed / mass[:, None], real)


@triton.jit(do_not_specialize=["sequences", "spread", "room"])
def _decode(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    stats: tl.tensor,
    table: tl.tensor,
    blocks: tl.tensor,
    sequences: int,
    spread: int,
    room: int,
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
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    FIXED_ORDER: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    kv_head, part = tl.program_id(0), tl.program_id(1)
    share = share_of(table, sequences, spread, KEYS)
    sequence, index = locate(part, table, sequences, share, KEYS)
    if sequence >= sequences:
        return
    length, results = tl.load(table + 4 * sequence + 2), tl.minimum(share, room)
    blocks += tl.load(table + 4 * sequence + 3)
    start, stop = keys_of(index, length, share, results, KEYS, FIXED_ORDER)
    member, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    head = kv_head * GROUP + member - GROUP_OFFSET
    real = (member < GROUP) & (head >= 0) & (head < HEADS)
    place = part * results * HEADS + head
    await_inputs(OVERLAP)
    query = tl.load(q + sequence * Q_STRIDE + head[:, None] * SIZE + column, real[:, None] & (column < SIZE), 0.0)
    peak, mass, mixed = _attend(
        *(query, tl.full((ROWS,), length - 1, tl.int32), keys + kv_head * SIZE, values + kv_head * SIZE, blocks),
        *(start, stop, stop, scale, KV_HEADS, SIZE, BLOCK_SIZE, KEYS, FIXED_ORDER),
        (index > 0, partial, stats, place, HEADS, real),
        tl.full((ROWS,), length - WINDOW, tl.int32) if WINDOW else None,
    )
    if stop - start == length:
        mixed /= tl.where(length > 0, mass, 1.0)[:, None]
        tl.store(out + (sequence * HEADS + head)[:, None] * SIZE + column, mixed, real[:, None] & (column < SIZE))
    elif not FIXED_ORDER or index == 0:
        store_result(partial, stats, place + (results - 1) * HEADS, real, peak, mass, mixed)


@functools.cache
def choose_tile(decodes: int, fixed_order: bool, columns: int, dtype: torch.dtype, device: torch.device) -> Tile:
    """`decodes` is 0 for a prefill. Measured on Hopper GPUs."""
    if dtype == torch.float32:
        tiles = Tile(16, 64, 4, 1), Tile(16, 32, 4, 1), Tile(16, 16, 4, 1)
    elif columns > 256:  # 64 rows of such heads would not fit in the registers
        tiles = Tile(16 if decodes or fixed_order else 32, 32, 8, 2), Tile(16, 32, 8, 1), Tile(16, 16, 4, 1)
    elif fixed_order:  # decode keeps prefill's tile though most rows are empty: another would sum in another order
        tiles = Tile(64, 64, 4, 3), Tile(64, 64, 4, 2), Tile(64, 32, 4, 2)
    elif decodes == 1:  # its parts have a tile or so each, which leaves nothing to pipeline
        tiles = Tile(16, 64, 4, 1), Tile(16, 32, 4, 1), Tile(16, 16, 4, 1)
    elif decodes:  # until there are enough sequences to fill the GPU, shorter tiles spread them better
        first = Tile(16, 32 if decodes <= FEW_ROWS else 64, 2, 2) if columns <= 128 else Tile(16, 64, 4, 2)
        tiles = first, Tile(16, 32, 4, 2), Tile(16, 16, 4, 2)
    else:
        tiles = Tile(128, 64, 8, 3), Tile(128, 64, 8, 2), Tile(64, 32, 4, 2)
    tile = first_that_fits(device, {t: (t.rows + 2 * t.stages * t.keys) * columns * dtype.itemsize for t in tiles})
    # In decode, more programs at once hide latency better than more stages do.
    return tile._replace(stages=min(tile.stages, 2)) if decodes else tile


def paged_attention(
    qkv: Tensor,
    heads: int,
    cache: Tensor,
    batch: PagedBatch,
    grouping: Grouping,
    scope: Scope = CAUSAL,
    *,
    fixed_order: bool = False,
) -> Tensor:
    out = qkv.new_empty(len(qkv), heads, qkv.shape[2])
    if batch.decodes:
        decode(qkv, out, cache, batch, grouping, scope, fixed_order)
    if batch.decodes < len(batch.extents):
        _launch_prefill(qkv, out, cache, batch, grouping, scope, fixed_order)
    return out


fixed_order_attention = functools.partial(paged_attention, fixed_order=True)


def _launch_prefill(
    qkv: Tensor, out: Tensor, cache: Tensor, batch: PagedBatch, grouping: Grouping, scope: Scope, fixed_order: bool
) -> None:
    settings = _settings(qkv, out, cache, batch, grouping, scope, fixed_order, decoding=False)
    sequences = len(batch.extents) - batch.decodes
    tiles = len(qkv) * grouping.size // settings["ROWS"] + sequences  # however the rows are divided among them
    _prefill[(tiles * cache.shape[2],)](
        qkv,
        *cache,
        out,
        batch.table,
        batch.blocks,
        batch.ahead if scope.looks_ahead else None,
        batch.decodes,
        sequences,
        **settings,
    )


def decode(
    qkv: Tensor,
    out: Tensor,
    cache: Tensor,
    batch: PagedBatch,
    grouping: Grouping,
    scope: Scope,
    fixed_order: bool = False,
) -> None:
    """Fills the rows of `out` that belong to sequences with one query."""
    settings = _settings(qkv, out, cache, batch, grouping, scope, fixed_order, decoding=True)
    (_, heads, size), kv_heads, columns = out.shape, cache.shape[2], settings["COLUMNS"]
    sequences, fixed_order = batch.decodes, settings["FIXED_ORDER"]
    resident = (2 if fixed_order else 4) * gpu(qkv.device).multiprocessors
    spread = max(1, min(resident // kv_heads, 128 * sequences, PARTIAL_RESULTS))
    parts = spread + sequences
    room = max(1, PARTIAL_RESULTS // parts) if fixed_order else 1
    partial = qkv.new_empty(parts * room, heads, columns, dtype=torch.float32)
    stats = partial.new_empty(parts * room, heads, 2)
    _decode[kv_heads, parts](
        qkv, *cache, out, partial, stats, batch.table, batch.blocks, sequences, spread, room, **settings
    )
    few = sequences <= _FEW_SEQUENCES and not fixed_order
    merge_parts[heads, sequences](
        *(partial, stats, out, batch.table, spread, room, size, columns, settings["KEYS"], fixed_order),
        RESULTS=(32 if few else 16 if fixed_order else 8) // max(1, columns // 256),
        RUN_AHEAD=few,
        num_warps=4 if few else 1,
        maxnreg=128,  # left to itself, ptxas saves registers by making each load wait for the one before
        enable_fp_fusion=False,
        **overlapped(qkv.device),
    )


def _settings(
    qkv: Tensor,
    out: Tensor,
    cache: Tensor,
    batch: PagedBatch,
    grouping: Grouping,
    scope: Scope,
    fixed_order: bool,
    decoding: bool,
) -> dict[str, Any]:
    _, heads, size = out.shape
    fixed_order |= qkv.dtype == torch.float32  # summing each tile apart keeps float32's accuracy in long contexts
    tile = choose_tile(batch.decodes if decoding else 0, fixed_order, power_of_two(size), qkv.dtype, qkv.device)
    return {
        "scale": math.log2(math.e) * scope.scale if scope.scale else math.log2(math.e) / math.sqrt(size),
        "Q_STRIDE": qkv.stride(0),
        "HEADS": heads,
        "KV_HEADS": cache.shape[2],
        "GROUP": grouping.size,
        "GROUP_OFFSET": grouping.offset,
        "SIZE": size,
        "COLUMNS": power_of_two(size),
        "BLOCK_SIZE": batch.block_size,
        "ROWS": max(tile.rows, power_of_two(grouping.size)),
        "KEYS": tile.keys,
        "WINDOW": scope.window,
        "FIXED_ORDER": fixed_order,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "enable_fp_fusion": False,  # the compiler must not fuse differently in the three kernels
        **overlapped(qkv.device),
    }
