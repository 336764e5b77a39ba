"""Quantized matrices. Each format reads its tensors into `Levels`, so the kernels know only three kinds of number."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from vergence_kernels.ops import Ops, Products
from vergence_kernels.torch.quantized import GROUP_SIZES, SLAB, Levels, Quantized, pack

from ..linear import PLAIN, LinearMethod, Matrix, Stack
from .source import Source

Kind = Literal["int4", "int8", "fp8"]
Shapes = Mapping[str, tuple[int, ...]]
LEVEL_DTYPES: dict[Kind, torch.dtype] = {"int4": torch.uint8, "int8": torch.int8, "fp8": torch.float8_e4m3fn}


@dataclass(frozen=True, kw_only=True)
class Quantization(LinearMethod):
    """How a decoder's matrices are quantized, and the `LinearMethod` of those that are."""

    title: ClassVar[str]
    kind: Kind
    group_size: int = 0  # the kernels'. A stored scale that covers more columns is repeated
    rounds_inputs: bool = False  # whether the activations may be rounded too: to FP8 if the weights are, else to int8
    shapes: Shapes = field(default_factory=dict, compare=False)  # of the stored tensors, once they are known

    @abstractmethod
    def covers(self, plain: Source) -> bool:
        """Whether this matrix of a layer is quantized."""

    @abstractmethod
    def tensors(self, plain: Source) -> list[Source]:
        """What is read in its place."""

    @abstractmethod
    def read(self, plain: Source, stack: Stack) -> Iterator[Levels]:
        """Its rows, in any number of pieces."""

    @property
    def rounds_to_int8(self) -> bool:
        """With the C kernels."""
        return self.rounds_inputs and self.kind != "fp8"

    @property
    def rounds_to_fp8(self) -> bool:
        """With a GPU's FP8 arithmetic, whose kernel takes the largest group at a time."""
        return self.rounds_inputs and self.kind == "fp8" and self.group_size == max(GROUP_SIZES)

    def for_head(self, plain: Source) -> LinearMethod:
        return PLAIN

    def stored(self, matrix: Matrix) -> list[Source]:
        return [source for plain in matrix.sources for source in self.tensors(plain)]

    def row_bytes(self, columns: int) -> int:
        """The levels, and a float32 scale for each group, whose spare bits take any zero point."""
        return columns // (2 if self.kind == "int4" else 1) + 4 * (columns // self.group_size)

    def held_bytes(self, matrix: Matrix, dtype: torch.dtype) -> int:
        return matrix.rows * self.row_bytes(matrix.columns)

    def expanded_bytes(self, matrix: Matrix, dtype: torch.dtype) -> int:
        return PLAIN.held_bytes(matrix, dtype)

    def slabs(self, matrix: Matrix, stack: Stack) -> Iterator[Levels]:
        height = max(1, SLAB // matrix.columns)
        for piece in (piece for plain in matrix.sources for piece in self.read(plain, stack)):
            for first in range(0, len(piece.values), height):
                values, scales, zero_points = (None if one is None else one[first : first + height] for one in piece)
                assert values is not None and scales is not None
                yield Levels(values, scales, zero_points)

    def load(self, matrix: Matrix, stack: Stack, dtype: torch.dtype) -> Quantized:
        slabs = list(map(pack, self.slabs(matrix, stack)))
        levels, scales = torch.cat([slab.levels for slab in slabs], 1), torch.cat([slab.scales for slab in slabs], 1)
        return Quantized(levels, scales, self.rounds_to_fp8)

    def nbytes(self, weight: Quantized) -> int:
        return weight.levels.nbytes + weight.scales.nbytes

    def products(self, ops: Ops) -> Products:
        return ops.quantized

    def share(
        self, plain: Source, values: Tensor, scales: Tensor, zero_points: Tensor | None, block: tuple[int, int]
    ) -> Levels:
        """The rows and columns that `plain` names, of `[..., outputs, inputs]` whose every `block` has one scale."""
        (outputs, inputs), size = values.shape[-2:], self.group_size
        rows, columns = plain.rows or range(outputs), plain.columns or range(inputs)
        down, across = (
            torch.arange(span.start, max(span.start, min(span.stop, whole)), step, device=values.device) // each
            for span, whole, step, each in ((rows, outputs, 1, block[0]), (columns, inputs, size, block[1]))
        )

        def padded(part: Tensor, width: int) -> Tensor:
            return F.pad(part, (0, width - part.shape[-1], 0, len(rows) - part.shape[-2])).reshape(-1, width)

        def by_group(numbers: Tensor) -> Tensor:
            return padded(numbers[..., down, :][..., across], len(columns) // size)

        own = values.view(torch.uint8)[..., rows.start : rows.stop, columns.start : columns.stop]
        own = padded(own, len(columns)).view(values.dtype).unflatten(1, (-1, size))
        return Levels(own, by_group(scales.float()), None if zero_points is None else by_group(zero_points))
