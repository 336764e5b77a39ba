"""Compiles Triton kernels side by side, where launching them would compile one after another."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import triton


@contextmanager
def in_parallel(device: torch.device, progress: Callable[[float], None]) -> Iterator[None]:
    """Inside, this thread skips each launch of a kernel that is not compiled yet, and a pool compiles it.

    What such a run computes is therefore garbage. Leaving waits for the pool.
    """
    owner, earlier = threading.get_ident(), triton.knobs.runtime.jit_cache_hook
    jobs: dict[str, Future[None]] = {}

    def build(kernel: Any, specialization: str) -> None:
        with torch.cuda.device(device):
            kernel.preload(specialization).run  # noqa: B018 (reading it builds the launcher)

    def intercept(**call: Any) -> bool:
        if threading.get_ident() != owner:
            return False
        if (specialization := call["compile"]["specialization_data"]) not in jobs:
            jobs[specialization] = pool.submit(build, call["fn"].jit_function, specialization)
        return True

    pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1), "vergence-compile")
    triton.knobs.runtime.jit_cache_hook = intercept
    try:
        yield
        for done, job in enumerate(jobs.values(), 1):
            job.result()
            progress(done / len(jobs))
    finally:
        triton.knobs.runtime.jit_cache_hook = earlier
        pool.shutdown(cancel_futures=True)
