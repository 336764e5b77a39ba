"""Products with plain and quantized weights, in the CPU's C kernels."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from support.accuracy import assert_as_accurate, randn
from support.c_kernels import BF16, F16, F32, each_dtype
from support.kernels import (
    exact_activation,
    random_levels,
)
from vergence_kernels.cpu import jobs, library
from vergence_kernels.cpu import matmul as c_matmul
from vergence_kernels.torch import matmul


@pytest.mark.parametrize(("dtype", "held"), [(F32, F32), (F32, BF16), (F32, F16), (BF16, BF16), (F16, F16)], ids=str)
@pytest.mark.parametrize("kind", [None, "silu", "gelu", "gelu_tanh", "quick_gelu"])
def test_linear(dtype, held, kind):
    columns, depth = 2 * 75, 601
    weight, bias = randn(columns, depth, dtype=held, scale=2 * depth**-0.5), randn(columns, dtype=dtype)
    for gated in (False, True) if kind else (False,):
        packed = c_matmul.arrange(weight, gated)
        assert packed.values.dtype == held
        for rows in (*range(1, 14), 200):
            x = randn(rows, depth, dtype=dtype)
            exact = exact_activation(F.linear(x.double(), weight.double(), bias.double()), kind, gated)
            pytorch = matmul.linear(x, weight.to(dtype), bias, kind, gated)
            assert_as_accurate(c_matmul.linear(x, packed, bias, kind, gated), pytorch, exact)


@each_dtype
@pytest.mark.parametrize("rows", [1, 67])
def test_k_splits(dtype, rows):
    split_bounds = (0, 2304, 4608, 4608, 6785, 8960)
    x, weight = randn(rows, split_bounds[-1], dtype=dtype), randn(41, split_bounds[-1], dtype=dtype, scale=0.05)
    exact = torch.stack([x[:, a:b].double() @ weight[:, a:b].double().T for a, b in pairwise(split_bounds)])
    packed = c_matmul.arrange(weight)
    assert_as_accurate(c_matmul.k_splits(x, packed, split_bounds), matmul.k_splits(x, weight, split_bounds), exact)
    assert_as_accurate(
        c_matmul.one_split(x, packed, split_bounds), matmul.k_splits(x, weight, (0, 8960)), exact.sum(0)[None]
    )


@each_dtype
def test_bits_do_not_depend_on_the_batch_the_shard_or_the_threads(dtype, use_threads):
    x, weight = randn(300, 1536, dtype=dtype), randn(256, 1536, dtype=dtype, scale=0.03)
    split_bounds, packed = (0, 384, 768, 1152, 1536), c_matmul.arrange(weight)
    whole, whole_splits = c_matmul.linear(x, packed, None, "silu"), c_matmul.k_splits(x, packed, split_bounds)
    for threads, rows in enumerate((slice(7, 8), slice(3, 30), slice(100, 150), slice(0, 300)), 1):
        use_threads(threads)
        for columns in (slice(0, 16), slice(45, 208), slice(None)):
            part = c_matmul.linear(x[rows], c_matmul.arrange(weight[columns]), None, "silu")
            assert torch.equal(part, whole[rows, columns])
        second_rank = c_matmul.k_splits(x[rows, 768:], c_matmul.arrange(weight[:, 768:]), split_bounds[:3])
        assert torch.equal(second_rank, whole_splits[2:, rows])


def packed_levels(levels, gated=False, rounds_inputs=False):
    form = c_matmul.Quantization(levels.values.dtype, levels.values.shape[2], rounds_inputs)
    return replace(c_matmul.arrange(c_matmul.words_of(levels), gated), quantization=form)


@pytest.mark.parametrize(("kind", "group_size"), [("int4", 32), ("int4", 128), ("int8", 64), ("fp8", 128)])
@pytest.mark.parametrize("gated", [False, True])
def test_quantized_linear(kind, group_size, gated):
    (levels, weight), bias = random_levels(kind, 2 * 75, 640, group_size), randn(2 * 75, dtype=F32)
    for rows in (*range(1, 8), 100):
        x = randn(rows, 640, dtype=F32)
        exact = exact_activation(F.linear(x.double(), weight, bias.double()), "silu", gated)
        pytorch = matmul.linear(x, weight.float(), bias, "silu", gated)
        assert_as_accurate(c_matmul.linear(x, packed_levels(levels, gated), bias, "silu", gated), pytorch, exact)
    if kind != "int4":
        assert torch.equal(packed_levels(levels).look_up(torch.tensor([149, 0])), weight[[149, 0]].float())


@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_integer_products_are_those_of_the_rounded_inputs_in_any_batch(kind, use_threads):
    levels, weight = random_levels(kind, 70, 384, 128)
    pieces = torch.randint(-127, 128, (11, 12, 32)).float()
    pieces[..., 0], pieces[0], pieces[1] = 127, 127, -127  # the largest sums that there can be
    steps = 2.0 ** torch.randint(-9, 3, (11, 12, 1))
    x = (pieces + (torch.rand_like(pieces) - 0.5) * 0.9 * (pieces.abs() < 127)) * steps
    x, rounded, packed = x.flatten(1), (pieces * steps).flatten(1), packed_levels(levels, rounds_inputs=True)
    bounds = (0, 128, 128, 384)
    exact = torch.stack([rounded[:, a:b].double() @ weight[:, a:b].T for a, b in pairwise(bounds)])
    assert_as_accurate(
        whole := c_matmul.k_splits(x, packed, bounds), matmul.k_splits(rounded, weight.float(), bounds), exact
    )
    use_threads(3)
    assert torch.equal(c_matmul.k_splits(x[4:5], packed, bounds), whole[:, 4:5])
    x[2, 7], x[3, 300], x[4] = torch.nan, torch.inf, 0
    result = c_matmul.linear(x, packed)
    assert result[2:4].isnan().all() and not result[4].any() and result[5:].isfinite().all()


@pytest.mark.parametrize("kind", ["int4", "int8"])
@pytest.mark.parametrize(("name", "feature"), [("AVX2_VNNI", "avx_vnni"), ("AVX512_VNNI", "avx512_vnni")])
def test_dot_product_instructions_change_no_bit(kind, name, feature, monkeypatch):
    if not torch.cpu.get_capabilities().get(feature):
        pytest.skip(f"needs {feature}")
    (levels, _), x, results = random_levels(kind, 70, 384, 128), randn(11, 384, dtype=F32), []
    for one in (name, name.removesuffix("_VNNI")):
        built = library.load(library.INSTRUCTIONS[one])
        monkeypatch.setattr(jobs, "library", lambda built=built: built)
        packed = packed_levels(levels, rounds_inputs=True)
        results.append(torch.cat([c_matmul.linear(x[:rows], packed) for rows in range(1, 12)]))
    assert torch.equal(*results)


def test_columns_are_taken_in_any_order_but_never_from_outside():
    x, columns = randn(3, 50, dtype=BF16), torch.randperm(50, dtype=torch.int32)[:20]
    assert torch.equal(c_matmul.take_columns(x, columns), x[:, columns])
    with pytest.raises(IndexError, match="outside"):
        c_matmul.take_columns(x, columns + 50)


def test_callers_on_several_threads_get_their_own_results(use_threads):
    packed, inputs = c_matmul.arrange(randn(640, 96, dtype=BF16)), randn(2000, 2, 96, dtype=F32)
    use_threads(1)
    expected = [c_matmul.linear(x, packed) for x in inputs]
    use_threads(3)
    with ThreadPoolExecutor(3) as callers:
        assert all(map(torch.equal, callers.map(lambda x: c_matmul.linear(x, packed), inputs), expected))


@each_dtype
def test_a_packed_weight_gives_back_its_rows(dtype):
    weight, rows = randn(131, 37, dtype=dtype), torch.randperm(131).int()
    packed = c_matmul.arrange(weight)
    assert torch.equal(packed.look_up(rows), weight[rows])
    for absent in (-1, 131):
        with pytest.raises(IndexError):
            packed.look_up(torch.tensor([absent]))
