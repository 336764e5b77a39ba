"""Reads tensors a few rows at a time, from safetensors and from pickles, so that memory does not grow with a model."""

import math
import pickle
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vergence import SetupError
from vergence.inspection import MIB, StoredTensor, one_line

TORCH_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
    **{"BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
}
SPELLING = {dtype: name for name, dtype in TORCH_DTYPES.items()}  # safetensors'
_CHUNK = 4 * MIB  # numbers
_MAPPED_BYTES = 128 * MIB


@dataclass(frozen=True)
class Weight:
    """One tensor of the copy."""

    stored: StoredTensor
    dtype: str  # to be written
    file: str  # the source's file in whose copy it belongs
    update: Callable[[Tensor, slice], Tensor] | None = None  # given some rows and their place
    new_shape: tuple[int, ...] | None = None  # if `update` changes it

    @property
    def shape(self) -> tuple[int, ...]:
        return self.new_shape or self.stored.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape) * TORCH_DTYPES[self.dtype].itemsize


def is_pickle(file: Path | str) -> bool:
    return str(file).endswith(".bin")


def unpickle(file: Path) -> dict[str, Tensor]:
    """Runs no code. The values are mapped, not read, except in the format from before PyTorch 1.6."""
    try:
        found = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        raise SetupError(
            f"{file.name} is damaged, or holds objects other than tensors, whose loading could run code. "
            "Get the weights in safetensors form."
        ) from error
    except Exception as error:  # a damaged archive raises many kinds
        raise SetupError(f"{file.name} cannot be read ({one_line(error)[:80]}). Download it again.") from error
    if not isinstance(found, dict) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) and tensor.dtype in SPELLING and not tensor.is_sparse
        for name, tensor in found.items()
    ):
        raise SetupError(f"{file.name} is not a plain dictionary of tensors. Save the model's state_dict alone.")
    return found


def pickled_tensors(file: Path) -> list[StoredTensor]:
    return [StoredTensor(file, name, tuple(t.shape), SPELLING[t.dtype]) for name, t in unpickle(file).items()]


class Reader:
    def __init__(self) -> None:
        self._file: Path | None = None
        self._pickled: dict[str, Tensor] = {}
        self._touched = 0

    def chunks(self, tensor: StoredTensor) -> Iterator[tuple[slice, Tensor]]:
        if not tensor.shape or 0 in tensor.shape:
            yield slice(None), self.read(tensor)
            return
        step = max(1, _CHUNK // math.prod(tensor.shape[1:]))
        step += -step % 8 if len(tensor.shape) == 2 else 0  # zero points are packed for eight rows at a time
        for start in range(0, tensor.shape[0], step):
            rows = slice(start, min(start + step, tensor.shape[0]))
            yield rows, self.read(tensor, rows)

    def read(self, tensor: StoredTensor, rows: slice | None = None) -> Tensor:
        if is_pickle(tensor.file):
            return self._from_pickle(tensor, rows)
        try:
            with safe_open(tensor.file, "pt") as file:  # mapped anew each time, so that read pages do not pile up
                return file.get_tensor(tensor.name) if rows is None else file.get_slice(tensor.name)[rows]
        except (SafetensorError, OSError) as error:
            raise SetupError(f"{tensor.name} cannot be read from {tensor.file}: {one_line(error)}.") from error

    def equal(self, one: StoredTensor, other: StoredTensor) -> bool:
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        return all(a.equal(b) for (_, a), (_, b) in zip(self.chunks(one), Reader().chunks(other), strict=True))

    def _from_pickle(self, tensor: StoredTensor, rows: slice | None) -> Tensor:
        if tensor.file != self._file or (self._touched > _MAPPED_BYTES and zipfile.is_zipfile(tensor.file)):
            self._pickled = {}  # first, so that two files are never held at once
            self._file, self._pickled, self._touched = tensor.file, unpickle(tensor.file), 0
        values = self._pickled[tensor.name].detach()
        values = values if rows is None else values[rows]
        self._touched += values.nbytes
        return values


def raw(values: Tensor) -> memoryview:
    return values.contiguous().reshape(-1).view(torch.uint8).numpy().data
