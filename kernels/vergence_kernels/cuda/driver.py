"""Loads and launches compiled kernels through CUDA's driver, on PyTorch's current stream."""

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from ctypes import POINTER, Structure, addressof, byref, c_char, c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import Any

import torch

from . import nvrtc

SHARED_BYTES = 227 * 1024  # all that one block can have
WARPGROUP = 128  # threads
SLAB = 64  # columns that the copy engine moves at a time: 128 bytes, the span of its swizzle

# From cuda.h.
_MAX_DYNAMIC_SHARED_BYTES, _PROGRAMMATIC_STREAM_SERIALIZATION = 8, 6
_UINT16, _SWIZZLE_128_BYTES, _L2_PROMOTION_128_BYTES = 1, 3, 2

TensorMap = c_char * 128
only_compiling = ContextVar("only_compiling", default=False)  # while it is set, no kernel is launched


class _Attribute(Structure):
    _fields_ = (("id", c_uint64), ("value", c_int * 16))


class _Launch(Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


_OVERLAPPED = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))
_compilers = ThreadPoolExecutor(thread_name_prefix="nvrtc")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        _driver().cuGetErrorString(status, byref(text := c_char_p()))
        raise RuntimeError(f"CUDA error in {name}: {(text.value or b'unknown').decode()}")


class Kernel:
    """It compiles in the background, and its first launch waits for that.

    It may be scheduled while the kernel before it still runs, so it must call `await_inputs`.
    """

    def __init__(
        self, source: str, name: str, threads: int, device: torch.device, shared_bytes: int = SHARED_BYTES
    ) -> None:
        self._name, self._threads, self._device, self._shared_bytes = name, threads, device, shared_bytes
        self._cubin = _compilers.submit(nvrtc.cubin, source)

    def __call__(self, blocks: int, *arguments: Any) -> None:
        """`arguments` are ctypes values."""
        if only_compiling.get():
            return
        stream = torch.cuda.current_stream(self._device).cuda_stream
        launch = _Launch((blocks, 1, 1), (self._threads, 1, 1), self._shared_bytes, stream, _OVERLAPPED, 1)
        pointers = (c_void_p * len(arguments))(*map(addressof, arguments))
        _call("cuLaunchKernelEx", byref(launch), self._handle, pointers, None)

    @functools.cached_property
    def _handle(self) -> c_void_p:
        library, handle = c_void_p(), c_void_p()
        _call("cuLibraryLoadData", byref(library), self._cubin.result(), None, None, 0, None, None, 0)
        _call("cuLibraryGetKernel", byref(handle), library, self._name.encode())
        _call("cuKernelSetAttribute", _MAX_DYNAMIC_SHARED_BYTES, self._shared_bytes, handle, self._device.index)
        return handle


@functools.lru_cache(1024)
def tensor_map(address: int, shape: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]) -> Any:
    """Describes a tensor of 16-bit numbers to the copy engine.

    The contiguous axis comes first in `shape`. `strides` and `box` leave it out: a box is always `SLAB` wide.
    """
    room, axes = ctypes.create_string_buffer(192), len(shape)
    described = TensorMap.from_buffer(room, -addressof(room) % 64)
    wide, narrow = c_uint64 * axes, c_uint * axes
    _call(
        "cuTensorMapEncodeTiled",
        *(byref(described), _UINT16, axes, c_void_p(address), wide(*shape), wide(*(2 * step for step in strides))),
        *(narrow(SLAB, *box), narrow(*[1] * axes), 0, _SWIZZLE_128_BYTES, _L2_PROMOTION_128_BYTES, 0),
    )
    return described
