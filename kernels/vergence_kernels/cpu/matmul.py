"""Products with a weight that is packed for the CPU's registers."""

import functools
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..torch.activation import Activation
from ..torch.quantized import Levels
from . import jobs
from .activation import KINDS, activate
from .jobs import Array, address, array, empty, i64, pointer, run, struct

Weight = struct(
    "Weight", values=Array, panels=i64, outputs=i64, depth=i64, gated=i64, stride=i64, levels=i64, group_size=i64
)
Arranging = struct("Arranging", weight=Weight, matrix=pointer, threads=i64)
LookUp = struct("LookUp", weight=Weight, out=pointer, rows=pointer, count=i64, threads=i64)
Taking = struct("Taking", x=Array, out=pointer, columns=pointer, rows=i64, width=i64, count=i64, threads=i64)
Product = struct(
    "Product",
    weight=Weight,
    x=pointer,
    bias=Array,
    out=Array,
    rows=i64,
    start=i64,
    stop=i64,
    activation=i64,
    threads=i64,
    rounded=pointer,
)
LEVELS = {torch.uint8: 1, torch.int8: 2, torch.float8_e4m3fn: 3}  # by the dtype of `Levels.values`
ROUNDED, _ROUNDED_BYTES = 32, 40  # the numbers of `x` that share a scale where it is rounded, and their room


class Quantization(NamedTuple):
    dtype: torch.dtype  # of `Levels.values`
    group_size: int
    rounds_inputs: bool = False  # to 8 bits, for the CPU's integer dot products

    @property
    def words(self) -> int:
        """That a group takes."""
        return 1 + self.group_size // (8 if self.dtype == torch.uint8 else 4)


@dataclass(frozen=True)
class PackedWeight:
    """A weight in the order that `c/matmul.c` reads it: in any of the three dtypes, or quantized."""

    values: Tensor  # [panels, depth, two vectors' lanes]
    outputs: int
    gated: bool
    quantization: Quantization | None = None  # then `values` are the words of `c/quantized.h`

    @functools.cached_property
    def in_c(self) -> Any:
        (panels, stride, _), form = self.values.shape, self.quantization
        depth, levels = (stride // form.words * form.group_size, LEVELS[form.dtype]) if form else (stride, 0)
        return Weight(
            array(self.values), panels, self.outputs, depth, self.gated, stride, levels, form.group_size if form else 0
        )

    def __len__(self) -> int:
        return self.outputs

    def look_up(self, rows: Tensor) -> Tensor:
        """Those rows of the plain matrix, for an embedding that is also the head."""
        rows, out = rows.long().contiguous(), self.values.new_empty(len(rows), self.values.shape[1])
        run("look_up", LookUp(weight=self.in_c, out=out.data_ptr(), rows=rows.data_ptr(), count=len(rows)))
        if not (form := self.quantization):
            return out
        assert form.dtype != torch.uint8, "an embedding keeps 8 bits"
        words = out.unflatten(1, (-1, form.words))
        return Levels(words[..., 1:].view(form.dtype), words[..., 0]).plain()


def padded_rows(rows: int) -> int:
    """Whole pairs of the widest panels, so that a weight takes the same bytes on every CPU."""
    return rows + -rows % 64


def room_for_packed(sizes: list[int]) -> tuple[Tensor, ...]:
    """Spans of so many bytes, cut from one allocation. On huge pages, which that allows, they are read faster."""
    room = torch.empty(sum(sizes), dtype=torch.uint8)
    jobs.library().prefer_huge_pages(pointer(room.data_ptr()), i64(len(room)))
    return room.split(sizes)


def arrange(weight: Tensor, gated: bool = False, room: Tensor | None = None) -> PackedWeight:
    weight, height = weight.contiguous(), 2 * jobs.library().lanes()
    shape = padded_rows(len(weight)) // height, weight.shape[1], height
    values = weight.new_empty(shape) if room is None else room.view(weight.dtype).view(shape)
    packed = PackedWeight(values, len(weight) // (1 + gated), gated)
    run("arrange", Arranging(weight=packed.in_c, matrix=weight.data_ptr()))
    return packed


def words_of(rows: Levels) -> Tensor:
    """The matrix that `arrange` takes for a quantized weight. It is float32 in name only."""
    levels = rows.values.contiguous()
    if rows.zero_points is not None:
        low, high = levels.unflatten(2, (-1, 2, 4)).unbind(3)
        levels = (low | high << 4).flatten(2)
    return torch.cat((rows.scale_words[..., None], levels.view(torch.int32)), 2).flatten(1).view(torch.float32)


def linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    gated: bool = False,
) -> Tensor:
    assert gated == weight.gated
    out = empty(x.shape[0], weight.outputs, dtype=x.dtype)
    _product(x, weight, bias, out, 0, x.shape[1], activation)
    return out


def k_splits(x: Tensor, weight: PackedWeight, split_bounds: tuple[int, ...]) -> Tensor:
    out = empty(len(split_bounds) - 1, x.shape[0], weight.outputs)
    for split, (start, stop) in zip(out, pairwise(split_bounds), strict=True):
        _product(x, weight, None, split, start, stop)
    return out


def one_split(x: Tensor, weight: PackedWeight, split_bounds: tuple[int, ...]) -> Tensor:
    """`k_splits` for callers that need only their sum."""
    out = empty(1, x.shape[0], weight.outputs)
    _product(x, weight, None, out, 0, x.shape[1])
    return out


def take_columns(x: Tensor, columns: Tensor) -> Tensor:
    x, out = x.contiguous(), empty(len(x), len(columns), dtype=x.dtype)
    run("take_columns", Taking(array(x), out.data_ptr(), address(columns), *x.shape, len(columns)))
    return out


def library_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None, gated: bool = False
) -> Tensor:
    """For a plain weight: PyTorch's product, and an activation that makes no float32 copies."""
    y = F.linear(x, weight, bias)
    return activate(y, activation, gated) if activation else y


def _product(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    out: Tensor,
    start: int,
    stop: int,
    activation: Activation | None = None,
) -> None:
    x = x.contiguous() if x.dtype is torch.float32 else activate(x, None, dtype=torch.float32)
    rows, depth = x.shape
    assert stop <= depth == weight.in_c.depth and not (start | stop) % (weight.in_c.group_size or 1)
    job = Product(
        weight=weight.in_c,
        x=address(x, torch.float32),
        bias=array(bias),
        out=array(out),
        rows=rows,
        start=start,
        stop=stop,
        activation=KINDS[activation],
    )
    if (form := weight.quantization) and form.rounds_inputs:
        rounded = empty(x.numel() // ROUNDED, _ROUNDED_BYTES, dtype=torch.uint8)
        job.rounded = rounded.data_ptr()
    run("product", job)
