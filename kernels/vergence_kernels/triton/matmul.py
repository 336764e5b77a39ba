"""Matrix products with a fixed order of summation; `torch/matmul.py` explains the order.

Tensor cores add 16 columns at a time to a running sum, whatever the tile. So tiles may follow the batch size
without changing a bit, as long as no program splits the summed axis except at the bound of a k-split.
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
from .activation import activate, activate_columns, weight_row
from .launch import await_inputs, first_that_fits, gpu, is_hopper_or_newer, overlapped, power_of_two, prefetch

# One row count for each tile shape, so that start-up can compile them all.
ROW_CLASSES = (16, 32, FEW_ROWS, FEW_ROWS + 1)
_FEW_ROWS = tl.constexpr(FEW_ROWS)
_CACHE_LINE = tl.constexpr(64)  # in 16-bit numbers


class Tile(NamedTuple):
    rows: int
    columns: int  # rows of the weight
    depth: int
    warps: int
    stages: int


@triton.jit
def accumulate(total: tl.tensor, lost: tl.tensor, x: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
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
    BOUND_MULTIPLE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Programs that run together cover a band of 8 row tiles, so that both operands stay in the L2 cache.
    OUTPUTS: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    per_band = 8 * tl.cdiv(columns, OUTPUTS)
    band_start = tl.program_id(0) // per_band * 8
    band_height = tl.minimum(tl.cdiv(rows, ROWS) - band_start, 8)
    in_band = tl.program_id(0) % per_band
    row = (band_start + in_band % band_height) * ROWS + tl.arange(0, ROWS)
    column = in_band // band_height * OUTPUTS + tl.arange(0, OUTPUTS)
    source = weight_row(in_band // band_height * COLUMNS + tl.arange(0, COLUMNS), columns, GATED)
    split = tl.program_id(1)
    start = tl.multiple_of(tl.load(split_bounds + split), BOUND_MULTIPLE)
    length = tl.multiple_of(tl.load(split_bounds + split + 1) - start, BOUND_MULTIPLE)

    step = tl.arange(0, DEPTH)
    x_tile = x + tl.minimum(row, rows - 1).to(tl.int64)[:, None] * depth + start + step[None, :]
    w_tile = weight + source.to(tl.int64)[None, :] * depth + start + step[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    lost = total
    if OVERLAP and ROWS <= _FEW_ROWS:  # each row's first two lines, while the kernel ahead ends. More gain nothing
        lines = tl.minimum(start + _CACHE_LINE * tl.arange(0, 2), depth - 1)
        prefetch(weight + source.to(tl.int64)[:, None] * depth + lines)
    await_inputs(OVERLAP)
    for done in range(0, length, DEPTH):
        inside = (step < length - done) | (BOUND_MULTIPLE == DEPTH)
        x_values = tl.load(x_tile, inside[None, :] & (row < rows)[:, None], 0.0)
        total, lost = accumulate(total, lost, x_values, tl.load(w_tile, inside[:, None], 0.0))
        x_tile += DEPTH
        w_tile += DEPTH

    if bias is not None:
        total += tl.load(bias + source).to(tl.float32)[None, :]
    total = activate_columns(total, ACTIVATION, GATED)
    target = out + (split * rows + row).to(tl.int64)[:, None] * columns + column[None, :]
    tl.store(target, total, (row < rows)[:, None] & (column < columns)[None, :])


@functools.cache
def choose_tile(rows: int, columns: int, depth: int, dtype: torch.dtype, device: torch.device) -> Tile:
    """`columns` counts the weight's rows once for each k-split, and `depth` is of one. Measured on Hopper GPUs."""
    if dtype == torch.float32:
        return Tile(16 if rows <= FEW_ROWS else 64, 32, 32, 4, 2)  # the depth is part of Kahan's order
    share = -(-columns // gpu(device).multiprocessors)
    if rows > FEW_ROWS:
        tiles = [Tile(128, 256, 64, 8, 4), Tile(128, 128, 32, 4, 3)]
    elif share > 64:  # shallow pipelines, so that all programs are resident at once
        tiles = [Tile(rows, 64, 128, 4, 3) if rows < FEW_ROWS else Tile(rows, 64, 64, 4, 4), Tile(rows, 32, 64, 4, 3)]
    elif rows > 16:
        tiles = [Tile(rows, 32, 64, 4, 6), Tile(rows, 32, 64, 4, 3)]
        if is_hopper_or_newer(device):  # its fast product takes 64 rows. One deep pipeline for each multiprocessor
            deep = Tile(64, power_of_two(share), 128, 4, 6 if depth > 512 else 4)
            tiles.insert(0, Tile(64, 64, 64, 4, 8) if share > 32 and depth > 2048 else deep)
    else:
        tiles = [Tile(rows, 16, 128, 2, 6), Tile(rows, 32, 64, 4, 3)]
    return first_that_fits(device, {t: t.stages * (t.rows + t.columns) * t.depth * dtype.itemsize for t in tiles})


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
    tile = choose_tile(row_class, len(weight) * count, depth // count, x.dtype, x.device)
    _product[-(-rows // tile.rows) * -(-len(weight) // tile.columns), count](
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


def fastest_logits(x: Tensor, weight: Tensor) -> Tensor:
    if len(x) <= FEW_ROWS or not x.is_cuda or x.dtype == torch.float32:
        return fastest_k_splits(x, weight, (0, x.shape[1]))[0].float()
    return torch.mm(x, weight.T, out_dtype=torch.float32)


def fastest_k_splits(x: Tensor, weight: Tensor, split_bounds: tuple[int, ...]) -> Tensor:
    return (k_splits if len(x) <= FEW_ROWS else matmul.library_k_splits)(x, weight, split_bounds)
