"""Records calls of the C kernels, so that they can run again without Python between them."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from .library import library


class CpuGraph:
    """Like a CUDA graph, it holds addresses: new inputs are copied into the old ones' place."""

    def __init__(self) -> None:
        self.calls: list[tuple[Any, bytes, Tensor | None]] = []  # a kernel, its job, and the output that it keeps alive

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Kernels run as usual meanwhile. Work that PyTorch does is not recorded."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
        kernels, jobs, _ = zip(*self.calls, strict=True)
        self._kernels = (ctypes.c_void_p * len(jobs))(*(ctypes.cast(kernel, ctypes.c_void_p) for kernel in kernels))
        self._jobs = (ctypes.c_char_p * len(jobs))(*jobs)

    def replay(self) -> None:
        library().replay(self._kernels, self._jobs, len(self._jobs))


_current: ContextVar[CpuGraph | None] = ContextVar("tape", default=None)


def call(kernel: Any, job: bytes, out: Tensor | None = None) -> None:
    kernel(job)
    if tape := _current.get():
        tape.calls.append((kernel, job, out))
