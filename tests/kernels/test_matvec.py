import pytest
import torch
import torch.nn.functional as F

from support.accuracy import DEVICE, assert_as_accurate, each_dtype, needs_gpu, randn, sized
from support.kernels import assert_same_when_overlapped, exact_activation, exact_rotation
from support.reference import Reference, assert_same
from support.requests import ask
from vergence_kernels.torch import matvec
from vergence_kernels.torch.norm import Norm
from vergence_kernels.triton import matvec as matvec_triton

MODULES = (matvec_triton, matvec)


def normed_product(columns, depth, dtype, biased):
    """The first arguments of a product after a norm, and its result in float64."""
    residual, gains = randn(1, depth, dtype=torch.float32, scale=30), 1 + randn(depth, dtype=dtype, scale=0.1)
    weight = randn(columns, depth, dtype=dtype, scale=depth**-0.5)
    bias = randn(columns, dtype=dtype) if biased else None
    exact = F.rms_norm(residual.double(), (depth,), gains.double(), 1e-6) @ weight.double().T
    return (residual, Norm(gains, None, 1e-6, False), weight, bias), exact + (bias if biased else 0)


@each_dtype
@pytest.mark.parametrize(
    ("kind", "gated", "depth"),
    [(None, False, 72), ("silu", True, 1536), ("gelu_tanh", False, 3584), ("gelu", True, 8192)],
)
def test_norm_project(dtype, kind, gated, depth):
    arguments, exact = normed_product(sized(22, 2 * 8961), depth, dtype, biased=not gated)
    results = (module.norm_project(*arguments, kind, gated) for module in MODULES)
    assert_as_accurate(*results, exact_activation(exact, kind, gated))


@each_dtype
@pytest.mark.parametrize(("kind", "depth"), [(None, 2048), ("gelu_tanh", 72)])
def test_project(dtype, kind, depth):
    x, weight = randn(1, depth, dtype=dtype), randn(sized(22, 2561), depth, dtype=dtype, scale=depth**-0.5)
    results = (module.project(x.float() if kind else x, weight, None, kind).to(dtype) for module in MODULES)
    assert_as_accurate(*results, exact_activation(x.double() @ weight.double().T, kind, False))


@each_dtype
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [sized((2, 2, 16), (12, 2, 128)), (3, 1, 6)])
@pytest.mark.parametrize("slot", [2, -1])
def test_norm_project_rotate(dtype, heads, kv_heads, size, slot):
    arguments, exact = normed_product((heads + 2 * kv_heads) * size, sized(72, 1536), dtype, biased=heads > 3)
    angles = randn(1, size // 2, dtype=torch.float32, scale=9)
    cos_sin, slots = torch.cat((angles.cos(), angles.sin()), -1), torch.tensor([slot, -1], device=DEVICE).int()
    exact, exact_cache = exact_rotation(exact.view(1, -1, size).repeat(2, 1, 1), heads, cos_sin, slots, None)
    caches = [torch.zeros_like(exact_cache, dtype=dtype) for _ in MODULES]
    results = (m.norm_project_rotate(*arguments, cos_sin, c, slots[:1]) for m, c in zip(MODULES, caches, strict=True))
    assert_as_accurate(*results, exact[:1])
    assert_as_accurate(*caches, exact_cache * (slot >= 0))


@each_dtype
@pytest.mark.parametrize(("depth", "extras"), [(100, True), (8960, False), (18944, False)])
def test_project_add(dtype, depth, extras):
    width = sized(11, 1537)
    x, weight = randn(1, depth, dtype=dtype), randn(width, depth, dtype=dtype, scale=depth**-0.5)
    residual = randn(1, width, dtype=torch.float32)
    bias, scale = (randn(width, dtype=dtype), randn(width, dtype=torch.float32)) if extras else (None, None)
    exact = x.double() @ weight.double().T
    exact = residual + ((exact + bias) * scale if extras else exact)
    results = [residual.clone() for _ in MODULES]
    for module, result in zip(MODULES, results, strict=True):
        module.project_add(result, x, weight, bias, scale)
    assert_as_accurate(*(result.to(dtype) for result in results), exact)


@pytest.mark.slow
def test_a_decode_step_through_these_kernels_equals_transformers(start, tiny):
    with start(tiny("qwen2_vl"), attention="triton") as engine:
        assert_same(engine, Reference(tiny("qwen2_vl")), ask("Hi"), tokens=2)


@needs_gpu
def test_kernels_that_overlap_in_a_graph_read_what_the_one_before_wrote():
    (start, norm, up, _), _ = normed_product(512, 1536, torch.bfloat16, biased=False)
    down, residual = randn(1536, 256, dtype=torch.bfloat16), torch.empty_like(start)

    def layers(after_each):
        residual.copy_(start)
        for _ in range(50):
            x = matvec_triton.norm_project(residual, norm, up, None, "silu", True)
            after_each()
            matvec_triton.project_add(residual, x, down)
            after_each()

    assert_same_when_overlapped(layers, residual)
