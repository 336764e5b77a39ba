"""Launches matmul.cu: in FP8, and where it is faster than the library's product followed by an activation."""

import functools
import math
from collections.abc import Callable
from ctypes import c_int, c_void_p
from typing import Any

import torch
from torch import Tensor

from ..torch.activation import Activation
from ..torch.quantized import Quantized
from ..triton.fp8 import round_rows
from ..triton.launch import gpu
from . import nvrtc
from .driver import SHARED_BYTES, SLAB, WARPGROUP, Kernel, tensor_map

_ROWS = 128
_COLUMNS = {False: 160, True: 192}  # of a tile of the weight, by whether it is gated
_LEAST_USE = 0.7  # of the tensor cores. Below that, the library's many tile shapes gain more than its activation costs


def source(dtype: torch.dtype, activation: Activation | None, gated: bool, fp8: bool = False) -> str:
    columns = _COLUMNS[gated]
    slots = (SHARED_BYTES // (2 * SLAB) - 2) // (_ROWS + columns)
    constants: dict[str, int | str] = {"COLUMNS": columns, "SLOTS": slots, "GATED": gated, "FP8": fp8}
    multiply = nvrtc.wgmma("multiply", columns, a_in_registers=False, b_transposed=True, fp8=fp8)
    return nvrtc.source_of("matmul", dtype, constants | {"ACTIVATION": activation or "identity"}, multiply)


@functools.cache
def _kernel(dtype: torch.dtype, activation: Activation | None, gated: bool, fp8: bool, device: torch.device) -> Kernel:
    return Kernel(source(dtype, activation, gated, fp8), "matmul", 3 * WARPGROUP, device)


def _launch(kernel: Kernel, x: Tensor, weight: Tensor, gated: bool, out: Tensor, *bias_and_scales: Any) -> Tensor:
    """The factors are seen as 16-bit numbers."""
    (rows, depth), (height, width) = x.shape, weight.shape
    ending = (c_void_p * 4)(*(None if part is None else part.data_ptr() for part in (*bias_and_scales, out)))
    kernel(
        gpu(x.device).multiprocessors,
        tensor_map(x.data_ptr(), (depth, rows), (depth,), (_ROWS,)),
        tensor_map(weight.data_ptr(), (width, height), (weight.stride(0),), (_COLUMNS[gated] // 2,)),
        *(ending, c_int(rows), c_int(out.shape[1]), c_int(depth)),
    )
    return out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, gated: bool = False) -> Tensor:
    """The widths of `x` and of the result are multiples of 8."""
    kernel, out = _kernel(x.dtype, activation, gated, False, x.device), x.new_empty(len(x), len(weight) // (1 + gated))
    return _launch(kernel, x.contiguous(), weight, gated, out, bias, None, None)


def fp8_linear(
    x: Tensor, weight: Quantized, bias: Tensor | None = None, activation: Activation | None = None, gated: bool = False
) -> Tensor:
    """For a weight that `rounds_inputs`. The result's width is a multiple of 8."""
    kernel, (levels, scales) = _kernel(x.dtype, activation, gated, True, x.device), round_rows(x)
    left, right = levels.view(torch.int16), weight.levels.flatten(0, 1).view(torch.int16)
    out = x.new_empty(len(x), weight.shape[0] // (1 + gated))
    return _launch(kernel, left, right, gated, out, bias, scales, weight.scales)


def where_faster(other: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A product that is `linear` for the shapes that suit it, and `other` for the rest."""

    def product(
        x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None, gated: bool = False
    ) -> Tensor:
        if activation and x.shape[1] % 8 == 0 and len(weight) % (16 if gated else 8) == 0:
            _kernel(x.dtype, activation, gated, False, x.device)  # a warm-up with few rows thus starts the compiler
            if _use(len(x), len(weight), gated, gpu(x.device).multiprocessors) >= _LEAST_USE:
                return linear(x, weight, bias, activation, gated)
        return other(x, weight, bias, activation, gated)

    return product


def _use(rows: int, columns: int, gated: bool, blocks: int) -> float:
    """The share of the work that is not spent on ragged tiles, or idle in the last wave."""
    tiles = math.ceil(rows / _ROWS) * math.ceil(columns / _COLUMNS[gated])
    return rows * columns / (max(math.ceil(tiles / blocks), 1) * blocks * _ROWS * _COLUMNS[gated])
