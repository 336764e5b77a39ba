"""Products that read quantized weights and expand them in registers; `torch/quantized.py` explains the layout.

The tensor cores multiply `x` by `level - zero point`, a small number that every dtype holds exactly. Each
group's sum is then scaled and added in float32, in order. The weight is the left operand, which lets a batch be
padded to 8 rows instead of 16.

On Hopper, small tiles take a group's columns in another order than large ones, which use warp-group instructions. So
`linear` and `k_splits` keep to large tiles, whose bits do not depend on the batch, and the `fastest` pair takes any.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..torch import matmul
from ..torch.activation import Activation
from ..torch.matmul import FEW_ROWS
from ..torch.quantized import Quantized
from . import matmul as matmul_triton
from .activation import apply_activation
from .launch import await_inputs, is_hopper_or_newer, overlapped
from .matmul import bounds_on

ROW_CLASSES = (8, *matmul_triton.ROW_CLASSES)

# From two words, four pairs of `nibble | $5`. Triton would handle each 16-bit half on its own, at twice the cost.
_SPREAD = tl.constexpr("""{
    .reg .b32 moved;
    lop3.b32 $0, $4, 0x000f000f, $5, 0xea;
    shr.u32 moved, $4, 4;   lop3.b32 $1, moved, 0x000f000f, $5, 0xea;
    shr.u32 moved, $4, 8;   lop3.b32 $2, moved, 0x000f000f, $5, 0xea;
    shr.u32 moved, $4, 12;  lop3.b32 $3, moved, 0x000f000f, $5, 0xea;
}""")


class Tile(NamedTuple):
    rows: int
    columns: int
    groups: int  # taken in one turn of the loop, so that their chains of products overlap
    warps: int
    stages: int


@triton.jit
def _centered(words: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, ASSEMBLY: tl.constexpr) -> tl.tensor:
    """`level - zero point` as `[columns, group size]`."""
    if words.dtype == tl.int16:
        levels = _nibbles(words, scales, DTYPE, ASSEMBLY)
    elif words.dtype == tl.int8:
        levels = words.to(DTYPE)
    else:  # FP8 by way of float16's bits, which needs no FP8 arithmetic
        bits = words.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4080
        levels = (bits.to(tl.int16).to(tl.float16, bitcast=True) * 256).to(DTYPE)
    return levels


@triton.jit
def _nibbles(words: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, ASSEMBLY: tl.constexpr) -> tl.tensor:
    if ASSEMBLY:
        # In 1024.0 (bfloat16: 128.0) the last bit is worth 1, so or-ing a nibble in converts it.
        base = tl.full((1, 1), 0x6400 if tl.float16 == DTYPE else 0x4300, tl.int16)
        a, b, c, d = tl.inline_asm_elementwise(_SPREAD, "=&r,=&r,=&r,=&r,r,r", [words, base], (tl.int16,) * 4, True, 2)
    else:
        a, b, c, d = words & 15, words >> 4 & 15, words >> 8 & 15, words >> 12 & 15
    levels = tl.join(tl.join(a, b), tl.join(c, d)).permute(0, 3, 2, 1).reshape(words.shape[0], 4 * words.shape[1])
    zero = (scales & 15).to(tl.int16)[:, None]
    if ASSEMBLY:
        levels, zero = levels.to(DTYPE, bitcast=True), (zero | base).to(DTYPE, bitcast=True)
    return (levels - zero).to(DTYPE)


@triton.jit
def _scale(scales: tl.tensor, words: tl.tensor) -> tl.tensor:
    return (scales & (-16 if words.dtype == tl.int16 else -1)).to(tl.float32, bitcast=True)[:, None]


@triton.jit
def add_group(
    total: tl.tensor, x: tl.tensor, words_at: tl.tensor, scales_at: tl.tensor, inside: tl.tensor, ASSEMBLY: tl.constexpr
) -> tl.tensor:
    scales, words = tl.load(scales_at, inside, 0), tl.load(words_at, inside, 0)
    product = tl.dot(_centered(words, scales, x.dtype, ASSEMBLY), x, input_precision="ieee")
    return tl.fma(product, _scale(scales, words), total)


@triton.jit(do_not_specialize=["rows"])
def _product(
    x: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    split_bounds: tl.tensor,
    rows: int,
    columns: int,
    depth: int,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    ASSEMBLY: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    WORDS: tl.constexpr = GROUP_SIZE // (4 if levels.dtype.element_ty == tl.int16 else 1)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    split = tl.program_id(2)
    first = tl.load(split_bounds + split) // GROUP_SIZE
    count = tl.load(split_bounds + split + 1) // GROUP_SIZE - first
    height = columns * (2 if GATED else 1)

    place = first * height + tl.minimum(column, columns - 1)
    x_tile = x + row.to(tl.int64)[None, :] * depth + first * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[:, None]
    words_at, scales_at = levels + place[:, None] * WORDS + tl.arange(0, WORDS)[None, :], scales + place
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    up = total
    await_inputs(OVERLAP)
    for done in tl.range(0, count, GROUPS, num_stages=STAGES):  # said here, it covers the scales' loads too
        for step in tl.static_range(GROUPS):
            inside = done + step < count
            x_values = tl.load(x_tile, inside & (row < rows)[None, :], 0.0)
            total = add_group(total, x_values, words_at, scales_at, inside, ASSEMBLY)
            if GATED:
                up = add_group(up, x_values, words_at + columns * WORDS, scales_at + columns, inside, ASSEMBLY)
            x_tile += GROUP_SIZE
            words_at += height * WORDS
            scales_at += height

    if bias is not None:
        total += tl.load(bias + column, column < columns).to(tl.float32)[:, None]
        if GATED:
            up += tl.load(bias + columns + column, column < columns).to(tl.float32)[:, None]
    total = apply_activation(total, ACTIVATION)
    if GATED:
        total *= up
    target = out + (split * rows + row).to(tl.int64)[None, :] * columns + column[:, None]
    tl.store(target, total, (row < rows)[None, :] & (column < columns)[:, None])


@triton.jit
def _dequantize(
    levels: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    height: int,
    GROUP_SIZE: tl.constexpr,
    ASSEMBLY: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, group = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.program_id(0)
    place = group * height + tl.minimum(row, height - 1)
    WORDS: tl.constexpr = GROUP_SIZE // (4 if levels.dtype.element_ty == tl.int16 else 1)
    words = tl.load(levels + place.to(tl.int64)[:, None] * WORDS + tl.arange(0, WORDS)[None, :])
    row_scales = tl.load(scales + place)
    values = _centered(words, row_scales, out.dtype.element_ty, ASSEMBLY).to(tl.float32) * _scale(row_scales, words)
    target = out + (row.to(tl.int64) * tl.num_programs(0) + group)[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)
    await_inputs(OVERLAP)
    tl.store(target, values, (row < height)[:, None])


@functools.cache
def choose_tile(rows: int, fixed_order: bool, dtype: torch.dtype, device: torch.device) -> Tile:
    """Measured on Hopper GPUs."""
    if dtype == torch.float32:
        return Tile(8, 16, 1, 4, 2)
    if not is_hopper_or_newer(device):
        return Tile(rows, 32, 1, 2, 3) if rows <= 16 else Tile(32, 64, 1, 4, 3)
    if rows > FEW_ROWS:
        return Tile(64, 128, 1, 8, 3)
    if rows > 16 or fixed_order:
        return Tile(max(rows, 16), 64, 1, 4, 4)
    return Tile(rows, 32, 2, 2, 4)


def has_assembly(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype != torch.float32 and device.type == "cuda"  # Triton's interpreter runs none


def _launch(
    x: Tensor,
    weight: Quantized,
    bias: Tensor | None,
    out: Tensor,
    split_bounds: tuple[int, ...],
    activation: Activation | None = None,
    gated: bool = False,
    fixed_order: bool = True,
) -> None:
    (rows, depth), columns, count = x.shape, out.shape[-1], len(split_bounds) - 1
    row_class = next((size for size in ROW_CLASSES if rows <= size), ROW_CLASSES[-1])
    tile = choose_tile(row_class, fixed_order, x.dtype, x.device)
    _product[-(-columns // tile.columns), -(-rows // tile.rows), count](
        *(
            x.contiguous(),
            weight.levels,
            weight.scales,
            bias,
            out,
            bounds_on(x.device, split_bounds),
            rows,
            columns,
            depth,
        ),
        *(activation, gated, weight.group_size, has_assembly(x.dtype, x.device)),
        *(tile.rows, tile.columns, tile.groups, tile.stages),
        num_warps=tile.warps,
        **overlapped(x.device),
    )


def dequantize(weight: Quantized, dtype: torch.dtype) -> Tensor:
    (groups, height), device, rows = weight.scales.shape, weight.scales.device, 32
    out = torch.empty(weight.shape, dtype=dtype, device=device)
    _dequantize[groups, -(-height // rows)](
        *(weight.levels, weight.scales, out, height, weight.group_size, has_assembly(dtype, device), rows),
        **overlapped(device),
    )
    return out


def linear(
    x: Tensor,
    weight: Quantized,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    gated: bool = False,
    *,
    fixed_order: bool = True,
) -> Tensor:
    out = x.new_empty(len(x), weight.shape[0] // (2 if gated else 1))
    _launch(x, weight, bias, out, (0, x.shape[1]), activation, gated, fixed_order)
    return out


def k_splits(x: Tensor, weight: Quantized, split_bounds: tuple[int, ...], *, fixed_order: bool = True) -> Tensor:
    out = x.new_empty(len(split_bounds) - 1, len(x), weight.shape[0], dtype=torch.float32)
    _launch(x, weight, None, out, split_bounds, fixed_order=fixed_order)
    return out


def fastest_linear(x: Tensor, weight: Quantized, *others: Any) -> Tensor:
    """Many rows pay for expanding the one matrix, which cuBLAS then takes."""
    if len(x) <= FEW_ROWS:
        return linear(x, weight, *others, fixed_order=False)
    # In float32, cuBLAS loses over twice as much on a whole matrix as on slabs of it.
    product = matmul_triton.linear if x.dtype == torch.float32 else matmul_triton.library_linear
    return product(x, dequantize(weight, x.dtype), *others)


def fastest_k_splits(x: Tensor, weight: Quantized, split_bounds: tuple[int, ...]) -> Tensor:
    if len(x) <= FEW_ROWS:
        return k_splits(x, weight, split_bounds, fixed_order=False)
    return matmul.library_k_splits(x, dequantize(weight, x.dtype), split_bounds)
