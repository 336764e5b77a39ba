"""`matmul.py`'s products for a weight of 4-bit levels.

Along the summed axis each row is cut into *groups*. A group has one scale and one zero point, and a level in it
stands for `(level - zero point) * scale`. A k-split holds whole groups.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from . import matmul
from .activation import Activation, activate

GROUP_SIZES = (32, 64, 128)
SLAB = 2**21  # PyTorch expands about this many weights at a time


@dataclass(frozen=True)
class Quantized:
    """Laid out so that a warp reads one run of memory, and a mask leaves two neighbours in a register."""

    levels: Tensor  # int16 [groups, rows, group size / 4]: nibble j of word i is column j * (group size / 4) + i
    scales: Tensor  # int32 [groups, rows]: a float32, whose lowest four bits are the zero point

    @property
    def group_size(self) -> int:
        return 4 * self.levels.shape[2]

    @property
    def shape(self) -> tuple[int, int]:
        groups, rows = self.scales.shape
        return rows, groups * self.group_size

    def slabs(self) -> Iterator["Quantized"]:
        height = max(1, SLAB // self.shape[1] // 16) * 16
        return map(Quantized, self.levels.split(height, 1), self.scales.split(height, 1))


def pack(levels: Tensor, zero_points: Tensor, scales: Tensor) -> Quantized:
    """From `[groups, rows, group size]` and twice `[groups, rows]`. 16-bit scales stay exact."""
    a, b, c, d = levels.to(torch.int16).chunk(4, dim=2)
    words = a | b << 4 | c << 8 | d << 12
    return Quantized(words.contiguous(), (scales.float().view(torch.int32) | zero_points.int()).contiguous())


def dequantize(weight: Quantized, dtype: torch.dtype) -> Tensor:
    """The plain matrix: exact in float32, and otherwise rounded once."""
    words, scales = weight.levels.transpose(0, 1), weight.scales.T[:, :, None]
    values = torch.cat([words >> shift for shift in (0, 4, 8, 12)], dim=2).bitwise_and_(15).float()
    return values.sub_((scales & 15).float()).mul_((scales & -16).view(torch.float32)).flatten(1).to(dtype)


def library_linear(
    x: Tensor, weight: Quantized, bias: Tensor | None = None, activation: Activation | None = None, gated: bool = False
) -> Tensor:
    y = _by_slabs(weight, x.dtype, lambda slab: F.linear(x, slab))
    y = y if bias is None else y.add_(bias)
    return activate(y, activation, gated) if activation else y


def library_k_splits(x: Tensor, weight: Quantized, split_bounds: tuple[int, ...]) -> Tensor:
    return library_linear(x, weight)[None]


def linear(
    x: Tensor, weight: Quantized, bias: Tensor | None = None, activation: Activation | None = None, gated: bool = False
) -> Tensor:
    return matmul.finish(k_splits(x, weight, (0, x.shape[1]))[0], bias, activation, gated).to(x.dtype)


def k_splits(x: Tensor, weight: Quantized, split_bounds: tuple[int, ...]) -> Tensor:
    return _by_slabs(weight, torch.float32, lambda slab: matmul.k_splits(x, slab, split_bounds))


def _by_slabs(weight: Quantized, dtype: torch.dtype, product: Callable[[Tensor], Tensor]) -> Tensor:
    return torch.cat([product(dequantize(slab, dtype)) for slab in weight.slabs()], dim=-1)
