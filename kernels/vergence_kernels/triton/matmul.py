"""Matrix products with a fixed order of summation; `matmul.py` explains the order.

Tensor cores add 16 columns at a time to a running sum, whatever the tile. So tiles may follow the batch size
without changing a bit, as long as no program splits the summed axis except at the edge of a leaf.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..torch import matmul
from ..torch.activation import Activation
from ..torch.matmul import FEW_ROWS
from .activation import activate, apply_activation
from .launch import await_inputs, is_hopper_or_newer, multiprocessors, overlapped

# One row count for each tile shape, so that start-up can compile them all.
ROW_CLASSES = (16, 32, FEW_ROWS, FEW_ROWS + 1)


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


@triton.jit
def _accumulate(total: tl.tensor, lost: tl.tensor, x: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if x.dtype == tl.float32:
        # Kahan's sum: thousands of terms added one by one would lose more than float32 users expect.
        term = tl.dot(x, w, input_precision="ieee") - lost
        advanced = total + term
        lost = (advanced - total) - term
        total = advanced
    else:
        total = tl.dot(x, w, total)
    return total, lost


@triton.jit(do_not_specialize=["rows"])
def _product(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    split_bounds: tl.tensor,
    rows: int,
    columns: int,
    depth: int,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    EDGE_MULTIPLE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Programs that run together cover a band of 8 row tiles, so that both operands stay in the L2 cache.
    per_band = 8 * tl.cdiv(columns, COLUMNS)
    band_start = tl.program_id(0) // per_band * 8
    band_height = tl.minimum(tl.cdiv(rows, ROWS) - band_start, 8)
    in_band = tl.program_id(0) % per_band
    row = (band_start + in_band % band_height) * ROWS + tl.arange(0, ROWS)
    column = in_band // band_height * COLUMNS + tl.arange(0, COLUMNS)
    split = tl.program_id(1)
    start = tl.multiple_of(tl.load(split_bounds + split), EDGE_MULTIPLE)
    length = tl.multiple_of(tl.load(split_bounds + split + 1) - start, EDGE_MULTIPLE)

    step = tl.arange(0, DEPTH)
    x_tile = x + tl.minimum(row, rows - 1).to(tl.int64)[:, None] * depth + start + step[None, :]
    w_tile = weight + tl.minimum(column, columns - 1).to(tl.int64)[None, :] * depth + start + step[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    lost, up, up_lost = total, total, total
    await_inputs(OVERLAP)
    for done in range(0, length, DEPTH):
        inside = (step < length - done) | (EDGE_MULTIPLE == DEPTH)
        x_values = tl.load(x_tile, inside[None, :] & (row < rows)[:, None], 0.0)
        total, lost = _accumulate(total, lost, x_values, tl.load(w_tile, inside[:, None], 0.0))
        if GATED:
            up, up_lost = _accumulate(up, up_lost, x_values, tl.load(w_tile + columns * depth, inside[:, None], 0.0))
        x_tile += DEPTH
        w_tile += DEPTH

    if bias is not None:
        total += tl.load(bias + column, column < columns).to(tl.float32)[None, :]
        if GATED:
            up += tl.load(bias + columns + column, column < columns).to(tl.float32)[None, :]
    total = apply_activation(total, ACTIVATION)
    if GATED:
        total *= up
    target = out + (split * rows + row).to(tl.int64)[:, None] * columns + column[None, :]
    tl.store(target, total, (row < rows)[:, None] & (column < columns)[None, :])


@functools.cache
def choose_tile(rows: int, columns: int, k_splits: int, gated: bool, dtype: torch.dtype, device: torch.device) -> Tile:
    roomy = is_hopper_or_newer(device)  # older GPUs may have as little as 100 KB of shared memory
    if dtype == torch.float32:
        return Tile(16 if rows <= FEW_ROWS else 64, 32, 32, 4, 2)  # the depth is part of Kahan's order
    if rows > FEW_ROWS:
        return Tile(128, 128 if gated else 256, 64, 8, 4) if roomy else Tile(128, 64 if gated else 128, 32, 4, 3)
    if rows == FEW_ROWS or not roomy:
        return Tile(rows, 32, 64, 4, 6 if roomy else 3)
    # Measured on an H100. Many outputs: shallow pipelines, so that all programs are resident at once.
    if columns * k_splits >= 64 * multiprocessors(device):
        return Tile(rows, 32 if gated and rows == 16 else 64, 128, 4, 3)
    return Tile(rows, 16, 128, rows // 8, 4 if gated or (k_splits > 1 and rows > 16) else 6)


@functools.cache
def bounds_on(device: torch.device, split_bounds: tuple[int, ...]) -> Tensor:
    return torch.tensor(split_bounds, dtype=torch.int32, device=device)


def _launch(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    split_bounds: tuple[int, ...],
    activation: Activation | None = None,
    gated: bool = False,
) -> None:
    (rows, depth), columns, count = x.shape, out.shape[-1], len(split_bounds) - 1
    row_class = next((size for size in ROW_CLASSES if rows <= size), ROW_CLASSES[-1])
    tile = choose_tile(row_class, columns, count, gated, x.dtype, x.device)
    _product[-(-rows // tile.rows) * -(-columns // tile.columns), count](
        *(x.contiguous(), weight, bias, out, bounds_on(x.device, split_bounds), rows, columns, depth),
        *(activation, gated, math.gcd(tile.depth, *split_bounds), tile.rows, tile.columns, tile.depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **overlapped(x.device),
    )


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None, gated: bool = False
) -> Tensor:
    out = x.new_empty(len(x), len(weight) // (2 if gated else 1))
    _launch(x, weight, bias, out, (0, x.shape[1]), activation, gated)
    return out


def k_splits(x: Tensor, weight: Tensor, split_bounds: tuple[int, ...]) -> Tensor:
    out = x.new_empty(len(split_bounds) - 1, len(x), len(weight), dtype=torch.float32)
    _launch(x, weight, None, out, split_bounds)
    return out


def library_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None, gated: bool = False
) -> Tensor:
    y = F.linear(x, weight, bias)
    return activate(y, activation, gated) if activation else y


def fastest_linear(x: Tensor, *others: Any) -> Tensor:
    return (linear if len(x) <= FEW_ROWS else library_linear)(x, *others)


def fastest_k_splits(x: Tensor, weight: Tensor, split_bounds: tuple[int, ...]) -> Tensor:
    return (k_splits if len(x) <= FEW_ROWS else matmul.library_k_splits)(x, weight, split_bounds)
