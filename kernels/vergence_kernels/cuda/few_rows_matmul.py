"""Launches few_rows_matmul.cu where it applies, and Triton's products elsewhere. `torch/matmul.py` documents them."""

import functools
from ctypes import c_int, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from ..torch.activation import Activation
from ..torch.matmul import FEW_ROWS
from ..triton import matmul as matmul_triton
from ..triton.launch import gpu
from . import nvrtc
from .driver import SHARED_BYTES, SLAB, WARPGROUP, Kernel, tensor_map

_MOST_COLUMNS = 160
_SPLIT_COLUMNS = 48  # narrower tiles would read `x` too often, so the summed axis is split instead
_MOST_SPLITS = 8
_SLOT_ROW_BYTES, _BARRIER_BYTES = 2 * SLAB, 16
_RING_BYTES = SHARED_BYTES // 2 - 2048  # which leaves room for a block of the next product


class Block(NamedTuple):
    columns: int  # rows of the weight
    splits: int
    slots: int


def choose_block(height: int, depth: int, gated: bool, may_split: bool, multiprocessors: int) -> Block:
    """Every multiprocessor gets about as many of the weight's bytes."""
    most_splits = min(_MOST_SPLITS, -(-depth // SLAB)) if may_split else 1
    splits = min(max(1, round(_SPLIT_COLUMNS * multiprocessors / height)), most_splits)
    across, unit = max(1, multiprocessors // splits), 16 if gated else 8
    across *= -(-height // (across * _MOST_COLUMNS))
    columns = -(-height // (across * unit)) * unit
    return Block(columns, splits, _RING_BYTES // (_SLOT_ROW_BYTES * (FEW_ROWS + columns)))


def source(block: Block, dtype: torch.dtype, activation: Activation | None, gated: bool, floats: bool) -> str:
    constants = {name.upper(): value for name, value in block._asdict().items()}
    constants |= {"ACTIVATION": activation or "identity", "GATED": gated, "FLOATS": floats}
    multiply = nvrtc.wgmma("multiply", block.columns, a_in_registers=False, b_transposed=True)
    return nvrtc.source_of("few_rows_matmul", dtype, constants, multiply)


@functools.cache
def _kernel(
    block: Block, dtype: torch.dtype, activation: Activation | None, gated: bool, floats: bool, device: torch.device
) -> Kernel:
    shared_bytes = block.slots * (_SLOT_ROW_BYTES * (FEW_ROWS + block.columns) + _BARRIER_BYTES)
    text = source(block, dtype, activation, gated, floats)
    return Kernel(text, "few_rows_matmul", WARPGROUP + 32, device, shared_bytes)


def _product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    gated: bool = False,
    *,
    floats: bool = False,
    may_split: bool = False,
) -> Tensor:
    """`[splits, rows, outputs]`."""
    x, (rows, depth), height = x.contiguous(), x.shape, len(weight)
    block, outputs = choose_block(height, depth, gated, may_split, gpu(x.device).multiprocessors), height // (1 + gated)
    out = x.new_empty(block.splits, rows, outputs, dtype=torch.float32 if floats else x.dtype)
    _kernel(block, x.dtype, activation, gated, floats, x.device)(
        -(-height // block.columns) * block.splits,
        tensor_map(x.data_ptr(), (depth, rows), (depth,), (FEW_ROWS,)),
        tensor_map(weight.data_ptr(), (depth, height), (weight.stride(0),), (block.columns // (1 + gated),)),
        *(c_void_p(None if part is None else part.data_ptr()) for part in (bias, out)),
        *map(c_int, (rows, outputs, depth)),
    )
    return out


def _applies(x: Tensor, weight: Tensor) -> bool:
    """The copy engine takes rows that start at multiples of 16 bytes, and a thread stores two outputs at once."""
    rows, depth = x.shape
    return 0 < rows <= FEW_ROWS and depth > 0 and depth % 8 == len(weight) % 4 == x.data_ptr() % 16 == 0


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None, gated: bool = False
) -> Tensor:
    if _applies(x, weight):
        return _product(x, weight, bias, activation, gated)[0]
    return matmul_triton.fastest_linear(x, weight, bias, activation, gated)


def k_splits(x: Tensor, weight: Tensor, split_bounds: tuple[int, ...]) -> Tensor:
    """Only their sum counts, so they have bounds of their own."""
    if _applies(x, weight):
        return _product(x, weight, floats=True, may_split=True)
    return matmul_triton.fastest_k_splits(x, weight, split_bounds)


def logits(x: Tensor, weight: Tensor) -> Tensor:
    return _product(x, weight, floats=True)[0] if _applies(x, weight) else matmul_triton.fastest_logits(x, weight)
