"""Calls a C kernel. Its one argument is a *job*: a struct, declared both in C and beside the function that fills it."""

import ctypes
from contextvars import ContextVar
from typing import Any, NamedTuple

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


class Call(NamedTuple):
    kernel: Any
    job: ctypes.Structure
    written: tuple[Tensor, ...]  # kept alive, since the job holds only their addresses


recorded_calls: ContextVar[list[Call] | None] = ContextVar("recorded_calls", default=None)


def run(name: str, job: Any, *written: Tensor) -> None:
    """A kernel returns null, or else says which index is out of range. Then it has touched nothing outside."""
    kernel = getattr(library(), name)
    kernel.restype, job.threads = ctypes.c_char_p, get_num_threads()
    if refusal := kernel(ctypes.byref(job)):
        raise IndexError(refusal.decode())
    if (calls := recorded_calls.get()) is not None:
        calls.append(Call(kernel, job, written))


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
