"""Records calls of the C kernels, so that they can run again without Python between them."""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .jobs import i64, pointer, recorder, run, struct

Replay = struct("Replay", kernels=pointer, jobs=pointer, count=i64, threads=i64)
_CALL_BYTES = 1024  # of a job and the Python objects around it


class CpuGraph:
    """Like a CUDA graph, it holds addresses: new inputs are copied into the old ones' place."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._calls: list[tuple[Any, ctypes.Structure, tuple[Tensor, ...]]] = []
        self._unused = defaultdict[int, list[np.ndarray]](list)  # by size

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Kernels run as usual meanwhile. Work that PyTorch does is not recorded, so none may lie between them."""
        token = recorder.set(self)
        try:
            yield
        finally:
            recorder.reset(token)
        pointers = pointer * len(self._calls)
        self._kernels = pointers(*(ctypes.cast(kernel, pointer) for kernel, _, _ in self._calls))
        self._jobs = pointers(*(ctypes.addressof(job) for _, job, _ in self._calls))

    def replay(self) -> None:
        kernels, jobs = ctypes.addressof(self._kernels), ctypes.addressof(self._jobs)
        run("replay", Replay(kernels=kernels, jobs=jobs, count=len(self._calls)))

    def note(self, kernel: Any, job: ctypes.Structure, constants: tuple[Tensor, ...]) -> None:
        self._calls.append((kernel, job, constants))
        self.nbytes += _CALL_BYTES

    def room(self, size: int) -> Tensor:
        """Bytes that the graph keeps. Once their tensor is gone a later kernel gets them, so layers share theirs."""
        if not (unused := self._unused[size]):
            unused.append(torch.empty(size, dtype=torch.uint8).numpy())
            self.nbytes += size
        lent = (block := unused.pop())[:]
        weakref.finalize(lent, unused.append, block)
        return torch.from_numpy(lent)
