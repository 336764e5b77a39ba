"""Tables from a checkpoint's tensors to ours. The loader, the memory plan and the checks all read the same table."""

import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from ...checkpoint import StoredTensor
from ...errors import SetupError

Role = Literal["numbers", "levels", "zero_points", "scales"]  # the last three make up a quantized matrix


class _Form(NamedTuple):
    stored: tuple[str, ...]  # the types that a file may hold it in
    loaded: torch.dtype | None  # None: the model's dtype
    kept: bool = True


_FORMS: dict[Role, _Form] = {
    "numbers": _Form(("F64", "F32", "F16", "BF16"), None),
    "levels": _Form(("I32",), torch.int32),
    "zero_points": _Form(("I32",), torch.int32, kept=False),  # they move into the scales' spare bits
    "scales": _Form(("F16", "BF16"), torch.float32),
}


@dataclass(frozen=True)
class Source:
    """A stored tensor, or the part that one rank needs. Rows and columns are ours: counted after any transposition."""

    name: str
    shape: tuple[int, ...]  # as stored
    rows: range | None = None
    columns: range | None = None
    transposed: bool = False
    role: Role = "numbers"

    @property
    def index(self) -> tuple[slice, ...]:
        spans = (self.columns, self.rows) if self.transposed else (self.rows, self.columns)
        return tuple(slice(None) if s is None else slice(s.start, s.stop) for s in spans)[: len(self.shape)]

    @property
    def our_shape(self) -> tuple[int, ...]:
        """A convolution's kernel becomes a matrix, as does a table that was stored as a batch of one."""
        shape = self.shape[1:] if len(self.shape) == 3 and self.shape[0] == 1 else self.shape
        rows, *rest = shape[::-1] if self.transposed else shape
        rows = rows if self.rows is None else len(self.rows)
        return (rows, math.prod(rest) if self.columns is None else len(self.columns)) if rest else (rows,)


Table = dict[str, list[Source]]  # each of our tensors is its sources, one below the other
Weights = dict[str, Tensor]
Reader = Callable[[Source], Tensor]


def whole(ours: str, theirs: str, shape: tuple[int, ...], bias: bool) -> Table:
    """A layer that every rank holds in full."""
    table = {f"{ours}.weight": [Source(f"{theirs}.weight", shape)]}
    return table | {f"{ours}.bias": [Source(f"{theirs}.bias", shape[:1])]} if bias else table


def parameters(table: Table) -> int:
    return sum(math.prod(source.our_shape) for sources in table.values() for source in sources)


def held_bytes(table: Table, dtype: torch.dtype) -> int:
    """What the table takes on the device, in a model that runs in `dtype`."""
    sources = [(source, _FORMS[source.role]) for sources in table.values() for source in sources]
    return sum(math.prod(source.our_shape) * (form.loaded or dtype).itemsize for source, form in sources if form.kept)


def check_tensors(tables: Iterable[Table], stored: Mapping[str, StoredTensor]) -> None:
    """Raises `SetupError` unless the checkpoint holds exactly the tensors of `tables`."""
    wanted = {source.name: source for table in tables for sources in table.values() for source in sources}
    found = [(name, stored[name]) for name in wanted if name in stored]
    left_over = [tensor.name for name, tensor in stored.items() if name not in wanted]
    faults = {
        "quantized, which only the decoder's layers can be, and only as 'quantization_config' says": [
            name for name in left_over if name.endswith(".qweight")
        ],
        "missing": [name for name in wanted if name not in stored],
        "left over": left_over,
        "of the wrong shape": [
            f"{tensor.name} is {list(tensor.shape)}, not {list(wanted[name].shape)}"
            for name, tensor in found
            if tensor.shape != wanted[name].shape
        ],
        "not in a type that we run": [
            f"{tensor.name} is {tensor.dtype}, not {' or '.join(types)}"
            for name, tensor in found
            if tensor.dtype not in (types := _FORMS[wanted[name].role].stored)
        ],
    }
    listed = [
        f"{len(names)} {fault} ({', '.join(names[:3])}{', ...' if len(names) > 3 else ''})"
        for fault, names in faults.items()
        if names
    ]
    if listed:
        raise SetupError(
            f"The tensors do not match config.json: {'; '.join(listed)}. Take both from the same checkpoint."
        )


def load(table: Table, read: Reader, dtype: torch.dtype, device: torch.device, done: Callable[[int], None]) -> Weights:
    """Copies each slice straight to its place on the device, and tells `done` how many numbers that was."""
    weights = {}
    for name, sources in table.items():
        heights = [source.our_shape[0] for source in sources]
        loaded = _FORMS[sources[0].role].loaded or dtype
        weights[name] = torch.empty(sum(heights), *sources[0].our_shape[1:], dtype=loaded, device=device)
        for source, target in zip(sources, weights[name].split(heights), strict=True):
            values = read(source)
            target.copy_((values.T if source.transposed else values).reshape(target.shape))
            if loaded == torch.float16 != values.dtype and target.isinf().any() and not values.isinf().any():
                raise SetupError(f"{source.name} holds values too large for float16. Choose bfloat16 or float32.")
            done(target.numel())
    return weights


def file_reader(stored: Mapping[str, StoredTensor]) -> Reader:
    def read(source: Source) -> Tensor:
        tensor = stored[source.name]
        with safe_open(tensor.file, "pt") as file:  # mapped anew each time, so that read pages do not pile up
            return file.get_slice(tensor.name)[source.index]

    return read


def random_reader(device: torch.device) -> Reader:
    """Weights that follow from their names: the same model at every `--tp`, and exact in bfloat16 and float32."""

    def read(source: Source) -> Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(source.name.encode()))
        if source.role in ("levels", "zero_points"):
            words = torch.empty(source.shape, dtype=torch.int32, device=device)
            return words.random_(-(2**31), 2**31, generator=generator)[source.index]
        values = torch.empty(source.shape, dtype=torch.bfloat16, device=device)
        if source.role == "scales":  # with such levels, the same spread as the other weights'
            return values.uniform_(0.002, 0.004, generator=generator)[source.index]
        is_norm_scale = len(source.shape) == 1 and source.name.endswith(".weight")
        return values.normal_(1.0 if is_norm_scale else 0.0, 0.02, generator=generator)[source.index]

    return read
