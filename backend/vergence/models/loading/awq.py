"""AWQ's "gemm" format: the three tensors that it stores for a matrix, and their way into our 4-bit layout.

For a matrix of `outputs` by `inputs`, `qweight` is int32 `[inputs, outputs / 8]`, `qzeros` is int32
`[groups, outputs / 8]` and `scales` is `[groups, outputs]`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from vergence_kernels.torch.quantized import SLAB, pack

from ...errors import SetupError
from .weights import Role, Source, Table, Weights

PER_WORD = 8
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # of a word's eight outputs: the even ones fill its lower half


@dataclass(frozen=True)
class Awq:
    group_size: int
    spared: tuple[str, ...] = ()  # modules that were left unquantized

    def entries(self, ours: str, sources: list[Source]) -> Table:
        """What the table holds for a layer's matrix, given the `sources` of its unquantized form."""
        modules = [source.name.removesuffix(".weight") for source in sources]
        spared = [name for name in modules if any(f".{part.strip('.')}." in f".{name}." for part in self.spared)]
        if spared == modules:
            return {f"{ours}.weight": sources}
        if spared:
            raise SetupError(
                f"config.json leaves {spared[0]} unquantized but not {next(n for n in modules if n not in spared)}, "
                "and the two run as one matrix. Quantize both or neither."
            )
        forms: list[tuple[Role, str, int, int]] = [
            ("levels", "qweight", PER_WORD, 1),
            ("zero_points", "qzeros", PER_WORD, self.group_size),
            ("scales", "scales", 1, self.group_size),
        ]
        return {f"{ours}.{form[0]}": [_stored(source, *form) for source in sources] for form in forms}


def _stored(plain: Source, role: Role, suffix: str, outputs_each: int, inputs_each: int) -> Source:
    def shrunk(span: range | None, by: int) -> range | None:
        return None if span is None else range(span.start // by, span.stop // by)

    outputs, inputs = plain.shape[::-1] if plain.transposed else plain.shape
    name, shape = plain.name.removesuffix("weight") + suffix, (inputs // inputs_each, outputs // outputs_each)
    return Source(name, shape, shrunk(plain.rows, outputs_each), shrunk(plain.columns, inputs_each), True, role)


def repack(weights: Weights) -> None:
    """Turns each loaded triple into the `levels` and `scales` of a `Quantized`, a slab at a time."""
    for name in [key.removesuffix(".zero_points") for key in weights if key.endswith(".zero_points")]:
        words, zero_words, scales = (weights.pop(f"{name}.{role}") for role in ("levels", "zero_points", "scales"))
        height, groups = max(1, SLAB // (PER_WORD * words.shape[1])), scales.shape[1]
        slabs = [
            pack(_unpacked(levels).unflatten(1, (groups, -1)).transpose(0, 1), _unpacked(zeros).T, slab_scales.T)
            for levels, zeros, slab_scales in zip(
                words.split(height), zero_words.split(height), scales.split(PER_WORD * height), strict=True
            )
        ]
        weights[f"{name}.levels"] = torch.cat([slab.levels for slab in slabs], dim=1)
        weights[f"{name}.scales"] = torch.cat([slab.scales for slab in slabs], dim=1)


def _unpacked(words: Tensor) -> Tensor:
    """Eight rows of nibbles from each row of words."""
    return torch.stack([words >> shift for shift in _SHIFTS], dim=1).bitwise_and_(15).flatten(0, 1)
