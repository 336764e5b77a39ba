"""The published formats of quantized weights: the tensors that each stores for a matrix of N outputs and K inputs."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from vergence_kernels.torch.quantized import Levels

from ...errors import SetupError
from ..linear import PLAIN, InputOrder, LinearMethod, Matrix, Stack
from .quantized import Quantization
from .source import Role, Source

_PER_WORD = 8
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of each of a word's outputs
_READ_AS: dict[Role, torch.dtype] = {
    **{"levels": torch.int32, "zero_points": torch.int32, "int8": torch.int8, "fp8": torch.float8_e4m3fn},
    **{"scales": torch.float32, "wide_scales": torch.float32, "indices": torch.int64, "numbers": torch.float32},
}

Parts = dict[str, Tensor]  # by suffix
Forms = dict[str, tuple[Role, tuple[int, ...]]]
Unpacked = tuple[Tensor, Tensor, Tensor | None]  # the levels, the scales and any zero points, each with outputs first


@dataclass(frozen=True, kw_only=True)
class Format(Quantization):
    marks: ClassVar[tuple[str, ...]]  # suffixes that only a quantized matrix has
    groups_name: ClassVar[str] = ""  # the suffix of the tensor that gives each input's group, if there may be one
    block: tuple[int, int]  # the outputs and inputs that share a stored scale; 0 for all
    spared: tuple[str, ...] = ()  # patterns of the modules that the config leaves plain
    in_activation_order: bool = False  # says the config: then a group's inputs are no neighbours

    @abstractmethod
    def forms(self, stem: str, outputs: int, inputs: int) -> Forms: ...

    @abstractmethod
    def unpack(self, stem: str, parts: Parts) -> Unpacked: ...

    def covers(self, plain: Source) -> bool:
        """The tensors are the surer sign. A config lists modules under the names of the release that wrote it."""
        if any(_stem(plain) + mark in self.shapes for mark in self.marks):
            return True
        module = plain.name.removesuffix(".weight")
        return plain.name not in self.shapes and not any(re.search(pattern, module) for pattern in self.spared)

    def for_head(self, plain: Source) -> LinearMethod:
        return self if any(_stem(plain) + mark in self.shapes for mark in self.marks) else PLAIN

    def tensors(self, plain: Source) -> list[Source]:
        """Each is read whole, and cut once it is unpacked."""
        if plain.stacked:
            raise SetupError(f"{self.title} is supported only for experts that are stored one by one.")
        forms = self.forms(stem := _stem(plain), *_outputs_and_inputs(plain))
        return [Source(stem + suffix, shape, role=role) for suffix, (role, shape) in forms.items()]

    def read(self, plain: Source, stack: Stack) -> Iterator[Levels]:
        stem = _stem(plain)
        parts = {
            one.name.removeprefix(stem): stack([one], _READ_AS[one.role]).view(one.shape) for one in self.tensors(plain)
        }
        values, scales, zero_points = self.unpack(stem, parts)
        if (order := self._order(plain, parts.get(self.groups_name))) is not None:
            values = values[:, order]
        yield self.share(plain, values, scales, zero_points, self._block_of(*_outputs_and_inputs(plain)))

    def input_order(self, matrix: Matrix, stack: Stack) -> InputOrder | None:
        """Columns are sorted by their group as they load, so the kernels never meet activation order."""
        stored = [one for one in self.stored(matrix) if one.name.endswith(f".{self.groups_name}")]
        if not stored:
            return None
        first, groups = matrix.sources[0], stack(stored, torch.int64).view(len(stored), -1)
        if (others := (groups != groups[0]).any(1)).any():
            names = f"{stored[0].name} and {stored[int(others.int().argmax())].name}"
            raise SetupError(f"{names} differ, and the two run as one matrix. That is not supported.")
        if (order := self._order(first, groups[0])) is None:
            return None
        if ".experts." in first.name:
            raise SetupError(f"{stored[0].name} is in activation order, which is not supported for experts.")
        own = first.columns or range(len(order))
        return InputOrder(order[own.start : own.stop].int(), own, len(order))

    def blocks(self, outputs: int, inputs: int) -> tuple[int, int]:
        down, across = self._block_of(outputs, inputs)
        return -(-outputs // down), -(-inputs // across)

    def _block_of(self, outputs: int, inputs: int) -> tuple[int, int]:
        return self.block[0] or outputs, self.block[1] or inputs

    def _if_stored(self, stem: str, forms: Forms) -> Forms:
        return {suffix: form for suffix, form in forms.items() if stem + suffix in self.shapes}

    def _group_forms(self, stem: str, inputs: int) -> Forms:
        forms: Forms = {self.groups_name: ("indices", (inputs,))}
        return forms if self.in_activation_order and self.shapes else self._if_stored(stem, forms)

    def _order(self, plain: Source, groups: Tensor | None) -> Tensor | None:
        """The inputs, sorted by their group. None if they are so already."""
        if groups is None:
            return None
        ascending, order = groups.sort(stable=True)
        if (ascending != torch.arange(len(groups)).to(groups) // self._block_of(1, len(groups))[1]).any():
            raise SetupError(f"{_stem(plain)}{self.groups_name} is damaged: its groups are not all of one size.")
        return None if torch.equal(ascending, groups) else order


@dataclass(frozen=True, kw_only=True)
class Awq(Format):
    """Its "gemm" layout, which packs along the outputs."""

    title, marks = "AWQ", ("qweight",)

    def covers(self, plain: Source) -> bool:
        return not any(re.search(pattern, plain.name.removesuffix(".weight")) for pattern in self.spared)

    def forms(self, stem: str, outputs: int, inputs: int) -> Forms:
        groups, words = self.blocks(outputs, inputs)[1], outputs // _PER_WORD
        return {
            "qweight": ("levels", (inputs, words)),
            "qzeros": ("zero_points", (groups, words)),
            "scales": ("scales", (groups, outputs)),
        }

    def unpack(self, stem: str, parts: Parts) -> Unpacked:
        levels, zero_points = (
            _nibbles(parts[name]).unflatten(1, (-1, _PER_WORD))[..., _AWQ_ORDER].flatten(1).T
            for name in ("qweight", "qzeros")
        )
        return levels, parts["scales"].T, zero_points


@dataclass(frozen=True, kw_only=True)
class Gptq(Format):
    title, marks, groups_name = "GPTQ", ("qweight",), "g_idx"
    symmetric: bool
    zeros_less_one: bool  # as the first releases stored them

    def forms(self, stem: str, outputs: int, inputs: int) -> Forms:
        groups = self.blocks(outputs, inputs)[1]
        forms: Forms = {
            "qweight": ("levels", (inputs // _PER_WORD, outputs)),
            "qzeros": ("zero_points", (groups, outputs // _PER_WORD)),
            "scales": ("scales", (groups, outputs)),
        }
        return forms | self._group_forms(stem, inputs)

    def unpack(self, stem: str, parts: Parts) -> Unpacked:
        stored = _nibbles(parts["qzeros"]).T
        zero_points = torch.full_like(stored, 8) if self.symmetric else (stored + self.zeros_less_one) & 15
        # Some releases use the second convention without saying so. Symmetric, they mean 8 in either.
        if self.symmetric and self.shapes and not ((stored == 7).all() or (stored == 8).all()):
            raise SetupError(f"config.json calls GPTQ symmetric, but {stem}qzeros holds other zero points.")
        return _nibbles(parts["qweight"].T), parts["scales"].T, zero_points


@dataclass(frozen=True, kw_only=True)
class PackedIntegers(Format):
    """compressed-tensors' "pack-quantized". Its levels are offset, so that none is negative."""

    title, marks, groups_name = "compressed-tensors", ("weight_packed",), "weight_g_idx"
    symmetric: bool

    def forms(self, stem: str, outputs: int, inputs: int) -> Forms:
        blocks = self.blocks(outputs, inputs)
        forms: Forms = {
            "weight_packed": ("levels", (outputs, inputs // (_PER_WORD if self.kind == "int4" else 4))),
            "weight_scale": ("wide_scales", blocks),
        }
        if not self.symmetric:
            forms["weight_zero_point"] = ("zero_points", (-(-outputs // _PER_WORD), blocks[1]))
        return forms | self._group_forms(stem, inputs) | self._if_stored(stem, {"weight_shape": ("indices", (2,))})

    def unpack(self, stem: str, parts: Parts) -> Unpacked:
        words, scales = parts["weight_packed"], parts["weight_scale"]
        if self.kind == "int8":
            return (words.view(torch.uint8) ^ 128).view(torch.int8), scales, None
        eights = torch.full_like(scales, 8, dtype=torch.uint8)
        return _nibbles(words), scales, eights if self.symmetric else _nibbles(parts["weight_zero_point"].T).T


@dataclass(frozen=True, kw_only=True)
class Scaled(Format):
    """FP8 or int8 in the plain weight's place. Its scales multiply, even where they are called `inv`."""

    title, marks = "8-bit quantization", ("weight_scale", "weight_scale_inv", "_scale_inv")
    scale_name: str = "weight_scale"

    def forms(self, stem: str, outputs: int, inputs: int) -> Forms:
        scales: tuple[int, ...] = self.blocks(outputs, inputs)
        if (stored := self.shapes.get(stem + self.scale_name)) in ((), (1,)) and scales == (1, 1):
            scales = stored
        role: Role = "fp8" if self.kind == "fp8" else "int8"
        return {"weight": (role, (outputs, inputs)), self.scale_name: ("wide_scales", scales)}

    def unpack(self, stem: str, parts: Parts) -> Unpacked:
        return parts["weight"], torch.atleast_2d(parts[self.scale_name]), None

    def tensors(self, plain: Source) -> list[Source]:
        if not plain.stacked:
            return super().tensors(plain)
        blocks = self.blocks(*_outputs_and_inputs(plain))[:: -1 if plain.transposed else 1]
        scales = Source(f"{plain.name}_scale_inv", (plain.shape[0], *blocks), role="wide_scales")
        return [Source(plain.name, plain.shape, role="fp8"), scales]

    def read(self, plain: Source, stack: Stack) -> Iterator[Levels]:
        if not plain.stacked:
            yield from super().read(plain, stack)
            return
        both = (stack([one], _READ_AS[one.role]).view(one.shape) for one in self.tensors(plain))
        values, scales = (one.mT if plain.transposed else one for one in both)
        yield self.share(plain, values, scales, None, self._block_of(*values.shape[1:]))


def _stem(plain: Source) -> str:
    return plain.name.removesuffix("weight")


def _outputs_and_inputs(plain: Source) -> tuple[int, int]:
    first, second = plain.shape[-2:]
    return (second, first) if plain.transposed else (first, second)


def _nibbles(words: Tensor) -> Tensor:
    """Eight for each word of a row, the lowest first."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), dim=2).flatten(1)
