"""Launches matmul.cu, where it is faster than the library's product followed by an activation."""

import functools
import math
from collections.abc import Callable
from ctypes import c_int, c_void_p

import torch
from torch import Tensor

from ..torch.activation import Activation
from ..triton.launch import gpu
from . import nvrtc
from .driver import SHARED_BYTES, SLAB, Kernel, tensor_map

_ROWS = 128
_COLUMNS = {False: 160, True: 192}  # of a tile of the weight, by whether it is gated
_LEAST_USE = 0.7  # of the tensor cores. Below that, the library's many tile shapes gain more than its activation costs


def source(dtype: torch.dtype, activation: Activation, gated: bool) -> str:
    columns = _COLUMNS[gated]
    slots = (SHARED_BYTES // (2 * SLAB) - 2) // (_ROWS + columns)
    constants: dict[str, int | str] = {"COLUMNS": columns, "SLOTS": slots, "ACTIVATION": activation, "GATED": +gated}
    multiply = nvrtc.wgmma("multiply", columns, a_in_registers=False, b_transposed=True)
    return nvrtc.source_of("matmul", dtype, constants, multiply)


@functools.cache
def _kernel(dtype: torch.dtype, activation: Activation, gated: bool, device: torch.device) -> Kernel:
    return Kernel(source(dtype, activation, gated), "matmul", 3, device)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, gated: bool = False) -> Tensor:
    """The widths of `x` and of the result are multiples of 8."""
    x, (rows, depth), columns = x.contiguous(), x.shape, len(weight) // (1 + gated)
    out = x.new_empty(rows, columns)
    _kernel(x.dtype, activation, gated, x.device)(
        gpu(x.device).multiprocessors,
        tensor_map(x.data_ptr(), (depth, rows), (depth,), (_ROWS,)),
        tensor_map(weight.data_ptr(), (depth, len(weight)), (weight.stride(0),), (_COLUMNS[gated] // 2,)),
        *(c_void_p(None if bias is None else bias.data_ptr()), c_void_p(out.data_ptr())),
        *(c_int(rows), c_int(columns), c_int(depth)),
    )
    return out


def where_faster(other: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A product that is `linear` for the shapes that suit it, and `other` for the rest."""

    def product(
        x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None, gated: bool = False
    ) -> Tensor:
        if activation and x.shape[1] % 8 == 0 and len(weight) % (16 if gated else 8) == 0:
            _kernel(x.dtype, activation, gated, x.device)  # a warm-up with few rows thus starts the compiler
            if _use(len(x), len(weight), gated, gpu(x.device).multiprocessors) >= _LEAST_USE:
                return linear(x, weight, bias, activation, gated)
        return other(x, weight, bias, activation, gated)

    return product


def _use(rows: int, columns: int, gated: bool, blocks: int) -> float:
    """The share of the work that is not spent on ragged tiles, or idle in the last wave."""
    tiles = math.ceil(rows / _ROWS) * math.ceil(columns / _COLUMNS[gated])
    return rows * columns / (max(math.ceil(tiles / blocks), 1) * blocks * _ROWS * _COLUMNS[gated])
