"""Every test here runs once for each instruction set that this machine has."""

import pytest
import torch

from support.accuracy import ON_GPU
from vergence_kernels import toolchain
from vergence_kernels.cpu import jobs, library

RUNNABLE = {"AVX512": ["plain", "AVX2", "AVX512"], "AVX2": ["plain", "AVX2"]}


@pytest.fixture(scope="module", autouse=True, params=RUNNABLE.get(torch.backends.cpu.get_cpu_capability(), ["plain"]))
def instruction_set(request):
    if ON_GPU:
        pytest.skip("with a GPU, the kernels' tests make their tensors there")
    if toolchain.compiler() is None:
        pytest.skip("needs a C compiler")
    built = library.load(library.INSTRUCTIONS.get(request.param, ()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jobs, "library", lambda: built)
        yield


@pytest.fixture
def use_threads(monkeypatch):
    return lambda count: monkeypatch.setattr(jobs, "get_num_threads", lambda: count)
