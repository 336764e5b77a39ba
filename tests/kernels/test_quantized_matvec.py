"""The products in CUDA C++ for one row and a quantized weight, against PyTorch's on that weight expanded."""

import pytest
import torch
import torch.nn.functional as F

from support.accuracy import DEVICE, assert_as_accurate, needs_hopper, randn
from support.kernels import assert_same_when_overlapped, exact_activation, exact_rotation, random_levels
from support.mixtures import Mixture, exact_routes
from vergence_kernels.cuda import quantized_matvec as ours
from vergence_kernels.torch import matvec
from vergence_kernels.torch.experts import Routing
from vergence_kernels.torch.norm import Norm
from vergence_kernels.torch.quantized import GROUP_SIZES, pack

pytestmark = needs_hopper
each_form = pytest.mark.parametrize(
    ("dtype", "kind", "group_size"),
    [(torch.bfloat16, "int4", 128), (torch.float16, "int8", 64), (torch.bfloat16, "fp8", 128)],
)


def matrix(rows, depth, dtype, kind, group_size):
    """Quantized, expanded, and in float64."""
    levels, exact = random_levels(kind, rows, depth, group_size)
    return pack(levels), exact.to(dtype), exact


def normed(depth, dtype, unit_offset=False):
    """A residual, its norm, and what that gives in float64. The residual is beyond float16's range."""
    residual, gains = randn(1, depth, dtype=torch.float32, scale=1e5), randn(depth, dtype=dtype, scale=0.1)
    gains += not unit_offset
    exact = F.rms_norm(residual.double(), (depth,), gains.double() + unit_offset, 1e-6)
    return residual, Norm(gains, None, 1e-6, False, unit_offset), exact


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
@pytest.mark.parametrize("group_size", GROUP_SIZES)
def test_every_level_and_column_is_read_exactly(dtype, kind, group_size):
    weight, _, exact = matrix(1001, 3 * group_size, dtype, kind, group_size)
    columns = [ours.project(x[None], weight) for x in torch.eye(3 * group_size, dtype=dtype, device=DEVICE)]
    assert torch.equal(torch.cat(columns).T, exact.float())


@each_form
@pytest.mark.parametrize(
    ("activation", "gated", "rows", "depth"), [("gelu", False, 22, 128), ("silu", True, 17922, 3584)]
)
def test_norm_project(dtype, kind, group_size, activation, gated, rows, depth):
    (weight, plain, exact), (residual, norm, x) = (
        matrix(rows, depth, dtype, kind, group_size),
        normed(depth, dtype, gated),
    )
    others = (bias := randn(rows, dtype=dtype)), activation, gated
    results = ours.norm_project(residual, norm, weight, *others), matvec.norm_project(residual, norm, plain, *others)
    assert_as_accurate(*results, exact_activation(x @ exact.T + bias, activation, gated))


@each_form
@pytest.mark.parametrize(("heads", "kv_heads", "size", "slot"), [(28, 4, 128, 2), (3, 1, 6, 2), (3, 1, 6, -1)])
def test_norm_project_rotate(dtype, kind, group_size, heads, kv_heads, size, slot):
    weight, plain, exact = matrix((heads + 2 * kv_heads) * size, 1536, dtype, kind, group_size)
    (residual, norm, x), bias = normed(1536, dtype), randn(len(plain), dtype=dtype)
    angles = randn(1, size // 2, dtype=torch.float32, scale=9)
    cos_sin, slots = torch.cat((angles.cos(), angles.sin()), -1), torch.tensor([slot, -1], device=DEVICE).int()
    exact, exact_cache = exact_rotation(
        (x @ exact.T + bias).view(1, -1, size).repeat(2, 1, 1), heads, cos_sin, slots, None
    )
    caches = torch.zeros(2, *exact_cache.shape, dtype=dtype, device=DEVICE)
    assert_as_accurate(
        ours.norm_project_rotate(residual, norm, weight, bias, cos_sin, caches[0], slots[:1]),
        matvec.norm_project_rotate(residual, norm, plain, bias, cos_sin, caches[1], slots[:1]),
        exact[:1],
    )
    assert_as_accurate(*caches, exact_cache * (slot >= 0))


@each_form
@pytest.mark.parametrize(("width", "depth", "extras"), [(1537, 640, True), (3584, 18944, False)])
def test_project_add(dtype, kind, group_size, width, depth, extras):
    (weight, plain, exact), x = matrix(width, depth, dtype, kind, group_size), randn(1, depth, dtype=dtype)
    bias, scale = (randn(width, dtype=dtype), randn(width, dtype=torch.float32)) if extras else (None, None)
    results, exact = randn(1, width, dtype=torch.float32).repeat(2, 1, 1), x.double() @ exact.T
    exact = results[0] + ((exact + bias) * scale if extras else exact)
    ours.project_add(results[0], x, weight, bias, scale)
    matvec.project_add(results[1], x, plain, bias, scale)
    assert_as_accurate(*results.to(dtype), exact)


@each_form
def test_experts_add(dtype, kind, group_size):
    routing, width, hidden = Routing(32, 8, True, 1), 2048, 768
    mixture, router = Mixture(routing, 1, width, hidden, dtype), randn(33, width, dtype=dtype, scale=2 * width**-0.5)
    weights, (residual, norm, x) = mixture.quantize(kind, group_size), normed(width, dtype)
    results = (residual / 1e5).repeat(2, 1, 1)
    exact = results[0] + mixture.exact(x, exact_routes(x @ router.double().T, routing), (0, hidden))[0]
    ours.experts_add(results[0], norm, router, routing, *weights, "silu")
    matvec.experts_add(results[1], norm, router, routing, mixture.inputs.to(dtype), mixture.outputs.to(dtype), "silu")
    assert_as_accurate(*results.to(dtype), exact)


def test_kernels_that_overlap_in_a_graph_read_what_the_one_before_wrote():
    routing, (start, norm, _) = Routing(8, 2, True), normed(1536, torch.bfloat16)
    up, down = (matrix(*shape, torch.bfloat16, "int4", 128)[0] for shape in ((512, 1536), (1536, 256)))
    experts = Mixture(routing, 1, 1536, 256, torch.bfloat16).quantize("int4", 128)
    routers, residual = randn(30, 8, 1536, dtype=torch.bfloat16), torch.empty_like(start)

    def layers(after_each):
        torch.div(start, 1e5, out=residual)
        for router in routers:
            x = ours.norm_project(residual, norm, up, None, "silu", True)
            after_each()
            ours.project_add(residual, x, down)
            after_each()
            ours.experts_add(residual, norm, router, routing, *experts, "silu")
            after_each()

    assert_same_when_overlapped(layers, residual)
