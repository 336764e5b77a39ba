"""Calls a C kernel. Its one argument is a *job*: a struct, declared both in C and beside the function that fills it."""

import ctypes
import math
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor, get_num_threads

from .library import library

i64, double, pointer = ctypes.c_int64, ctypes.c_double, ctypes.c_void_p
_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


def struct(name: str, /, **fields: type) -> Any:
    """The C struct of that name. A field that is left out is zero, and a misspelt one is an error."""
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items()), "__slots__": ()})


Array = struct("Array", start=pointer, type=i64)
_LEFT_OUT = Array()


class Recorder(Protocol):
    def note(self, kernel: Any, job: ctypes.Structure, constants: tuple[Tensor, ...]) -> None: ...

    def room(self, size: int) -> Tensor: ...


recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
own_threads = ContextVar("own_threads", default=0)  # in place of PyTorch's count. No result's bits depend on it


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """For a kernel to write to. A graph that is being recorded supplies the memory."""
    if graph := recorder.get():
        return graph.room(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
    return torch.empty(shape, dtype=dtype)


def run(name: str, job: Any, *constants: Tensor) -> None:
    """A kernel returns null, or else says which index is out of range. Then it has touched nothing outside.

    `constants` are inputs that were made for this job alone, which a graph must keep alive.
    """
    kernel = getattr(library(), name)
    kernel.restype, job.threads = ctypes.c_char_p, own_threads.get() or get_num_threads()
    if refusal := kernel(ctypes.byref(job)):
        raise IndexError(refusal.decode())
    if graph := recorder.get():
        graph.note(kernel, job, constants)


def array(tensor: Tensor | None) -> Any:
    if tensor is None:
        return _LEFT_OUT
    assert tensor.is_contiguous()
    return Array(tensor.data_ptr(), _TYPES[tensor.dtype])


def strided(tensor: Tensor) -> Any:
    """For a job that also takes the stride of the first axis."""
    return Array(tensor.data_ptr(), _TYPES[tensor.dtype])


def address(tensor: Tensor, dtype: torch.dtype = torch.int32) -> int:
    assert tensor.dtype is dtype and tensor.is_contiguous()
    return tensor.data_ptr()
