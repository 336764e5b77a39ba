"""Compiles Triton kernels side by side, where launching them would compile one after another."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import triton
from triton.runtime.cache import triton_key

from ..cuda.driver import only_compiling

_HOOKED = threading.Lock()  # the hooks are the whole process's


def hash_compiler() -> None:
    """Has Triton hash its own large library, in the background. Later, all the pool's threads would do so at once."""
    threading.Thread(target=triton_key, name="vergence-compile").start()


@contextmanager
def in_parallel(device: torch.device, progress: Callable[[float], None]) -> Iterator[None]:
    """Inside, this thread launches none of our kernels, and a pool compiles those that are not compiled yet.

    What such a run computes is therefore garbage. A compiled kernel is skipped too, since it might follow indices
    that a skipped one never wrote. Leaving waits for the pool.
    """
    owner = threading.get_ident()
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

    def without_launch(kernel: Any, *arguments: Any, warmup: bool, **options: Any) -> Any:
        return run(kernel, *arguments, warmup=warmup or threading.get_ident() == owner, **options)

    with _HOOKED:
        pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1), "vergence-compile")
        earlier, triton.knobs.runtime.jit_cache_hook = triton.knobs.runtime.jit_cache_hook, intercept
        run, triton.JITFunction.run = triton.JITFunction.run, without_launch
        token = only_compiling.set(True)
        try:
            yield
            for done, job in enumerate(jobs.values(), 1):
                job.result()
                progress(done / len(jobs))
        finally:
            only_compiling.reset(token)
            triton.knobs.runtime.jit_cache_hook, triton.JITFunction.run = earlier, run
            pool.shutdown(cancel_futures=True)
