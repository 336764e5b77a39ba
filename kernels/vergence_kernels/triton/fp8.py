"""Rounds activations to FP8, for a product in that arithmetic."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, overlapped


@triton.jit
def _round_rows(
    x: tl.tensor, levels: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    first, column = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, BLOCK)
    chunks = ()  # type: tl.tuple
    largest = tl.full((BLOCK,), 2.0**-60, tl.float32)  # not 0, for a row of zeros
    await_inputs(OVERLAP)
    for done in tl.static_range(0, WIDTH, BLOCK):
        chunks += (tl.load(x + first + done + column, column < WIDTH - done, 0.0),)
        largest = tl.maximum(largest, tl.abs(chunks[done // BLOCK].to(tl.float32)))
    scale = tl.max(largest) / 448
    tl.store(scales + tl.program_id(0), scale)
    for done in tl.static_range(0, WIDTH, BLOCK):
        values = chunks[done // BLOCK].to(tl.float32) * (1 / scale)
        tl.store(levels + first + done + column, values.to(tl.float8e4nv), column < WIDTH - done)


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """The levels, and a float32 scale for each row, which makes its largest number 448."""
    levels, scales = x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(len(x), dtype=torch.float32)
    warps = 4 if x.shape[1] <= 8192 else 8
    _round_rows[(len(x),)](
        x.contiguous(), levels, scales, x.shape[1], 512 * warps, num_warps=warps, **overlapped(x.device)
    )
    return levels, scales
