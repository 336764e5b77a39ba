"""Routing and experts, in the CPU's C kernels."""

import pytest
import torch

from support.c_kernels import F32, each_dtype
from support.mixtures import ROUTINGS, Mixture, assert_routes
from vergence_kernels.cpu import experts as c_experts
from vergence_kernels.cpu import graph
from vergence_kernels.cpu import matmul as c_matmul
from vergence_kernels.torch.experts import Routing


@pytest.mark.parametrize("routing", ROUTINGS, ids=str)
def test_route(routing):
    assert_routes(c_experts.route, routing, 200)


def packed_experts(x, routes, inputs, outputs, *others):
    return c_experts.experts(x, routes, c_matmul.arrange(inputs, True), c_matmul.arrange(outputs), *others)


@each_dtype
@pytest.mark.parametrize(("width", "hidden"), [(128, 64), (75, 43), (8, 5)])
def test_experts(dtype, width, hidden, use_threads):
    use_threads(2)
    mixture = Mixture(Routing(6, 2, True, 1), 23, width, hidden, dtype)
    mixture.assert_accurate(packed_experts, (0, 3, 3, hidden))
    mixture.assert_same_bits_however_cut(packed_experts)


def test_a_replay_follows_new_routes_and_refuses_an_expert_that_is_not_there():
    mixture = Mixture(Routing(6, 2, True), 3, 40, 24, F32)
    x, routes, *weights = mixture.x, mixture.routes, mixture.inputs, mixture.outputs
    packed = c_matmul.arrange(weights[0], True), c_matmul.arrange(weights[1])
    with (recorded := graph.CpuGraph()).recording():
        out = c_experts.one_split(x, routes, *packed, "silu", ())
    routes.ids.add_(1).remainder_(6)
    recorded.replay()
    assert torch.equal(out, mixture.run(packed_experts, (0, 24)))
    for absent in (-1, 6):
        routes.ids[2, 1] = absent
        with pytest.raises(IndexError, match="expert"):
            recorded.replay()
