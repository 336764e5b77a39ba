"""Products for a single row, fused with what comes before and after them.

One row makes a decode step a chain of short kernels, each bound by reading its weight. Here a program holds its whole
share of the weight in registers, and loads it before it waits for the kernel ahead, so memory stays busy in between.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..torch.activation import Activation
from ..torch.experts import Routes, Routing
from ..torch.norm import Norm
from .activation import activate_columns, weight_row
from .experts import route
from .launch import await_inputs, overlapped


class Tile(NamedTuple):
    columns: int  # rows of the weight
    chunk: int  # of the summed axis
    warps: int


@triton.jit
def _load_chunks(rows: tl.tensor, DEPTH: tl.constexpr, CHUNK: tl.constexpr, POLICY: tl.constexpr) -> tl.tuple:
    """`DEPTH` values from each pointer of `rows`. Chunks waste fewer registers than one power of two would."""
    step = tl.arange(0, CHUNK)[None, :]
    chunks = ()  # type: tl.tuple
    for done in tl.static_range(0, DEPTH, CHUNK):
        if done + CHUNK <= DEPTH:
            chunks += (tl.load(rows + done + step, eviction_policy=POLICY),)
        else:
            chunks += (tl.load(rows + done + step, step < DEPTH - done, 0.0, eviction_policy=POLICY),)
    return chunks


@triton.jit
def _multiply(
    weights: tl.tuple, x: tl.tuple, gains: tl.tuple, eps: float, UNIT_OFFSET: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """With `gains`, of the RMSNorm of `x`. Its divisor is one number, so it is applied to the sums."""
    total = tl.zeros(weights[0].shape, tl.float32)
    squares = tl.zeros(x[0].shape, tl.float32)
    for index in tl.static_range(len(weights)):
        values = x[index].to(tl.float32)
        if gains is not None:
            squares += values * values
            gain = gains[index].to(tl.float32)
            values = tl.fma(values, gain, values) if UNIT_OFFSET else values * gain
        total += weights[index].to(tl.float32) * values
    sums = tl.sum(total, 1)
    if gains is not None:
        sums *= tl.rsqrt(tl.sum(squares) / DEPTH + eps)
    return sums


@triton.jit
def _norm_project(
    residual: tl.tensor,
    norm_weight: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: float,
    UNIT_OFFSET: tl.constexpr,
    columns: int,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    row = weight_row(tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), columns, GATED)
    gains = None if norm_weight is None else _load_chunks(norm_weight, DEPTH, CHUNK, "")
    weights = _load_chunks(weight + row.to(tl.int64)[:, None] * DEPTH, DEPTH, CHUNK, "evict_first")
    offset = 0.0 if bias is None else tl.load(bias + row).to(tl.float32)
    await_inputs(OVERLAP, RUN_AHEAD=True)
    y = _multiply(weights, _load_chunks(residual, DEPTH, CHUNK, ""), gains, eps, UNIT_OFFSET, DEPTH) + offset
    column = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    tl.store(out + column, activate_columns(y[None, :], ACTIVATION, GATED), column < columns)


@triton.jit
def _norm_project_rotate(
    residual: tl.tensor,
    norm_weight: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    cos_sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slot_mapping: tl.tensor,
    eps: float,
    UNIT_OFFSET: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Neighbours in the tile are the two columns of a head that turn together.
    first_value: tl.constexpr = QUERY_HEADS + KV_HEADS
    index = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inside = index < (first_value + KV_HEADS) * 2 * HALF
    head, pair, is_high = index // (2 * HALF), index // 2 % HALF, index % 2
    row = tl.where(inside, (2 * head + is_high) * HALF + pair, 0)
    gains = _load_chunks(norm_weight, DEPTH, CHUNK, "")
    weights = _load_chunks(weight + row.to(tl.int64)[:, None] * DEPTH, DEPTH, CHUNK, "evict_first")
    offset = 0.0 if bias is None else tl.load(bias + row).to(tl.float32)
    await_inputs(OVERLAP, RUN_AHEAD=True)
    x = _load_chunks(residual, DEPTH, CHUNK, "")
    cos = tl.load(cos_sin + pair, head < first_value, 1.0)
    sin = tl.load(cos_sin + HALF + pair, head < first_value, 0.0)
    slot = tl.load(slot_mapping).to(tl.int64)
    y = _multiply(weights, x, gains, eps, UNIT_OFFSET, DEPTH) + offset
    low, high = y.reshape(COLUMNS // 2, 2).split()
    y = y * cos + tl.join(-high, low).reshape(COLUMNS) * sin
    tl.store(out + row, y, inside)
    cached = tl.where(head < first_value, keys - QUERY_HEADS * 2 * HALF, values - first_value * 2 * HALF)
    tl.store(cached + slot * (KV_HEADS * 2 * HALF) + row, y, inside & (slot >= 0) & (head >= QUERY_HEADS))


@triton.jit
def _project_add(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    columns: int,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.minimum(column, columns - 1)
    weights = _load_chunks(weight + row.to(tl.int64)[:, None] * DEPTH, DEPTH, CHUNK, "evict_first")
    offset = 0.0 if bias is None else tl.load(bias + row).to(tl.float32)
    factor = 1.0 if scale is None else tl.load(scale + row).to(tl.float32)
    await_inputs(OVERLAP, RUN_AHEAD=True)
    y = _multiply(weights, _load_chunks(x, DEPTH, CHUNK, ""), None, 0.0, False, DEPTH) + offset
    # Each column has one writer. The atomic only saves reading it first.
    tl.atomic_add(residual + column, y * factor, column < columns, sem="relaxed")


@triton.jit
def _into_experts(
    residual: tl.tensor,
    norm_weight: tl.tensor,
    weight: tl.tensor,
    ids: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    eps: float,
    UNIT_OFFSET: tl.constexpr,
    ACTIVATION: tl.constexpr,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    first, choice = tl.program_id(0) * (COLUMNS // 2), tl.program_id(1)
    gains = _load_chunks(norm_weight, DEPTH, CHUNK, "")
    await_inputs(OVERLAP)  # not running ahead, so that the routes are final when the next kernel starts
    expert, share = tl.load(ids + choice), tl.load(shares + choice)
    row = weight_row(2 * (expert * HIDDEN + first) + tl.arange(0, COLUMNS), EXPERTS * HIDDEN, True)
    weights = _load_chunks(weight + row.to(tl.int64)[:, None] * DEPTH, DEPTH, CHUNK, "evict_first")
    y = _multiply(weights, _load_chunks(residual, DEPTH, CHUNK, ""), gains, eps, UNIT_OFFSET, DEPTH)
    column = first + tl.arange(0, COLUMNS // 2)[None, :]
    tl.store(out + choice * HIDDEN + column, activate_columns(y[None, :], ACTIVATION, True) * share, column < HIDDEN)


@triton.jit
def _out_of_experts(
    x: tl.tensor,
    weight: tl.tensor,
    ids: tl.tensor,
    residual: tl.tensor,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The chosen experts' matrices side by side are one product, so each column still has one writer."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    experts, weights, inputs = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
    for choice in tl.static_range(CHOICES):  # past the first-level cache, which may hold an earlier layer's
        experts += (tl.load(ids + choice, cache_modifier=".cg"),)
    for choice in tl.static_range(CHOICES):
        row = experts[choice].to(tl.int64) * WIDTH + tl.minimum(column, WIDTH - 1)
        weights += _load_chunks(weight + row[:, None] * DEPTH, DEPTH, CHUNK, "evict_first")
    await_inputs(OVERLAP, RUN_AHEAD=True)
    for choice in tl.static_range(CHOICES):
        inputs += _load_chunks(x + choice * DEPTH, DEPTH, CHUNK, "")
    tl.atomic_add(residual + column, _multiply(weights, inputs, None, 0.0, False, DEPTH), column < WIDTH, sem="relaxed")


@functools.cache
def choose_tile(columns: int, depth: int, dtype: torch.dtype) -> Tile:
    """Measured on Hopper GPUs. Some 40 registers of weights a thread leave room for the next kernels' programs."""
    size = depth * dtype.itemsize
    if size <= 4096:
        return Tile(4, 512, 2 if columns >= 8192 else 4)
    return Tile(2, 1024, 4) if size <= 12288 else Tile(1, 2048, 8)


def choose_expert_tiles(width: int, hidden: int, dtype: torch.dtype) -> tuple[Tile, Tile]:
    """For the products into the experts and out of them."""
    into = choose_tile(2 * hidden, width, dtype)
    return into._replace(columns=max(into.columns, 2)), Tile(2, 512, 4) if hidden % 512 == 0 else Tile(1, 256, 2)


def _settings(weight: Tensor, paired: bool = False) -> tuple[tuple[int], dict[str, Any]]:
    columns, depth = weight.shape
    tile = choose_tile(columns, depth, weight.dtype)
    tile = tile._replace(columns=max(tile.columns, 2)) if paired else tile
    return (-(-columns // tile.columns),), _sizes(weight, tile)


def _sizes(weight: Tensor, tile: Tile) -> dict[str, Any]:
    sizes = {"DEPTH": weight.shape[1], "COLUMNS": tile.columns, "CHUNK": tile.chunk, "num_warps": tile.warps}
    return sizes | overlapped(weight.device)


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None) -> Tensor:
    out, (grid, settings) = weight.new_empty(1, len(weight), dtype=torch.float32), _settings(weight)
    _norm_project[grid](x.contiguous(), None, weight, bias, out, 0.0, False, len(weight), activation, False, **settings)
    return out


def norm_project(
    residual: Tensor,
    norm: Norm,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    gated: bool = False,
) -> Tensor:
    out = weight.new_empty(1, len(weight) // (2 if gated else 1))
    grid, settings = _settings(weight, paired=gated)
    _norm_project[grid](
        residual,
        norm.weight,
        weight,
        bias,
        out,
        norm.eps,
        norm.unit_offset,
        out.shape[1],
        activation,
        gated,
        **settings,
    )
    return out


def norm_project_rotate(
    residual: Tensor,
    norm: Norm,
    weight: Tensor,
    bias: Tensor | None,
    cos_sin: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
) -> Tensor:
    kv_heads, size = cache.shape[2:]
    out = weight.new_empty(1, len(weight) // size, size)
    grid, settings = _settings(weight, paired=True)
    _norm_project_rotate[grid](
        *(residual, norm.weight, weight, bias, out, cos_sin, *cache, slot_mapping, norm.eps, norm.unit_offset),
        *(out.shape[1] - 2 * kv_heads, kv_heads, size // 2),
        **settings,
    )
    return out


def project_add(
    residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None, scale: Tensor | None = None
) -> None:
    grid, settings = _settings(weight)
    _project_add[grid](x.contiguous(), weight, bias, scale, residual, len(weight), **settings)


def norm_route(residual: Tensor, norm: Norm, router: Tensor, routing: Routing) -> tuple[Tensor, Routes]:
    """The router's logits in float32, and the routes that they give."""
    logits, (grid, settings) = router.new_empty(1, len(router), dtype=torch.float32), _settings(router)
    normed = norm.eps, norm.unit_offset
    _norm_project[grid](residual, norm.weight, router, None, logits, *normed, len(router), None, False, **settings)
    return logits, route(logits, routing)


def experts_add(
    residual: Tensor,
    norm: Norm,
    router: Tensor,
    routing: Routing,
    inputs: Tensor,
    outputs: Tensor,
    activation: Activation,
) -> Tensor:
    width, hidden, normed = inputs.shape[1], outputs.shape[1], (norm.eps, norm.unit_offset)
    (logits, routes), activated = norm_route(residual, norm, router, routing), inputs.new_empty(routing.choices, hidden)
    into, out_of = choose_expert_tiles(width, hidden, inputs.dtype)
    _into_experts[-(-2 * hidden // into.columns), routing.choices](
        *(residual, norm.weight, inputs, *routes, activated, *normed, activation, len(outputs) // width, hidden),
        **_sizes(inputs, into),
    )
    _out_of_experts[(-(-width // out_of.columns),)](
        activated, outputs, routes.ids, residual, routing.choices, width, **_sizes(outputs, out_of)
    )
    return logits
