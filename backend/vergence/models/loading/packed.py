"""The way of holding a matrix that the CPU's C kernels read."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vergence_kernels.cpu import matmul
from vergence_kernels.cpu.matmul import PackedWeight, arrange, padded_rows, room_for_packed
from vergence_kernels.ops import Ops, Products

from ...checkpoint import STORED_DTYPES, StoredTensor
from ..linear import InputOrder, LinearMethod, Matrix, Stack
from . import weights
from .quantized import LEVEL_DTYPES, Quantization
from .source import Source
from .weights import Table

Stored = Mapping[str, StoredTensor] | None  # None for random weights, which are bfloat16


class _Arena:
    """One allocation for all of a table's matrices, made when the first is loaded."""

    def __init__(self) -> None:
        self.sizes: list[int] = []

    @functools.cached_property
    def spans(self) -> tuple[Tensor, ...]:
        return room_for_packed(self.sizes)


@dataclass(frozen=True)
class PackedMethod(LinearMethod):
    held: torch.dtype
    arena: _Arena
    span: int

    def held_bytes(self, matrix: Matrix, dtype: torch.dtype) -> int:
        return padded_rows(matrix.rows) * matrix.columns * self.held.itemsize

    def load(self, matrix: Matrix, stack: Stack, dtype: torch.dtype) -> PackedWeight:
        return arrange(stack(matrix.sources, self.held), matrix.gated, self.arena.spans[self.span])

    def nbytes(self, weight: PackedWeight) -> int:
        return weight.values.nbytes

    def products(self, ops: Ops) -> Products:
        assert ops.packed
        return ops.packed


@dataclass(frozen=True)
class PackedLevels(PackedMethod):
    """The same for a quantized matrix."""

    quantization: Quantization

    def stored(self, matrix: Matrix) -> list[Source]:
        return self.quantization.stored(matrix)

    def input_order(self, matrix: Matrix, stack: Stack) -> InputOrder | None:
        return self.quantization.input_order(matrix, stack)

    def held_bytes(self, matrix: Matrix, dtype: torch.dtype) -> int:
        return padded_rows(matrix.rows) * self.quantization.row_bytes(matrix.columns)

    def load(self, matrix: Matrix, stack: Stack, dtype: torch.dtype) -> PackedWeight:
        own = self.quantization
        words = torch.cat(list(map(matmul.words_of, own.slabs(matrix, stack))))
        form = matmul.Quantization(self.held, own.group_size, own.rounds_to_int8)
        return replace(arrange(words, matrix.gated, self.arena.spans[self.span]), quantization=form)


def held_bytes(stored: Stored, table: Table, dtype: torch.dtype) -> int:
    return weights.held_bytes(for_c_kernels(table, dtype, stored), dtype)


def for_c_kernels(table: Table, dtype: torch.dtype, stored: Stored) -> Table:
    """The same table with its matrices packed."""
    if "embedding.weight" not in table and dtype != torch.float32:
        return table  # a tower always has many rows, for which the library's 16-bit instructions are faster
    table, arena = dict(table), _Arena()
    for name, matrix in table.items():
        if not isinstance(matrix, Matrix):
            continue
        if isinstance(own := matrix.method, Quantization):
            method: PackedMethod = PackedLevels(LEVEL_DTYPES[own.kind], arena, len(arena.sizes), own)
        else:
            kinds = {STORED_DTYPES[stored[source.name].dtype] if stored else "bfloat16" for source in matrix}
            # Widening is exact, so it can wait until the product.
            held = getattr(torch, kinds.pop()) if dtype == torch.float32 and len(kinds) == 1 else dtype
            method = PackedMethod(held, arena, len(arena.sizes))
        arena.sizes.append(method.held_bytes(matrix, dtype))
        table[name] = replace(matrix, method=method)
    return table
