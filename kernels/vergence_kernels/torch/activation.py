"""Activations, plain or gated."""

import math
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu"]

_FUSED: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}

# PyTorch's fused CPU activations finish an array with scalar code that rounds differently, so their bits depend
# on where an element sits. exp, erf and tanh do not.
_POSITION_FREE: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: x / (1 + torch.exp(-x)),
    "gelu": lambda x: 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "quick_gelu": lambda x: x / (1 + torch.exp(-1.702 * x)),
}


def activate(x: Tensor, kind: Activation, gated: bool = False, *, position_free: bool = False) -> Tensor:
    """`kind(x)`; if gated, `kind(left half) * right half`."""
    function = (_POSITION_FREE if position_free else _FUSED)[kind]
    if not gated:
        return function(x.float()).to(x.dtype)
    gate, up = x.float().chunk(2, dim=-1)
    return (function(gate) * up).to(x.dtype)


def sigmoid_gate(x: Tensor, gates: Tensor) -> Tensor:
    """`x * sigmoid(gates)`. The rows of `gates` may lie further apart."""
    return (x.float() / (1 + torch.exp(-gates.float()))).to(x.dtype)
