"""`matmul.py`'s products for a weight of 4-bit or 8-bit levels.

Along the summed axis each row is cut into *groups*. A group has one scale and, in 4 bits, one zero point. A level in it
stands for `(level - zero point) * scale`. A k-split holds whole groups.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import matmul
from .activation import Activation, activate

GROUP_SIZES = (32, 64, 128)
SLAB = 2**21  # PyTorch expands about this many weights at a time


class Levels(NamedTuple):
    """Some rows of a quantized matrix, in no kernel's order."""

    values: Tensor  # [rows, groups, group size]: uint8 from 0 to 15, int8, or float8_e4m3fn
    scales: Tensor  # float32 [rows, groups]
    zero_points: Tensor | None = None  # the same shape, for 4 bits

    @property
    def scale_words(self) -> Tensor:
        """int32: a float32, whose lowest four bits are any zero point. 16-bit scales stay exact."""
        words = self.scales.float().view(torch.int32)
        return words if self.zero_points is None else words & -16 | self.zero_points.int()

    def plain(self) -> Tensor:
        """float32 `[rows, columns]`."""
        values = self.values.float() if self.zero_points is None else self.values.float() - self.zero_points[..., None]
        return values.mul_(self.scales[..., None]).flatten(1)


@dataclass(frozen=True)
class Quantized:
    """Laid out so that a warp reads one run of memory, and a mask leaves two neighbours in a register."""

    # [groups, rows, group size] of int8, or of uint8 that holds FP8. In 4 bits it is int16 [groups, rows, a quarter of
    # that], and nibble j of word i is column j * (group size / 4) + i.
    levels: Tensor
    scales: Tensor  # [groups, rows] of `Levels.scale_words`
    rounds_inputs: bool = False  # to FP8, if the GPU can. Only for FP8 in groups of 128, with one scale for a whole row

    @property
    def group_size(self) -> int:
        return self.levels.shape[2] * (4 if self.levels.dtype == torch.int16 else 1)

    @property
    def shape(self) -> tuple[int, int]:
        groups, rows = self.scales.shape
        return rows, groups * self.group_size

    def slabs(self) -> Iterator["Quantized"]:
        height = max(1, SLAB // self.shape[1] // 16) * 16
        return map(Quantized, self.levels.split(height, 1), self.scales.split(height, 1))


def pack(rows: Levels) -> Quantized:
    levels = rows.values.transpose(0, 1)
    if rows.zero_points is not None:
        a, b, c, d = levels.to(torch.int16).chunk(4, dim=2)
        levels = a | b << 4 | c << 8 | d << 12
    elif levels.is_floating_point():
        levels = levels.view(torch.uint8)
    return Quantized(levels.contiguous(), rows.scale_words.T.contiguous())


def dequantize(weight: Quantized, dtype: torch.dtype) -> Tensor:
    """The plain matrix: with 16-bit scales exact in float32, and otherwise rounded once."""
    levels, scales = weight.levels.transpose(0, 1), weight.scales.T
    if levels.dtype == torch.int16:
        nibbles = torch.cat([levels >> shift for shift in (0, 4, 8, 12)], dim=2).bitwise_and_(15)
        return Levels(nibbles, (scales & -16).view(torch.float32), scales & 15).plain().to(dtype)
    levels = levels.view(torch.float8_e4m3fn) if levels.dtype == torch.uint8 else levels
    return Levels(levels, scales.view(torch.float32)).plain().to(dtype)


def look_up(rows: Tensor, weight: Quantized) -> Tensor:
    return dequantize(Quantized(weight.levels[:, rows], weight.scales[:, rows]), torch.float32)


def expanding(experts: Callable[..., Tensor]) -> Any:
    """Plain weights' `experts` for quantized ones. It expands a layer's or, for few rows, one for each choice."""

    def mix(x: Tensor, routes: Any, inputs: Quantized, outputs: Quantized, *others: Any) -> Tensor:
        count, pairs = outputs.shape[0] // x.shape[1], routes.ids.numel()
        if 2 * pairs <= count:
            chosen = routes.ids.flatten()
            inputs, outputs = _of_experts(inputs, 2, count, chosen), _of_experts(outputs, 1, count, chosen)
            routes = routes._replace(ids=torch.arange(pairs, dtype=torch.int32, device=x.device).view_as(routes.ids))
        return experts(x, routes, dequantize(inputs, x.dtype), dequantize(outputs, x.dtype), *others)

    return mix


def _of_experts(weight: Quantized, halves: int, count: int, chosen: Tensor) -> Quantized:
    by_expert = halves, count, weight.shape[0] // (halves * count)
    parts = (part.unflatten(1, by_expert).index_select(2, chosen) for part in (weight.levels, weight.scales))
    return Quantized(*(part.flatten(1, 3) for part in parts))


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
