"""Tables from a checkpoint's tensors to ours. The loader, the memory plan and the checks all read the same table."""

import functools
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from vergence_kernels.ops import Ops

from ...checkpoint import StoredTensor
from ...errors import SetupError
from ..linear import PLAIN, InputOrder, LinearMethod, Matrix, Projection
from .source import Source

Table = dict[str, list[Source] | Matrix]  # each of our tensors is its sources, one below the other
Reader = Callable[[Source], Tensor]

_MAPPED_NUMBERS = 2**26


class Weights(dict[str, Tensor]):
    """A loaded table. Its `Matrix` entries are reached through `projection`."""

    def __init__(self) -> None:
        self.matrices: dict[str, tuple[LinearMethod, Any, InputOrder | None]] = {}

    @property
    def nbytes(self) -> int:
        matrices = sum(method.nbytes(weight) for method, weight, _ in self.matrices.values())
        return matrices + sum(tensor.nbytes for tensor in self.values())

    def projection(self, name: str, ops: Ops) -> Projection:
        """A matrix is handed over, so that one which its layer then pads is not held twice."""
        key = f"{name}.weight"
        method, weight, order = self.matrices.pop(key, None) or (PLAIN, self[key], None)
        return Projection(weight, self.get(f"{name}.bias"), method, method.products(ops), order)

    def under(self, prefix: str) -> "Weights":
        """Those whose names start so, without the prefix."""
        some = Weights()
        some.update({name.removeprefix(prefix): self[name] for name in self if name.startswith(prefix)})
        some.matrices = {name.removeprefix(prefix): m for name, m in self.matrices.items() if name.startswith(prefix)}
        return some


def whole(ours: str, theirs: str, shape: tuple[int, ...], bias: bool) -> Table:
    """A layer that every rank holds in full."""
    table: Table = {f"{ours}.weight": [Source(f"{theirs}.weight", shape)]}
    return table | {f"{ours}.bias": [Source(f"{theirs}.bias", shape[:1])]} if bias else table


def parameters(table: Table) -> int:
    return sum(source.size for sources in table.values() for source in sources)


def held_bytes(table: Table, dtype: torch.dtype) -> int:
    """What the table takes on the device, in a model that runs in `dtype`."""
    return sum(_held_bytes(entry, dtype) for entry in table.values())


def expanded_bytes(table: Table, dtype: torch.dtype, fused: bool) -> int:
    """The largest plain copy that a product makes of a quantized matrix. Triton's make none of experts."""
    matrices = (m for m in table.values() if isinstance(m, Matrix) and not (fused and m.of_experts))
    return max((matrix.method.expanded_bytes(matrix, dtype) for matrix in matrices), default=0)


def _held_bytes(entry: list[Source] | Matrix, dtype: torch.dtype) -> int:
    if isinstance(entry, Matrix):
        return entry.method.held_bytes(entry, dtype)
    return sum(source.size for source in entry) * _held_dtype(entry, dtype).itemsize


def _held_dtype(sources: list[Source], dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if sources[0].float32 else dtype


def load(table: Table, read: Reader, dtype: torch.dtype, device: torch.device, done: Callable[[int], None]) -> Weights:
    """Copies each slice straight to its place on the device, and tells `done` how many numbers that was."""

    def stack(sources: list[Source], held: torch.dtype) -> Tensor:
        heights = [source.our_shape[0] for source in sources]
        stacked = torch.empty(sum(heights), *sources[0].our_shape[1:], dtype=held, device=device)
        for source, target in zip(sources, stacked.split(heights), strict=True):
            values = read(source)
            values = values.to(device).mT if source.transposed else values  # a GPU transposes faster
            if values.numel() == target.numel():
                target.view(values.shape).copy_(values)
            else:
                target.zero_()[: len(values), : values.shape[1]] = values
            if held == torch.float16 != values.dtype and target.isinf().any() and not values.isinf().any():
                raise SetupError(f"{source.name} holds values too large for float16.", "Choose bfloat16 or float32.")
            done(target.numel())
        return stacked

    weights = Weights()
    # A method may hold a matrix twice while it rearranges it, so the large ones go first, while there is room.
    for name, entry in sorted(table.items(), key=lambda item: -_held_bytes(item[1], dtype)):
        if isinstance(entry, Matrix):
            order = entry.method.input_order(entry, stack)
            weights.matrices[name] = entry.method, entry.method.load(entry, stack, dtype), order
        else:
            weights[name] = stack(entry, _held_dtype(entry, dtype))
    return weights


def file_reader(stored: Mapping[str, StoredTensor]) -> Reader:
    """A file is mapped anew now and then, so that read pages do not pile up.

    Not each time: its header takes milliseconds, and experts that are stored one by one are some 30,000 tensors.
    """
    opened, touched = functools.cache(functools.partial(safe_open, framework="pt")), 0

    def read(source: Source) -> Tensor:
        nonlocal touched
        tensor = stored[source.name]
        values = opened(tensor.file).get_slice(tensor.name)[source.index or ...]
        if (touched := touched + math.prod(tensor.shape)) > _MAPPED_NUMBERS:
            opened.cache_clear()
            touched = 0
        return values

    return read


def random_reader(device: torch.device) -> Reader:
    """Weights that follow from their names: the same model at every `--tp`, and exact in bfloat16 and float32."""

    def read(source: Source) -> Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(source.name.encode()))
        if source.role in ("levels", "zero_points"):
            words = torch.empty(source.shape, dtype=torch.int32, device=device)
            return words.random_(-(2**31), 2**31, generator=generator)[source.index]
        values = torch.empty(source.shape, dtype=torch.bfloat16, device=device)
        if source.role in ("int8", "fp8"):
            dtype = torch.int8 if source.role == "int8" else torch.float8_e4m3fn
            return values.normal_(0, 6, generator=generator).to(dtype)[source.index]
        if source.role.endswith("scales"):  # with such levels, the same spread as the other weights'
            return values.uniform_(0.002, 0.004, generator=generator)[source.index]
        if not source.shape and source.name.endswith(("_min", "_max")):  # bounds, within which a layer clamps
            return values.fill_(4.0 if source.name.endswith("_max") else -4.0)
        is_norm_scale = len(source.shape) == 1 and source.name.endswith((".weight", "_scalar"))
        return values.normal_(1.0 if is_norm_scale else 0.0, 0.02, generator=generator)[source.index]

    return read
