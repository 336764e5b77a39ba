import torch
from torch import Tensor

from ..torch.activation import Activation
from .jobs import Array, array, empty, i64, run, strided, struct

KINDS = {None: 0, "silu": 1, "gelu": 2, "gelu_tanh": 3, "quick_gelu": 4}
Activating = struct("Activating", x=Array, out=Array, rows=i64, width=i64, gated=i64, kind=i64, threads=i64)
Gating = struct("Gating", x=Array, gates=Array, out=Array, rows=i64, width=i64, gate_stride=i64, threads=i64)


def activate(x: Tensor, kind: Activation | None, gated: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    """With no `kind`, it only converts to `dtype`, in a way that a `CpuGraph` records."""
    rows, width = x.shape[0], x.shape[1] // (1 + gated)
    x, out = x.contiguous(), empty(rows, width, dtype=dtype or x.dtype)
    job = Activating(x=array(x), out=array(out), rows=rows, width=width, gated=gated, kind=KINDS[kind])
    run("activate_rows", job)
    return out


def sigmoid_gate(x: Tensor, gates: Tensor) -> Tensor:
    assert x.shape == gates.shape
    (rows, width), out = x.shape, empty(*x.shape, dtype=x.dtype)
    job = Gating(x=array(x), gates=strided(gates), out=array(out), rows=rows, width=width, gate_stride=gates.stride(0))
    run("sigmoid_gate", job)
    return out
