"""The gated delta net for prefills, a chunk of tokens at a time on tensor cores (Yang, Kautz and Hatamizadeh, 2024).

Let S be a head's matrix before a chunk, g the sums of the log-decays within it, b the write strengths and
D[i, j] = exp(g[i] - g[j]) for j <= i. What the chunk's tokens write, and what they read, is then

    changes = inverse(I + strictly lower(b K K' D)) b (V - exp(g) K S)
    reads   = exp(g) Q S + (Q K' D) changes

`_prepare` makes the two square factors for all chunks at once, since neither depends on S. Only `_scan` goes in order.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..torch.delta_net import CHUNK, DeltaNet, StateSlots
from ..torch.paged_attention import PagedBatch
from .activation import apply_activation
from .delta_heads import CONTINUED, LENGTH_EPS, decay_and_strength, first_channels, head_settings, launch
from .launch import await_inputs, first_that_fits, power_of_two

_ROWS = 16  # for one program of the steps that go row by row
_SEARCHED = tl.constexpr(512)  # rows at once, for the next target


class Tile(NamedTuple):
    values: int  # columns of a head's matrix, for one program of the scan
    warps: int
    stages: int


@triton.jit(do_not_specialize=["first_row", "rows"])
def _convolve(
    projected: tl.tensor,
    convolution: tl.tensor,
    states: tl.tensor,
    sources: tl.tensor,
    mixed: tl.tensor,
    first_row: int,
    rows: int,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_OFFSET: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_STATE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Some rows of one query, key or value head. Queries and keys get unit length."""
    row = (first_row + tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    head, index = tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    part = tl.minimum(head // KEY_HEADS, 2)
    value_head = tl.where(part == 2, head - 2 * KEY_HEADS, tl.maximum(head % KEY_HEADS * GROUP - GROUP_OFFSET, 0))
    channel = tl.where(part == 2, 2 * KEY_HEADS * KEY_SIZE + value_head * VALUE_SIZE, head * KEY_SIZE) + index
    inside = index < tl.where(part == 2, VALUE_SIZE, KEY_SIZE)
    kept = states + value_head * HEAD_STATE + KEY_SIZE * VALUE_SIZE + part * KEY_SIZE + index
    source = tl.load(sources + row, row < rows, -1)
    age = tl.full(source.shape, TAPS - 1, tl.int32)
    await_inputs(OVERLAP)
    total = tl.load(projected + row * WIDTH + channel, (row < rows) & inside, 0.0).to(tl.float32)
    total *= tl.load(convolution + channel * TAPS + TAPS - 1, inside, 0.0).to(tl.float32)
    for back in tl.static_range(1, TAPS):  # through the sequence's rows, and from its first one on into its state
        in_batch = source == CONTINUED
        age -= tl.where(in_batch, 0, 1)
        place = source.to(tl.int64) * SLOT_STRIDE + age * (2 * KEY_SIZE + VALUE_SIZE)
        x = tl.load(projected + (row - back) * WIDTH + channel, in_batch & inside, 0.0).to(tl.float32)
        x += tl.load(kept + place, (source >= 0) & inside, 0.0)
        total += x * tl.load(convolution + channel * TAPS + TAPS - 1 - back, inside, 0.0).to(tl.float32)
        source = tl.where(in_batch, tl.load(sources + row - back, in_batch, 0), source)
    y = apply_activation(total, "silu")
    y *= tl.where(part == 2, 1.0, tl.rsqrt(tl.sum(y * y, 1) + LENGTH_EPS))[:, None]
    tl.store(mixed + row * CHANNELS + channel, y, (row < rows) & inside)


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """Of I + `lower`, by doubling the diagonal blocks whose inverses are known.

    No entry of either matrix exceeds 1, so float16 serves, with three more bits than bfloat16.
    """
    index = tl.arange(0, lower.shape[0])
    apart = index[:, None] ^ index[None, :]  # its highest bit is the size of the largest blocks that keep two apart
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0)).to(tl.float16)
    halves, size = lower.to(tl.float16), 2
    while size < lower.shape[0]:
        corners = tl.where((apart >= size) & (apart < 2 * size), halves, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners).to(tl.float16), inverse).to(tl.float16)
        size *= 2
    return inverse


@triton.jit(do_not_specialize=["first_sequence"])
def _prepare(
    projected: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    mixed: tl.tensor,
    factors: tl.tensor,
    log_decays: tl.tensor,
    table: tl.tensor,
    first_sequence: int,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_OFFSET: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head, start, extent = tl.program_id(0), tl.program_id(1) * CHUNK, table + 4 * (first_sequence + tl.program_id(2))
    first_row, tokens = tl.load(extent), tl.load(extent + 1)
    await_inputs(OVERLAP)
    if start >= tokens:
        return
    step, in_key = tl.arange(0, CHUNK), tl.arange(0, KEY_BLOCK)[None, :]
    row, real = (first_row + start + step).to(tl.int64), start + step < tokens
    first_query, first_key, _ = first_channels(head, KEY_HEADS, GROUP, GROUP_OFFSET, KEY_SIZE, VALUE_SIZE)
    here, is_key = mixed + row[:, None] * CHANNELS + in_key, real[:, None] & (in_key < KEY_SIZE)
    queries, keys = tl.load(here + first_query, is_key, 0.0), tl.load(here + first_key, is_key, 0.0)
    rate, bias = tl.load(a_log + head), tl.load(dt_bias + head)
    log_decay, strength = decay_and_strength(projected + row * WIDTH, real, head, rate, bias, HEADS, WIDTH)
    # A decay this strong leaves nothing. A stronger one would only cost the sums their accuracy.
    summed = tl.cumsum(tl.maximum(log_decay, -32.0))
    tl.store(log_decays + row * HEADS + head, summed, real)
    decays = tl.exp(tl.where(step[:, None] >= step[None, :], summed[:, None] - summed[None, :], float("-inf")))
    square = factors + (row[:, None] * HEADS + head) * (2 * CHUNK) + step[None, :]
    tl.store(square + CHUNK, tl.dot(queries, keys.T) * decays, real[:, None])
    inverse = _invert(tl.dot(keys, keys.T) * decays * strength[:, None])
    tl.store(square, inverse.to(tl.float32) * strength[None, :], real[:, None])


@triton.jit
def _next_stop(targets: tl.tensor, start: int, tokens: int) -> tl.tensor:
    """Just past the first row from `start` on that has a target, or else the sequence's end."""
    stop = tokens
    while start < stop:
        token = start + tl.arange(0, _SEARCHED)
        stop = tl.min(tl.where(tl.load(targets + token, token < tokens, -1) >= 0, token + 1, tokens))
        start += _SEARCHED
    return stop


@triton.jit
def _keep_inputs(
    projected: tl.tensor,
    tokens: int,
    old: tl.tensor,
    has_old: tl.tensor,
    new: tl.tensor,
    firsts: tl.tuple,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Stores a head's last inputs of the convolution at `new`. Before the first of `tokens` come those at `old`."""
    HEAD_CHANNELS: tl.constexpr = 2 * KEY_SIZE + VALUE_SIZE
    kept = tl.arange(0, BLOCK)
    later = tl.where(kept < 2 * KEY_SIZE, firsts[1] - KEY_SIZE, firsts[2] - 2 * KEY_SIZE)
    channel, inside = tl.where(kept < KEY_SIZE, firsts[0], later) + kept, kept < HEAD_CHANNELS
    for age in tl.static_range(TAPS - 1):
        token = tokens - (TAPS - 1) + age
        x = tl.load(projected + token.to(tl.int64) * WIDTH + channel, inside & (token >= 0), 0.0).to(tl.float32)
        x += tl.load(old + (tokens + age) * HEAD_CHANNELS + kept, inside & (token < 0) & has_old, 0.0)
        tl.debug_barrier()  # `new` may be `old`
        tl.store(new + age * HEAD_CHANNELS + kept, x, inside)


@triton.jit(do_not_specialize=["first_sequence"])
def _scan(
    projected: tl.tensor,
    mixed: tl.tensor,
    factors: tl.tensor,
    log_decays: tl.tensor,
    states: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    first_sequence: int,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_OFFSET: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_STATE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    VALUES: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Some columns of one head's matrix, through a sequence. A chunk is cut short at a target, and then done again."""
    head, extent = tl.program_id(1), table + 4 * (first_sequence + tl.program_id(2))
    first_row, tokens = tl.load(extent).to(tl.int64), tl.load(extent + 1)
    await_inputs(OVERLAP)
    if tokens == 0:
        return
    step, in_key = tl.arange(0, CHUNK), tl.arange(0, KEY_BLOCK)
    in_value = (tl.program_id(0) * VALUES + tl.arange(0, VALUES))[None, :]
    cell, is_cell = in_key[:, None] * VALUE_SIZE + in_value, (in_key[:, None] < KEY_SIZE) & (in_value < VALUE_SIZE)
    firsts = first_channels(head, KEY_HEADS, GROUP, GROUP_OFFSET, KEY_SIZE, VALUE_SIZE)
    states += head * HEAD_STATE
    mixed += first_row * CHANNELS
    factors += (first_row * HEADS + head) * (2 * CHUNK)
    log_decays += first_row * HEADS + head
    out += (first_row * HEADS + head) * VALUE_SIZE
    source = tl.load(sources + first_row)
    state = states + source.to(tl.int64) * SLOT_STRIDE
    matrix = tl.load(state + cell, is_cell & (source >= 0), 0.0)
    dtype: tl.constexpr = mixed.dtype.element_ty
    start, stop = 0, 0
    while stop < tokens:
        stop, before_last = _next_stop(targets + first_row, stop, tokens), matrix
        for at in range(start, stop, CHUNK):
            token = (at + step)[:, None]
            is_key, is_value = (token < stop) & (in_key[None, :] < KEY_SIZE), (token < stop) & (in_value < VALUE_SIZE)
            queries = tl.load(mixed + firsts[0] + (token * CHANNELS + in_key[None, :]), is_key, 0.0)
            keys = tl.load(mixed + firsts[1] + (token * CHANNELS + in_key[None, :]), is_key, 0.0)
            values = tl.load(mixed + firsts[2] + (token * CHANNELS + in_value), is_value, 0.0)
            square = factors + (token * (HEADS * 2 * CHUNK) + step[None, :])
            inverse, scores = tl.load(square, token < stop, 0.0), tl.load(square + CHUNK, token < stop, 0.0)
            summed = tl.load(log_decays + (at + step) * HEADS, at + step < stop, 0.0)[:, None]
            whole = tl.load(log_decays + (tl.minimum(at + CHUNK, stop) - 1) * HEADS)

            # Not a plain assignment, which Triton would take for no change, and not carry out of the loop.
            before_last = tl.where(at + CHUNK >= stop, matrix, before_last)
            rounded, decays = matrix.to(dtype), tl.exp(summed)
            changes = tl.dot(inverse, (values.to(tl.float32) - tl.dot(keys, rounded) * decays).to(dtype))
            reads = tl.dot(scores, changes.to(dtype), tl.dot(queries, rounded) * decays)
            tl.store(out + (token * (HEADS * VALUE_SIZE) + in_value), reads, is_value)
            matrix = tl.dot(keys.T, (changes * tl.exp(whole - summed)).to(dtype), matrix * tl.exp(whole))
        start, target = (stop - 1) // CHUNK * CHUNK, tl.load(targets + first_row + stop - 1)
        if target >= 0:
            saved = states + target.to(tl.int64) * SLOT_STRIDE
            tl.store(saved + cell, matrix, is_cell)
            if tl.program_id(0) == 0:
                _keep_inputs(
                    *(projected + first_row * WIDTH, stop, state + KEY_SIZE * VALUE_SIZE, source >= 0),
                    *(saved + KEY_SIZE * VALUE_SIZE, firsts, KEY_SIZE, VALUE_SIZE, TAPS, WIDTH, HEAD_BLOCK),
                )
        matrix = before_last


@triton.jit(do_not_specialize=["first_row", "rows"])
def _gated_norm(
    projected: tl.tensor,
    norm_weight: tl.tensor,
    out: tl.tensor,
    first_row: int,
    rows: int,
    eps: float,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = (first_row + tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    in_value = tl.arange(0, VALUE_BLOCK)[None, :]
    column, inside = tl.program_id(1) * VALUE_SIZE + in_value, (row < rows) & (in_value < VALUE_SIZE)
    gains = tl.load(norm_weight + in_value, in_value < VALUE_SIZE, 0.0).to(tl.float32)
    await_inputs(OVERLAP)
    read = tl.load(out + row * (HEADS * VALUE_SIZE) + column, inside, 0.0).to(tl.float32)
    gate = tl.load(projected + row * WIDTH + CHANNELS + column, inside, 0.0).to(tl.float32)
    read *= tl.rsqrt(tl.sum(read * read, 1) / VALUE_SIZE + eps)[:, None] * gains * apply_activation(gate, "silu")
    tl.store(out + row * (HEADS * VALUE_SIZE) + column, read, inside)


@functools.cache
def choose_tile(key_size: int, device: torch.device) -> Tile:
    stage = 2 * CHUNK * (2 * power_of_two(key_size) + 2 * CHUNK + 32)
    return first_that_fits(device, {Tile(32, 4, stages): (stages + 1) * stage for stages in (2, 1)})


def launch_chunks(
    projected: Tensor, net: DeltaNet, states: Tensor, slots: StateSlots, batch: PagedBatch, out: Tensor
) -> None:
    """Fills the rows of `out` that belong to sequences with several tokens."""
    shape, rows, first, extents = net.shape, len(out), batch.decodes, batch.extents[batch.decodes :]
    settings, heads, tile = head_settings(shape, states), shape.value_heads, choose_tile(shape.key_size, out.device)
    mixed, factors = out.new_empty(rows, settings["CHANNELS"]), out.new_empty(rows, heads, 2, CHUNK)
    log_decays = states.new_empty(rows, heads)
    row_tiles, chunks = -(-(rows - first) // _ROWS), -(-max(extent.queries for extent in extents) // CHUNK)
    launch(
        *(_convolve, (row_tiles, 2 * shape.key_heads + heads), settings),
        *(projected, net.convolution, states, slots.sources, mixed, first, rows),
        ROWS=_ROWS,
        BLOCK=power_of_two(max(shape.key_size, shape.value_size)),
    )
    launch(
        *(_prepare, (heads, chunks, len(extents)), settings),
        *(projected, net.a_log, net.dt_bias, mixed, factors, log_decays, batch.table, first),
    )
    launch(
        *(_scan, (-(-shape.value_size // tile.values), heads, len(extents)), settings),
        *(projected, mixed, factors, log_decays, states, *slots, out, batch.table, first),
        VALUES=tile.values,
        HEAD_BLOCK=power_of_two(shape.head_channels),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    # The queries were not divided by the root of their size. To the norm, that is the same as a larger epsilon.
    eps = net.eps * shape.key_size
    launch(_gated_norm, (row_tiles, heads), settings, projected, net.norm_weight, out, first, rows, eps, ROWS=_ROWS)
