"""The product in CUDA C++, and the compiler."""

import pytest
import torch
import torch.nn.functional as F

from support.accuracy import DEVICE, assert_as_accurate, needs_hopper, randn
from support.kernels import exact_activation
from vergence_kernels.cuda import matmul, nvrtc, packed_attention, quantized_matvec
from vergence_kernels.torch.matmul import library_linear
from vergence_kernels.torch.quantized import Levels, pack
from vergence_kernels.triton.fp8 import round_rows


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


@needs_hopper
@pytest.mark.parametrize("width", [128, 18944])
def test_rounding_rows_to_fp8(width):
    x = randn(70, width, dtype=torch.bfloat16) * torch.logspace(-9, 9, 70, device=DEVICE).bfloat16()[:, None]
    x[3] = 0
    levels, scales = round_rows(x)
    assert levels.float().abs().amax(1).tolist() == [448] * 3 + [0] + [448] * 66
    half_a_step = (x.double().abs() / 16).maximum(scales[:, None] / 2**10)
    assert ((levels.double() * scales[:, None] - x).abs() <= 1.001 * half_a_step).all()


@needs_hopper
@pytest.mark.parametrize(
    ("dtype", "activation", "biased"),
    [(torch.bfloat16, None, True), (torch.bfloat16, "silu", False), (torch.float16, "gelu", True)],
)
def test_fp8_linear_is_as_accurate_as_the_librarys(dtype, activation, biased):
    for rows, height, depth in [(65, 16, 128), (333, 3424, 1152), (1333, 3584, 18944)]:
        x, levels = randn(rows, depth, dtype=dtype), randn(height, depth, dtype=torch.float8_e4m3fn, scale=60)
        scales = (1 + torch.rand(height, 1, device=DEVICE)) / (60 * depth**0.5)
        weight = pack(Levels(levels.view(height, -1, 128), scales.expand(-1, depth // 128)))
        bias, (x_levels, x_scales) = randn(height, dtype=dtype) if biased else None, round_rows(x)
        exact = (x_levels.double() * x_scales[:, None]) @ (levels.double() * scales).T
        one = torch.ones((), device=DEVICE)
        library = torch._scaled_mm(x_levels, levels.T, one, one, out_dtype=torch.float32, use_fast_accum=True)
        library, exact = (
            exact_activation(y + bias if biased else y, activation, bool(activation))
            for y in (library * x_scales[:, None] * scales.T, exact)
        )
        assert_as_accurate(matmul.fp8_linear(x, weight, bias, activation, bool(activation)), library.to(dtype), exact)


@pytest.mark.slow
def test_the_kernels_compile_without_a_gpu_and_only_once(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    sources = [packed_attention.source(torch.bfloat16, 72), matmul.source(torch.float16, "gelu_tanh", gated=True)]
    job, block = quantized_matvec.Job("ADD", 64, choices=2), quantized_matvec.Block(2, 2)
    sources += [matmul.source(torch.bfloat16, None, gated=False, fp8=True)]
    sources += [quantized_matvec.source(job, block, torch.bfloat16, torch.int16, (256, 256), 64)]
    binaries = [nvrtc.cubin(source) for source in sources]
    assert all(binary.startswith(b"\x7fELF") for binary in binaries)
    with pytest.raises(RuntimeError, match="nonsense"):
        nvrtc.cubin("nonsense")
    monkeypatch.delattr(nvrtc, "compile_source")
    assert [nvrtc.cubin(source) for source in sources] == binaries
