"""AWQ's "gemm" format: the three tensors that it stores for a matrix, and their way into our 4-bit layout.

For a matrix of `outputs` by `inputs`, `qweight` is int32 `[inputs, outputs / 8]`, `qzeros` is int32
`[groups, outputs / 8]` and `scales` is `[groups, outputs]`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from vergence_kernels.ops import Ops, Products
from vergence_kernels.torch.quantized import SLAB, Quantized, pack

from ...errors import SetupError
from ..linear import PLAIN, LinearMethod, Matrix, Stack
from .source import Role, Source

PER_WORD = 8
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # of a word's eight outputs: the even ones fill its lower half


@dataclass(frozen=True)
class Awq(LinearMethod):
    group_size: int
    spared: tuple[str, ...] = ()  # modules that were left unquantized

    def method_for(self, sources: list[Source]) -> LinearMethod:
        modules = [source.name.removesuffix(".weight") for source in sources]
        spared = [name for name in modules if any(f".{part.strip('.')}." in f".{name}." for part in self.spared)]
        if spared and spared != modules:
            raise SetupError(
                f"config.json leaves {spared[0]} unquantized but not {next(n for n in modules if n not in spared)}, "
                "and the two run as one matrix.",
                "Quantize both or neither.",
            )
        return PLAIN if spared else self

    def stored(self, matrix: Matrix) -> list[Source]:
        return [source for sources in self._triple(matrix) for source in sources]

    def held_bytes(self, matrix: Matrix, dtype: torch.dtype) -> int:
        """Half a byte for each weight, and a float32 scale for each group, whose spare bits take the zero point."""
        return matrix.rows * (matrix.columns // 2 + 4 * (matrix.columns // self.group_size))

    def expanded_bytes(self, matrix: Matrix, dtype: torch.dtype) -> int:
        return PLAIN.held_bytes(matrix, dtype)

    def load(self, matrix: Matrix, stack: Stack, dtype: torch.dtype) -> Quantized:
        words, zero_words, scales = map(stack, self._triple(matrix), (torch.int32, torch.int32, torch.float32))
        height, groups = max(1, SLAB // (PER_WORD * words.shape[1])), scales.shape[1]
        slabs = [
            pack(_unpacked(levels).unflatten(1, (groups, -1)).transpose(0, 1), _unpacked(zeros).T, slab_scales.T)
            for levels, zeros, slab_scales in zip(
                words.split(height), zero_words.split(height), scales.split(PER_WORD * height), strict=True
            )
        ]
        return Quantized(torch.cat([slab.levels for slab in slabs], 1), torch.cat([slab.scales for slab in slabs], 1))

    def nbytes(self, weight: Quantized) -> int:
        return weight.levels.nbytes + weight.scales.nbytes

    def products(self, ops: Ops) -> Products:
        return ops.four_bit

    def _triple(self, matrix: Matrix) -> list[list[Source]]:
        forms: list[tuple[Role, str, int, int]] = [
            ("levels", "qweight", PER_WORD, 1),
            ("zero_points", "qzeros", PER_WORD, self.group_size),
            ("scales", "scales", 1, self.group_size),
        ]
        return [[_stored(source, *form) for source in matrix.sources] for form in forms]


def _stored(plain: Source, role: Role, suffix: str, outputs_each: int, inputs_each: int) -> Source:
    def shrunk(span: range | None, by: int) -> range | None:
        return None if span is None else range(span.start // by, span.stop // by)

    outputs, inputs = plain.shape[::-1] if plain.transposed else plain.shape
    name, shape = plain.name.removesuffix("weight") + suffix, (inputs // inputs_each, outputs // outputs_each)
    return Source(name, shape, shrunk(plain.rows, outputs_each), shrunk(plain.columns, inputs_each), True, role)


def _unpacked(words: Tensor) -> Tensor:
    """Eight rows of nibbles from each row of words."""
    return torch.stack([words >> shift for shift in _SHIFTS], dim=1).bitwise_and_(15).flatten(0, 1)
