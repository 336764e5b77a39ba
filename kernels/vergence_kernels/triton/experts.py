"""A mixture of experts, with no number read back to the host: routing, and products grouped by expert.

A *pair* is a row and one of its choices. Each expert's pairs are cut into tiles, and a product has a program for as
many tiles as any routes could need. The order of summation is that of `matmul.py`, so no other row changes a bit.
"""

import functools
import math
from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..torch.activation import Activation
from ..torch.experts import Routes, Routing
from ..torch.matmul import FEW_ROWS
from ..torch.quantized import Quantized
from .activation import activate_columns, weight_row
from .launch import await_inputs, first_that_fits, is_hopper_or_newer, overlapped, power_of_two
from .matmul import Tile, accumulate
from .quantized import add_group, has_assembly

Weight = Tensor | Quantized
_TAKEN = tl.constexpr(-(2**31) + 1)  # below every logit's key


@triton.jit
def _route(
    logits: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZED: tl.constexpr,
    SHARED: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, expert = tl.program_id(0), tl.arange(0, BLOCK)
    logits += row * STRIDE
    first = row * (TOP_K + SHARED)
    await_inputs(OVERLAP, RUN_AHEAD=True)
    scores = tl.load(logits + expert, expert < EXPERTS, float("-inf")).to(tl.float32)
    gate = tl.load(logits + EXPERTS, SHARED > 0, 0.0).to(tl.float32)
    # Integers in the logits' order. A warp finds their maximum in one instruction, and NaN has a place among them.
    bits = scores.to(tl.int32, bitcast=True)
    keys = tl.where(expert < EXPERTS, tl.maximum(tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _TAKEN + 1), _TAKEN)
    places = tl.full((BLOCK,), TOP_K, tl.int32)
    for place in tl.static_range(TOP_K):
        is_best = expert == tl.min(tl.where(keys == tl.max(keys), expert, BLOCK))
        keys, places = tl.where(is_best, _TAKEN, keys), tl.where(is_best, place, places)
    shares = tl.exp(scores - tl.max(scores))
    total = tl.sum(tl.where(places < TOP_K, shares, 0.0) if NORMALIZED else shares)
    tl.store(ids + first + places, expert, places < TOP_K)
    tl.store(weights + first + places, shares / total, places < TOP_K)
    for extra in tl.static_range(SHARED):
        tl.store(ids + first + TOP_K + extra, EXPERTS + extra)
        tl.store(weights + first + TOP_K + extra, tl.sigmoid(gate))


@triton.jit(do_not_specialize=["rows"])
def _group(
    ids: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    rows: int,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Lists one expert's pairs. No row chooses it twice, so there are at most `rows`."""
    expert, count = tl.program_id(0), 0
    await_inputs(OVERLAP)
    for first in range(0, rows * CHOICES, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        chosen = (tl.load(ids + pair, pair < rows * CHOICES, -1) == expert).to(tl.int32)
        tl.store(members + expert * rows + count + tl.cumsum(chosen) - 1, pair, chosen > 0)
        count += tl.sum(chosen)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["rows", "start", "length"])
def _grouped_product(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    rows: int,
    start: int,
    length: int,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    X_WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ASSEMBLY: tl.constexpr,
    BOUND_MULTIPLE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`start` and `length` are of the summed span, in units of `BOUND_MULTIPLE`. With an activation, it is gated.

    With `scales`, the weight holds quantized levels, and `DEPTH` is one group.
    """
    GATED: tl.constexpr = ACTIVATION is not None
    OUTPUTS: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    tile, column_tile = tl.program_id(0) // tl.cdiv(OUT_WIDTH, OUTPUTS), tl.program_id(0) % tl.cdiv(OUT_WIDTH, OUTPUTS)
    every = tl.arange(0, EXPERT_BLOCK)
    await_inputs(OVERLAP)
    tiles = tl.cdiv(tl.load(counts + every, every < EXPERTS, 0), ROWS)
    passed = tl.cumsum(tiles) <= tile
    expert = tl.sum(passed.to(tl.int32))
    if expert >= EXPERTS:
        return
    member = (tile - tl.sum(tl.where(passed, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    real = member < tl.load(counts + expert)
    pair = tl.load(members + expert * rows + member, real, 0).to(tl.int64)
    first_column = expert * OUT_WIDTH + column_tile * OUTPUTS
    source = weight_row(first_column * (COLUMNS // OUTPUTS) + tl.arange(0, COLUMNS), EXPERTS * OUT_WIDTH, GATED)

    step, first_input = tl.arange(0, DEPTH), x + pair // PAIRS_A_ROW * X_WIDTH + start * BOUND_MULTIPLE
    if scales is None:
        x_tile = first_input[:, None] + step[None, :]
        w_tile = weight + source.to(tl.int64)[None, :] * X_WIDTH + start * BOUND_MULTIPLE + step[:, None]
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        lost = total
        for done in range(0, length * BOUND_MULTIPLE, DEPTH):
            inside = (step < length * BOUND_MULTIPLE - done) | (BOUND_MULTIPLE == DEPTH)
            x_values = tl.load(x_tile, inside[None, :] & real[:, None], 0.0)
            total, lost = accumulate(total, lost, x_values, tl.load(w_tile, inside[:, None], 0.0))
            x_tile += DEPTH
            w_tile += DEPTH
    else:
        HEIGHT: tl.constexpr = EXPERTS * OUT_WIDTH * (COLUMNS // OUTPUTS)
        WORDS: tl.constexpr = DEPTH // (4 if weight.dtype.element_ty == tl.int16 else 1)
        turned = tl.zeros((COLUMNS, ROWS), tl.float32)
        for group in tl.range(length, num_stages=3):
            x_values = tl.load(first_input[None, :] + group * DEPTH + step[:, None], real[None, :], 0.0)
            place = ((start + group) * HEIGHT + source).to(tl.int64)
            words_at = weight + place[:, None] * WORDS + tl.arange(0, WORDS)[None, :]
            turned = add_group(turned, x_values, words_at, scales + place, group < length, ASSEMBLY)
        total = turned.trans()

    column = (column_tile * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    total = activate_columns(total, ACTIVATION, GATED)
    tl.store(out + pair[:, None] * OUT_WIDTH + column, total, real[:, None] & (column < OUT_WIDTH))


@triton.jit
def _weigh(
    results: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    await_inputs(OVERLAP)
    for choice in tl.static_range(CHOICES):
        pair = row * CHOICES + choice
        result = tl.load(results + pair * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        total = tl.fma(result, tl.load(weights + pair), total)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)


@functools.cache
def choose_tile(few_rows: bool, group_size: int, dtype: torch.dtype, device: torch.device) -> Tile:
    """`group_size` is 0 for plain weights."""
    if group_size:  # at least 64 columns, for the reason that `quantized.py` gives
        small = few_rows or dtype == torch.float32 or not is_hopper_or_newer(device)
        return (
            Tile(16, 16 if dtype == torch.float32 else 64, group_size, 4, 3)
            if small
            else Tile(64, 128, group_size, 8, 3)
        )
    if dtype == torch.float32:
        return Tile(16, 32, 32, 4, 2)  # the depth is part of Kahan's order
    tiles = [Tile(16, 64, 128, 4, 3)] if few_rows else [Tile(64, 128, 64, 4, 4), Tile(64, 128, 64, 4, 3)]
    return first_that_fits(device, {t: t.stages * (t.rows + t.columns) * t.depth * dtype.itemsize for t in tiles})


def route(logits: Tensor, routing: Routing) -> Routes:
    ids = logits.new_empty(len(logits), routing.choices, dtype=torch.int32)
    weights = logits.new_empty(ids.shape, dtype=torch.float32)
    _route[(len(logits),)](
        *(logits.contiguous(), ids, weights, *routing, logits.shape[1], power_of_two(routing.experts)),
        num_warps=1,
        **overlapped(logits.device),
    )
    return Routes(ids, weights)


def experts(
    x: Tensor, routes: Routes, inputs: Weight, outputs: Weight, activation: Activation, split_bounds: tuple[int, ...]
) -> Tensor:
    (rows, width), choices, hidden = x.shape, routes.ids.shape[1], outputs.shape[1]
    count, pairs, overlap = outputs.shape[0] // width, rows * choices, overlapped(x.device)
    members, counts = routes.ids.new_empty(count, rows), routes.ids.new_empty(count)
    _group[(count,)](routes.ids, members, counts, rows, choices, 1024, **overlap)

    def product(x: Tensor, weight: Weight, out: Tensor, span: tuple[int, int], activation: Activation | None) -> None:
        *stored, group = (
            (weight, None, 0) if isinstance(weight, Tensor) else (weight.levels, weight.scales, weight.group_size)
        )
        tile = choose_tile(rows <= FEW_ROWS, group, x.dtype, x.device)
        tiles = (pairs + min(count, pairs) * (tile.rows - 1)) // tile.rows
        column_tiles, unit = -(-weight.shape[0] // (count * tile.columns)), math.gcd(tile.depth, *span)
        _grouped_product[(tiles * column_tiles,)](
            *(x, *stored, out, members, counts, rows, span[0] // unit, (span[1] - span[0]) // unit),
            *(count, power_of_two(count), pairs // len(x), x.shape[1], out.shape[1], activation),
            *(has_assembly(x.dtype, x.device), unit, *tile[:3]),
            num_warps=tile.warps,
            num_stages=tile.stages,
            **overlap,
        )

    activated, results = x.new_empty(pairs, hidden), x.new_empty(pairs, width)
    out, block = x.new_empty(len(split_bounds) - 1, rows, width, dtype=torch.float32), 1024
    if not hidden:  # a rank may get none of a narrow expert
        return out.zero_()
    product(x.contiguous(), inputs, activated, (0, width), activation)
    for split, span in enumerate(pairwise(split_bounds)):
        product(activated, outputs, results, span, None)
        _weigh[rows, -(-width // block)](results, routes.weights, out[split], choices, width, block, **overlap)
    return out


def one_split(
    x: Tensor, routes: Routes, inputs: Weight, outputs: Weight, activation: Activation, split_bounds: tuple[int, ...]
) -> Tensor:
    """`experts` for callers that need only the sum of the k-splits."""
    return experts(x, routes, inputs, outputs, activation, (0, outputs.shape[1]))
