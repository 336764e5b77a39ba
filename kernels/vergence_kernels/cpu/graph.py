"""Records calls of the C kernels, so that they can run again without Python between them."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from .jobs import Call, i64, pointer, recorded_calls, run, struct

Replay = struct("Replay", kernels=pointer, jobs=pointer, count=i64, threads=i64)


class CpuGraph:
    """Like a CUDA graph, it holds addresses: new inputs are copied into the old ones' place."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Kernels run as usual meanwhile. Work that PyTorch does is not recorded, so none may lie between them."""
        self._calls: list[Call] = []
        token = recorded_calls.set(self._calls)
        try:
            yield
        finally:
            recorded_calls.reset(token)
        self.nbytes = sum(tensor.nbytes for call in self._calls for tensor in call.written)
        pointers = pointer * len(self._calls)
        self._kernels = pointers(*(ctypes.cast(call.kernel, pointer) for call in self._calls))
        self._jobs = pointers(*(ctypes.addressof(call.job) for call in self._calls))

    def replay(self) -> None:
        kernels, jobs = ctypes.addressof(self._kernels), ctypes.addressof(self._jobs)
        run("replay", Replay(kernels=kernels, jobs=jobs, count=len(self._calls)))
