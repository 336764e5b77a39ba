from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from support.accuracy import ON_GPU, assert_as_accurate, each_dtype, each_width, randn, sized
from support.kernels import random_levels
from support.mixtures import Mixture
from vergence_kernels.torch import experts, quantized
from vergence_kernels.torch.quantized import Quantized
from vergence_kernels.triton import experts as experts_triton
from vergence_kernels.triton import quantized as quantized_triton

each_kind = pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])


def random_weight(columns, depth, group_size=128, kind="int4"):
    levels, exact = random_levels(kind, columns, depth, group_size)
    return quantized.pack(levels), exact


@pytest.fixture(autouse=True)
def several_slabs(monkeypatch):
    monkeypatch.setattr(quantized, "SLAB", sized(2**12, quantized.SLAB))


@each_dtype
@pytest.mark.parametrize("group_size", quantized.GROUP_SIZES)
@each_kind
def test_dequantizing_rounds_once(dtype, group_size, kind):
    weight, exact = random_weight(sized(40, 1000), sized(256, 1536), group_size, kind)
    for module in (quantized, quantized_triton):
        assert torch.equal(module.dequantize(weight, dtype), exact.float().to(dtype))
    assert torch.equal(exact.float().double(), exact)


@each_dtype
@pytest.mark.parametrize(
    ("rows", "group_size", "kind"),
    [
        (1, 128, "int4"),
        (9, 32, "int4"),
        (19, 128, "int4"),
        (sized(66, 1301), 64, "int4"),
        (1, 128, "int8"),
        (19, 64, "fp8"),
    ],
)
@pytest.mark.parametrize("gated", [False, True])
def test_linear(dtype, rows, group_size, kind, gated):
    columns, depth = sized((24, 128 + group_size), (2 * 1000, 1664))
    (weight, exact_weight), x = random_weight(columns, depth, group_size, kind), randn(rows, depth, dtype=dtype)
    bias = randn(columns, dtype=dtype)
    exact = F.linear(x.double(), exact_weight, bias.double())
    exact = F.silu(exact[:, : columns // 2]) * exact[:, columns // 2 :] if gated else exact
    arguments = (x, weight, bias, "silu" if gated else None, gated)
    assert_as_accurate(quantized_triton.linear(*arguments), quantized.linear(*arguments), exact)
    assert_as_accurate(quantized_triton.fastest_linear(*arguments), quantized.library_linear(*arguments), exact)


@each_dtype
@pytest.mark.parametrize("rows", [1, sized(66, 517)])
def test_k_splits(dtype, rows):
    split_bounds = sized((0, 256, 256, 384, 384), (0, 2304, 4480, 4480, 6784, 8960, 8960))
    (weight, exact_weight), x = (
        random_weight(sized(24, 1536), split_bounds[-1]),
        randn(rows, split_bounds[-1], dtype=dtype),
    )
    exact = torch.stack([x[:, a:b].double() @ exact_weight[:, a:b].T for a, b in pairwise(split_bounds)])
    kernel, pytorch = (module.k_splits(x, weight, split_bounds) for module in (quantized_triton, quantized))
    assert kernel.dtype == torch.float32
    assert_as_accurate(kernel.to(dtype), pytorch.to(dtype), exact)
    fastest, library = (
        quantized_triton.fastest_k_splits(x, weight, split_bounds),
        quantized.library_k_splits(x, weight, split_bounds),
    )
    assert_as_accurate(fastest.sum(0).to(dtype), library[0], exact.sum(0))


def test_a_turn_of_the_loop_may_run_past_the_last_group(monkeypatch):
    (weight, _), x = random_weight(16, 640), randn(3, 640, dtype=torch.float16)
    results = []
    for groups in (1, 3):
        tile = quantized_triton.Tile(8, 16, groups, 1, 3)
        monkeypatch.setattr(quantized_triton, "choose_tile", lambda *_, tile=tile: tile)
        results.append(quantized_triton.k_splits(x, weight, (0, 512, 640)))
    assert torch.equal(*results)


@each_dtype
def test_bits_do_not_depend_on_the_batch_or_the_shard(dtype, one_thread):
    def share(groups, columns):
        return Quantized(weight.levels[groups, columns].contiguous(), weight.scales[groups, columns].contiguous())

    fixed_order = quantized_triton if ON_GPU else quantized
    (weight, _), x = random_weight(sized(64, 8960), 1536), randn(sized(70, 300), 1536, dtype=dtype)
    split_bounds = (0, 384, 768, 1152, 1536)
    whole, whole_splits = fixed_order.linear(x, weight, None, "silu"), fixed_order.k_splits(x, weight, split_bounds)
    for rows in (slice(7, 8), slice(1, 13), slice(3, 30), slice(10, 60), slice(None)):
        for columns in (slice(0, 16), slice(16, 48), slice(None)):
            part = fixed_order.linear(x[rows].clone(), share(slice(None), columns), None, "silu")
            assert torch.equal(part, whole[rows, columns])
        second_rank = fixed_order.k_splits(
            x[rows, 768:].contiguous(), share(slice(6, 12), slice(None)), split_bounds[:3]
        )
        assert torch.equal(second_rank, whole_splits[2:, rows])


@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_expanding_only_the_chosen_experts_changes_no_bit(kind, monkeypatch):
    inputs, outputs = (quantized.pack(random_levels(kind, 16 * rows, 64, 32)[0]) for rows in (2 * 64, 64))
    x, expanded = randn(3, 64, dtype=torch.float32), []
    routes = experts.route(randn(3, 16, dtype=torch.float32), experts.Routing(16, 2, True, 0))

    def expand(weight, dtype, dequantize=quantized.dequantize):
        expanded.append(weight.shape[0])
        return dequantize(weight, dtype)

    plain = [quantized.dequantize(weight, x.dtype) for weight in (inputs, outputs)]
    monkeypatch.setattr(quantized, "dequantize", expand)
    mixed = quantized.expanding(experts.experts)(x, routes, inputs, outputs, "silu", (0, 32, 64))
    assert torch.equal(mixed, experts.experts(x, routes, *plain, "silu", (0, 32, 64))) and expanded == [6 * 128, 6 * 64]


@each_width
@pytest.mark.parametrize(("kind", "group_size"), [("int4", 128), ("int8", 32), ("fp8", 64)])
def test_experts_are_accurate_and_have_the_same_bits_in_any_batch(dtype, kind, group_size, tensor_cores):
    routing, width = sized((experts.Routing(3, 2, True), group_size), (experts.Routing(32, 8, True, 1), 2048))
    mixture, bounds = Mixture(routing, sized(19, 300), width, 3 * group_size, dtype), (0, group_size, 3 * group_size)
    weights = mixture.quantize(kind, group_size)
    ours, pytorch = (
        mix(mixture.x, mixture.routes, *weights, "silu", bounds)
        for mix in (experts_triton.experts, quantized.expanding(experts.experts))
    )
    assert_as_accurate(ours.to(dtype), pytorch.to(dtype), mixture.exact(mixture.x, mixture.routes, bounds))
    routes = experts.Routes(*(part[3:6].clone() for part in mixture.routes))
    assert torch.equal(experts_triton.experts(mixture.x[3:6].clone(), routes, *weights, "silu", bounds), ours[:, 3:6])
