"""Which matrices the CPU's C kernels multiply, and the type that each is held in. See `vergence_kernels.c_kernels`."""

import re
from collections.abc import Callable, Mapping

import torch

from vergence_kernels.cpu.kernels import PackedWeight, arrange, padded_rows, room_for_packed

from ...checkpoint import STORED_DTYPES, StoredTensor
from . import weights
from .weights import Reader, Source, Table, Weights

Stored = Mapping[str, StoredTensor] | None  # None for random weights, which are bfloat16
_OF_A_BLOCK = re.compile(r"\d+\.(qkv|attention_out|mlp_in|mlp_out)\.weight")


def _held_types(stored: Stored, table: Table, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """For the blocks' plain matrices and the head."""

    def held(sources: list[Source]) -> torch.dtype:
        names = {STORED_DTYPES[stored[source.name].dtype] if stored else "bfloat16" for source in sources}
        # Widening is exact, so it can wait until the product.
        return getattr(torch, names.pop()) if dtype == torch.float32 and len(names) == 1 else dtype

    if "embedding" not in table and dtype != torch.float32:
        return {}  # a tower always has many rows, for which the library's 16-bit instructions are faster
    head = "head" if "head" in table else "embedding"
    return {name: held(sources) for name, sources in table.items() if name == head or _OF_A_BLOCK.fullmatch(name)}


def held_bytes(stored: Stored, table: Table, dtype: torch.dtype) -> int:
    """`weights.held_bytes`, for what `load` returns."""
    types = _held_types(stored, table, dtype)
    return sum(_sizes(table, types)) + weights.held_bytes(_without(table, types), dtype)


def load(
    stored: Stored, table: Table, read: Reader, dtype: torch.dtype, done: Callable[[int], None], gated: bool
) -> tuple[Weights, dict[str, PackedWeight]]:
    """`weights.load`, with the panels apart from the plain tensors."""
    panels, types, device = {}, _held_types(stored, table, dtype), torch.device("cpu")
    rooms = dict(zip(types, room_for_packed(_sizes(table, types)), strict=True))
    # A matrix is held twice while it is arranged, so the large ones go first, while most of the room is untouched.
    for name in sorted(types, key=lambda name: -len(rooms[name])):
        matrix = weights.load({name: table[name]}, read, types[name], device, done).pop(name)
        panels[name] = arrange(matrix, gated and ".mlp_in." in name, rooms[name])
        del matrix
    return weights.load(_without(table, types), read, dtype, device, done), panels


def _sizes(table: Table, types: Mapping[str, torch.dtype]) -> list[int]:
    return [
        padded_rows(sum(source.our_shape[0] for source in table[name])) * table[name][0].our_shape[1] * held.itemsize
        for name, held in types.items()
    ]


def _without(table: Table, names: Mapping[str, torch.dtype]) -> Table:
    return {name: sources for name, sources in table.items() if name not in names}
