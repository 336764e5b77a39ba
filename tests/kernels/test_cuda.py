"""The product in CUDA C++, and the compiler."""

import pytest
import torch
import torch.nn.functional as F

from support.accuracy import DEVICE, assert_as_accurate, randn
from support.kernels import exact_activation
from vergence_kernels.cuda import matmul, nvrtc, packed_attention
from vergence_kernels.torch.matmul import library_linear

needs_hopper = pytest.mark.skipif(bool(nvrtc.why_not_cuda(DEVICE, torch.float16)), reason="needs a Hopper GPU")


@needs_hopper
@pytest.mark.parametrize(
    ("dtype", "activation", "gated", "biased"),
    [
        (torch.bfloat16, "quick_gelu", False, True),
        (torch.bfloat16, "silu", True, False),
        (torch.float16, "silu", True, True),
        (torch.float16, "gelu", False, False),
        (torch.float16, "gelu_tanh", False, True),
    ],
)
def test_linear(dtype, activation, gated, biased):
    for rows, columns, depth in [(1, 8, 8), (333, 3424, 1176), (5120, 5120, 1280)]:
        x = randn(rows, depth, dtype=dtype)
        weight = randn(columns * (1 + gated), depth, dtype=dtype, scale=3 * depth**-0.5)
        bias = randn(len(weight), dtype=dtype) if biased else None
        exact = F.linear(x.double(), weight.double(), bias.double() if biased else None)
        results = (linear(x, weight, bias, activation, gated) for linear in (matmul.linear, library_linear))
        assert_as_accurate(*results, exact_activation(exact, activation, gated))


@pytest.mark.slow
def test_the_kernels_compile_without_a_gpu_and_only_once(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    sources = [packed_attention.source(torch.bfloat16, 72), matmul.source(torch.float16, "gelu_tanh", gated=True)]
    binaries = [nvrtc.cubin(source) for source in sources]
    assert all(binary.startswith(b"\x7fELF") for binary in binaries)
    with pytest.raises(RuntimeError, match="nonsense"):
        nvrtc.cubin("nonsense")
    monkeypatch.delattr(nvrtc, "compile_source")
    assert [nvrtc.cubin(source) for source in sources] == binaries
