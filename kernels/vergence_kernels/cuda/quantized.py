"""Quantized products on a Hopper GPU. `torch/matmul.py` documents these functions."""

from torch import Tensor

from ..torch.activation import Activation
from ..torch.matmul import FEW_ROWS
from ..torch.quantized import Quantized
from ..triton import quantized as quantized_triton
from .matmul import fp8_linear
from .quantized_matvec import project


def linear(
    x: Tensor, weight: Quantized, bias: Tensor | None = None, activation: Activation | None = None, gated: bool = False
) -> Tensor:
    product = fp8_linear if _in_fp8(x, weight) else quantized_triton.fastest_linear
    return product(x, weight, bias, activation, gated)


def k_splits(x: Tensor, weight: Quantized, split_bounds: tuple[int, ...]) -> Tensor:
    if len(x) == 1:
        return project(x, weight)[None]
    if _in_fp8(x, weight):
        return fp8_linear(x, weight)[None]
    return quantized_triton.fastest_k_splits(x, weight, split_bounds)


def _in_fp8(x: Tensor, weight: Quantized) -> bool:
    """Fewer rows are bound by reading the weight, so rounding them would gain nothing."""
    return weight.rounds_inputs and len(x) > FEW_ROWS and weight.shape[0] % 16 == 0
