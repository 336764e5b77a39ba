"""Activations, plain or gated, in one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..torch.activation import Activation
from .launch import await_inputs, overlapped


@triton.jit
def apply_activation(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        x = x * tl.sigmoid(x)
    elif KIND == "quick_gelu":
        x = x * tl.sigmoid(1.702 * x)
    elif KIND == "gelu_tanh":  # (1 + tanh(u)) / 2 = sigmoid(2u)
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    return x


@triton.jit
def weight_row(index: tl.tensor, outputs: int, GATED: tl.constexpr) -> tl.tensor:
    """The row of the weight behind a product's column `index`. If gated, each gate lies beside what it multiplies."""
    if GATED:
        return tl.minimum(index // 2, outputs - 1) + index % 2 * outputs
    else:
        return tl.minimum(index, outputs - 1)


@triton.jit
def activate_columns(y: tl.tensor, KIND: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """For a tile whose columns are in the order of `weight_row`."""
    if GATED:
        gate, up = y.reshape(y.shape[0], y.shape[1] // 2, 2).split()
        return apply_activation(gate, KIND) * up
    else:
        return apply_activation(y, KIND)


@triton.jit
def _activate(
    x: tl.tensor,
    out: tl.tensor,
    width: int,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    source = x + row * width * (2 if GATED else 1) + columns
    await_inputs(OVERLAP)
    y = apply_activation(tl.load(source, inside).to(tl.float32), KIND)
    if GATED:
        y *= tl.load(source + width, inside).to(tl.float32)
    tl.store(out + row * width + columns, y, inside)


def activate(x: Tensor, kind: Activation, gated: bool = False) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // (2 if gated else 1)
    out = torch.empty(rows, width, dtype=x.dtype, device=x.device)
    block = 1024
    _activate[rows, -(-width // block)](x.contiguous(), out, width, kind, gated, block, **overlapped(x.device))
    return out


@triton.jit
def _sigmoid_gate(
    x: tl.tensor, gates: tl.tensor, out: tl.tensor, width: int, stride: int, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    await_inputs(OVERLAP, RUN_AHEAD=True)
    gate = tl.sigmoid(tl.load(gates + row * stride + columns, inside, 0.0).to(tl.float32))
    tl.store(out + row * width + columns, tl.load(x + row * width + columns, inside).to(tl.float32) * gate, inside)


def sigmoid_gate(x: Tensor, gates: Tensor) -> Tensor:
    (rows, width), out, block = x.shape, x.new_empty(x.shape), 1024
    grid = rows, -(-width // block)
    _sigmoid_gate[grid](x.contiguous(), gates, out, width, gates.stride(0), block, **overlapped(x.device))
    return out
