"""`--quantization`: plain weights, rounded to the nearest level as they load."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vergence_kernels.torch.quantized import SLAB, Levels

from ..linear import LinearMethod, Stack
from .quantized import Kind, Quantization
from .source import Source

_READ_AT_ONCE = 2**25  # numbers
_CLIPPINGS = (1.0, 0.94, 0.88)  # giving up a group's extremes can serve its other weights better
_TINY = 2.0**-60  # the scale of a group of zeros


@dataclass(frozen=True, kw_only=True)
class Rounding(Quantization):
    title = "--quantization"

    def covers(self, plain: Source) -> bool:
        return True

    def for_head(self, plain: Source) -> LinearMethod:
        """In 4 bits it would cost more accuracy than all the layers do."""
        return replace(self, kind="int8", rounds_inputs=self.rounds_to_int8)

    def tensors(self, plain: Source) -> list[Source]:
        """Whole rows, since FP8 has one scale for each."""
        return [replace(plain, columns=None)]

    def read(self, plain: Source, stack: Stack) -> Iterator[Levels]:
        (whole,) = self.tensors(plain)
        (height, inputs), own = whole.our_shape, replace(plain, rows=None)
        rows, step = whole.rows or range(height), max(1, _READ_AT_ONCE // inputs)
        in_turns = [replace(whole, rows=rows[first : first + step]) for first in range(0, height, step)]
        for source in [whole] if plain.stacked else in_turns:
            for slab in stack([source], torch.float32).split(max(1, SLAB // inputs)):
                values, scales, zero_points = rounded(slab, self.kind, self.group_size)
                yield self.share(own, values.flatten(1), scales, zero_points, (1, values.shape[2]))


def rounded(weight: Tensor, kind: Kind, group_size: int) -> Levels:
    """Of float32 `[rows, columns]`. Scales are exact in bfloat16. In FP8 a whole row is one group."""
    groups = weight.unflatten(1, (-1, weight.shape[1] if kind == "fp8" else group_size))
    if kind == "int4":
        return _in_4_bits(groups)
    most = 448 if kind == "fp8" else 127
    scales = _narrow(groups.abs().amax(2) / most)
    levels = (groups / scales[..., None]).clamp_(-most, most)
    return Levels(levels.to(torch.float8_e4m3fn) if kind == "fp8" else levels.round_().to(torch.int8), scales)


def _in_4_bits(groups: Tensor) -> Levels:
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)

    def levels(scales: Tensor, zero_points: Tensor) -> Tensor:
        return (groups / scales).round_().add_(zero_points).clamp_(0, 15)

    zero_points = (15 * low / (low - high).clamp(max=-_TINY)).round().nan_to_num()
    best, least = low, torch.full_like(low, math.inf)
    for share in _CLIPPINGS:
        scales = _narrow(share * (high - low) / 15)
        error = levels(scales, zero_points).sub_(zero_points).mul_(scales).sub_(groups).square_().sum(2, keepdim=True)
        best, least = best.where(error >= least, scales), least.minimum(error)
    return Levels(levels(best, zero_points).to(torch.uint8), best[..., 0], zero_points[..., 0].to(torch.uint8))


def _narrow(scales: Tensor) -> Tensor:
    return scales.clamp(min=_TINY).bfloat16().float()
