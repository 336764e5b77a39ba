"""The float32 matrices that a quantized model stands for, which the reference runs in its place."""

from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor

from ..families.family import Family
from ..models.loading.formats import Awq, Format, Gptq
from ..models.loading.rounding import rounded

Read = Callable[[str], Tensor]
_IN_ORDER, _AWQ_ORDER = tuple(range(8)), (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble that holds each of a word's numbers
_COMPANIONS = ("qzeros", "scales", "g_idx", "scale", "scale_inv", "zero_point", "weight_shape")


def dequantized(form: Format, names: Collection[str], read: Read) -> Iterator[tuple[str, Tensor]]:
    """It shares no code with the engine's readers, so that a fault there shows."""
    for name in names:
        stem = name.removesuffix("qweight").removesuffix("weight_packed")
        groups = next((read(stem + end) for end in ("g_idx", "weight_g_idx") if stem + end in names), None)
        if name.endswith("qweight"):
            yield f"{stem}weight", _awq_or_gptq(form, stem, read, groups)
        elif name.endswith("weight_packed"):
            bits, scales = int(form.kind[-1]), read(f"{stem}weight_scale")
            middle = torch.full(scales.shape, 2 ** (bits - 1))
            if f"{stem}weight_zero_point" in names:
                middle = _numbers(read(f"{stem}weight_zero_point").T).T[: len(scales)]
            levels = _numbers(read(name), bits)
            yield (
                f"{stem}weight",
                (levels - _spread(middle, levels, form, groups)) * _spread(scales, levels, form, groups),
            )
        elif scale := next((name + end for end in ("_scale", "_scale_inv") if name + end in names), None):
            yield name, (levels := read(name).float()) * _spread(read(scale), levels, form)
        elif not any(_is_companion(name, end, names) for end in _COMPANIONS):
            yield name, read(name)


def as_rounded_on_load(family: Family, names: Collection[str], read: Read) -> Iterator[tuple[str, Tensor]]:
    ways = {source.name: (source, method) for source, method in family.quantized_sources().items()}
    for name in names:
        tensor = read(name)
        if way := ways.get(family.published(name)):
            source, method = way
            rows = tensor.float().mT if source.transposed else tensor.float()
            rows = rounded(rows.reshape(-1, rows.shape[-1]), method.kind, method.group_size).plain().view(rows.shape)
            tensor = rows.mT if source.transposed else rows
        yield name, tensor


def _is_companion(name: str, end: str, names: Collection[str]) -> bool:
    module = name.rpartition(".")[0]
    is_quantized = any(f"{module}.{mark}" in names for mark in ("qweight", "weight_packed", "weight_scale"))
    return name.endswith(end) and (is_quantized or end == "scale_inv")


def _awq_or_gptq(form: Format, stem: str, read: Read, groups: Tensor | None) -> Tensor:
    order, words = _AWQ_ORDER if isinstance(form, Awq) else _IN_ORDER, read(f"{stem}qweight")
    levels = _numbers(words, order=order).T if isinstance(form, Awq) else _numbers(words.T)
    zeros = _numbers(read(f"{stem}qzeros"), order=order).T
    if isinstance(form, Gptq):
        zeros = torch.full_like(zeros, 8) if form.symmetric else (zeros + form.zeros_less_one) % 16
    return (levels - _spread(zeros, levels, form, groups)) * _spread(read(f"{stem}scales").T, levels, form, groups)


def _numbers(words: Tensor, bits: int = 4, order: tuple[int, ...] = _IN_ORDER) -> Tensor:
    return torch.stack([words >> bits * at & 2**bits - 1 for at in order[: 32 // bits]], dim=-1).flatten(1)


def _spread(scales: Tensor, levels: Tensor, form: Format, groups: Tensor | None = None) -> Tensor:
    """One for each level."""
    if groups is not None:
        return scales.float()[:, groups.long()]
    scales = torch.atleast_2d(scales.float())
    for axis, side in zip((-2, -1), form.block, strict=True):
        scales = scales.repeat_interleave(side or levels.shape[axis], axis).narrow(axis, 0, levels.shape[axis])
    return scales
