import pytest
import torch
import torch.nn.functional as F

from support.accuracy import ON_GPU, assert_as_accurate, each_width, needs_gpu, randn, sized
from support.kernels import assert_same_when_overlapped
from support.mixtures import ROUTINGS, Mixture, assert_routes, exact_routes
from vergence_kernels.torch import experts, matvec
from vergence_kernels.torch.experts import Routing
from vergence_kernels.torch.norm import Norm
from vergence_kernels.triton import experts as experts_triton
from vergence_kernels.triton import matmul
from vergence_kernels.triton import matvec as matvec_triton
from vergence_kernels.triton.norm import add_norm
from vergence_kernels.triton.precompile import in_parallel

ROUTING, WIDTH, HIDDEN = sized((Routing(4, 2, True, 1), 40, 20), (Routing(32, 8, True, 1), 2048, 512))


@pytest.mark.parametrize("routing", ROUTINGS, ids=str)
def test_route(routing):
    assert_routes(experts_triton.route, routing, sized(4, 1301))


@each_width
@pytest.mark.parametrize("rows", [2, sized(70, 1301)])
def test_experts(dtype, rows):
    Mixture(ROUTING, rows, WIDTH, HIDDEN, dtype).assert_accurate(experts_triton.one_split, (0, HIDDEN))


def test_k_splits_of_experts_that_fill_no_tile():
    Mixture(Routing(3, 2, False), 5, 136, 139, torch.float16).assert_accurate(experts_triton.experts, (0, 9, 9, 139))


@each_width
@pytest.mark.parametrize("kernel", [experts_triton.experts, *[experts.experts] * (not ON_GPU)])
def test_bits_do_not_depend_on_the_batch_or_the_shard(dtype, kernel, one_thread, tensor_cores):
    Mixture(ROUTING, sized(21, 300), WIDTH, HIDDEN, dtype).assert_same_bits_however_cut(kernel)


def one_row(routing, width, hidden, dtype):
    """A mixture, and the arguments of `experts_add` after the residual."""
    mixture, norm = Mixture(routing, 1, width, hidden, dtype), randn(width, dtype=dtype, scale=0.1)
    router = randn(routing.experts + bool(routing.shared), width, dtype=dtype, scale=2 * width**-0.5)
    return mixture, (Norm(norm, None, 1e-6, False, True), router, routing, mixture.inputs, mixture.outputs, "silu")


@each_width
@pytest.mark.parametrize(("routing", "hidden"), [(ROUTING, HIDDEN), (Routing(4, 2, False), sized(3, 768))], ids=str)
def test_experts_add(dtype, routing, hidden):
    width = sized(13, WIDTH)
    (mixture, arguments), residual = one_row(routing, width, hidden, dtype), randn(1, width, dtype=torch.float32)
    x = F.rms_norm(residual.double(), (width,), 1 + arguments[0].weight.double(), 1e-6)
    exact_logits = x @ arguments[1].double().T
    exact = mixture.exact(x, exact_routes(exact_logits, routing), (0, hidden))[0]
    results = [residual.clone(), residual.clone()]
    logits = [m.experts_add(result, *arguments) for m, result in zip((matvec_triton, matvec), results, strict=True)]
    assert logits[0].dtype == torch.float32
    assert_as_accurate(*(each.to(dtype) for each in logits), exact_logits)
    assert_as_accurate(*(result.to(dtype) for result in results), residual + exact)


@needs_gpu
@pytest.mark.parametrize("rows", [1, 5])
def test_kernels_that_overlap_in_a_graph_follow_each_layers_own_routes(rows):
    _, (norm, router, routing, *weights) = one_row(ROUTING, WIDTH, HIDDEN, torch.bfloat16)
    start, routers = randn(rows, WIDTH, dtype=torch.float32), [router.roll(shift, 0) for shift in range(20)]
    residual = torch.empty_like(start)

    def layers(after_each):
        x = add_norm(residual.copy_(start), norm)
        for router in routers:
            if rows == 1:
                matvec_triton.experts_add(residual, norm, router, routing, *weights)
            else:
                routes = experts_triton.route(matmul.fastest_logits(x, router), routing)
                x = add_norm(residual, norm, experts_triton.one_split(x, routes, *weights, ()))
            after_each()

    assert_same_when_overlapped(layers, residual)


@needs_gpu
def test_no_kernel_runs_while_others_are_being_compiled():
    """It would follow routes that nothing wrote."""
    _, arguments = one_row(ROUTING, WIDTH, HIDDEN, torch.bfloat16)
    matvec_triton.experts_add(residual := randn(1, WIDTH, dtype=torch.float32), *arguments)
    before = residual.clone()
    with in_parallel(residual.device, lambda _: None):
        matvec_triton.experts_add(residual, *arguments)
    assert torch.equal(residual, before)
