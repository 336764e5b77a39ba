"""`prepare --quantization`: rounds the layers' matrices as the engine would, and stores them as compressed-tensors."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vergence import SetupError
from vergence.inspection import Family, Levels, rounded

from .draft import Draft
from .findings import counted
from .values import TORCH_DTYPES, Weight

_NARROWEST = 64  # outputs. Other engines' kernels take no fewer, and such a matrix saves nothing
_CONTAINERS = re.compile(r"^(model\.|language_model\.)*")


def quantize(draft: Draft, family: Family, choice: str) -> None:
    """The head stays plain, since few engines read another."""
    family = family.quantized_to(choice)
    quantization = family.decoder.quantization
    assert quantization
    sources = [one for one in family.quantized_sources() if one.name not in (family.head, family.embedding)]
    if odd := next((source for source in sources if source.stacked or source.transposed), None):
        remedy = "Give --quantization when the model starts instead."
        raise SetupError(f"compressed-tensors cannot hold {odd.name}, which is not a plain linear layer.", remedy)
    names = {source.name for source in sources if source.shape[0] >= _NARROWEST or "in_proj" not in source.name}
    ignored = {
        _pattern(name, family)
        for name, source in family.sources().items()
        if name not in names and len(source.shape) == 2
    }
    weights: dict[str, Weight] = {}
    for name, weight in draft.weights.items():
        parts = _parts(weight, quantization.kind, quantization.group_size) if name in names else {"": weight}
        weights |= {name + suffix: part for suffix, part in parts.items()}
    draft.weights = weights
    settings = _settings(choice, quantization.group_size) | {"ignore": ["lm_head", *sorted(ignored)]}
    draft.put("config.json", draft.config.values | {"quantization_config": settings})
    draft.changes.append(f"Round {counted(len(names), 'tensor')} to {choice}, stored as compressed-tensors.")


def _parts(weight: Weight, kind: Any, group_size: int) -> dict[str, Weight]:
    """By what follows the plain tensor's name."""
    outputs, inputs = weight.stored.shape

    def part(dtype: str, shape: tuple[int, ...], pick: Callable[[Levels], Tensor]) -> Weight:
        def update(values: Tensor, rows: slice) -> Tensor:
            values = (weight.update(values, rows) if weight.update else values).to(TORCH_DTYPES[weight.dtype])
            return pick(rounded(values.float(), kind, group_size))

        return replace(weight, dtype=dtype, update=update, new_shape=shape)

    def shape_once(_: Tensor, rows: slice) -> Tensor:
        return torch.tensor([] if rows.start else [outputs, inputs])

    groups = 1 if kind == "fp8" else inputs // group_size
    parts = {
        "_scale": part("F32" if weight.dtype == "F32" else "BF16", (outputs, groups), lambda levels: levels.scales)
    }
    if kind == "fp8":
        return parts | {"": part("F8_E4M3", (outputs, inputs), lambda levels: levels.values)}
    parts["_shape"] = replace(weight, dtype="I64", update=shape_once, new_shape=(2,))
    if kind == "int8":
        return parts | {"_packed": part("I32", (outputs, inputs // 4), _offset_bytes)}
    parts["_packed"] = part("I32", (outputs, inputs // 8), lambda levels: _words(levels.values.flatten(1)))
    return parts | {"_zero_point": part("I32", (-(-outputs // 8), groups), _packed_zero_points)}


def _offset_bytes(levels: Levels) -> Tensor:
    return (levels.values.view(torch.uint8) ^ 128).view(torch.int32)


def _packed_zero_points(levels: Levels) -> Tensor:
    assert levels.zero_points is not None
    return _words(torch.nn.functional.pad(levels.zero_points.T, (0, -len(levels.values) % 8))).T


def _words(nibbles: Tensor) -> Tensor:
    return (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).contiguous().view(torch.int32)


def _pattern(name: str, family: Family) -> str:
    """For a plain matrix, under whichever prefixes a release of transformers gives its module."""
    module, layers = name.removesuffix(".weight"), f"{family.names.body}{family.names.layers}."
    if module.startswith(layers):
        return rf"re:.*\.{re.escape(module.removeprefix(layers).partition('.')[2])}$"
    own = module.removeprefix(family.names.body) if name in (family.embedding, family.head) else module
    return rf"re:(.*\.)?{re.escape(_CONTAINERS.sub('', own).partition('.')[0])}(\..*)?$"


def _settings(choice: str, group_size: int) -> dict[str, Any]:
    scheme: dict[str, Any] = {"targets": ["Linear"], "input_activations": None}
    if choice == "fp8":
        numbers = {"type": "float", "num_bits": 8, "symmetric": True}
        scheme["weights"] = numbers | {"strategy": "channel"}
    else:
        numbers = {"type": "int", "num_bits": int(choice[-1]), "symmetric": choice == "int8"}
        scheme["weights"] = numbers | {"strategy": "group", "group_size": group_size}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized" if choice == "fp8" else "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
    }
