from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from support.accuracy import ON_GPU, assert_as_accurate, each_dtype, randn, sized
from support.kernels import exact_activation
from vergence_kernels.torch import activation, matmul
from vergence_kernels.triton import activation as activation_triton
from vergence_kernels.triton import matmul as matmul_triton


@each_dtype
@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh", "quick_gelu"])
@pytest.mark.parametrize("gated", [False, True])
def test_activation(dtype, kind, gated):
    x = randn(sized(3, 333), 2 * 1100, dtype=dtype, scale=3)
    exact = exact_activation(x.double(), kind, gated)
    for position_free in (False, True):
        pytorch = activation.activate(x, kind, gated, position_free=position_free)
        assert_as_accurate(activation_triton.activate(x, kind, gated), pytorch, exact)


@each_dtype
@pytest.mark.parametrize("rows", [1, 19, sized(70, 1301)])
@pytest.mark.parametrize(("kind", "gated"), [(None, False), ("silu", True), ("gelu_tanh", False)])
def test_linear(dtype, rows, kind, gated):
    columns, depth = sized((74, 168), (2 * 1003, 1176))
    x, bias = randn(rows, depth, dtype=dtype), randn(columns, dtype=dtype)
    weight = randn(columns, depth, dtype=dtype, scale=depth**-0.5)
    exact = exact_activation(F.linear(x.double(), weight.double(), bias.double()), kind, gated)
    arguments = (x, weight, bias, kind, gated)
    assert_as_accurate(matmul_triton.linear(*arguments), matmul.linear(*arguments), exact)
    assert_as_accurate(matmul_triton.fastest_linear(*arguments), matmul.library_linear(*arguments), exact)


@each_dtype
@pytest.mark.parametrize("rows", [1, sized(67, 517)])
def test_k_splits(dtype, rows):
    split_bounds = sized((0, 128, 200, 200, 264), (0, 2304, 4608, 4608, 6784, 8960))
    x, weight = (
        randn(rows, split_bounds[-1], dtype=dtype),
        randn(sized(40, 1536), split_bounds[-1], dtype=dtype, scale=0.05),
    )
    exact = torch.stack([x[:, a:b].double() @ weight[:, a:b].double().T for a, b in pairwise(split_bounds)])
    kernel, pytorch = (module.k_splits(x, weight, split_bounds) for module in (matmul_triton, matmul))
    assert kernel.dtype == torch.float32
    assert_as_accurate(kernel.to(dtype), pytorch.to(dtype), exact)


@each_dtype
@pytest.mark.parametrize("rows", [2, 70])
def test_logits(dtype, rows):
    x, weight = randn(rows, 64, dtype=dtype), randn(sized(33, 50257), 64, dtype=dtype)
    logits = matmul_triton.fastest_logits(x, weight)
    assert logits.dtype == torch.float32
    assert_as_accurate(logits.to(dtype), F.linear(x, weight), x.double() @ weight.double().T)


@each_dtype
def test_bits_do_not_depend_on_the_batch_or_the_shard(dtype, one_thread):
    fixed_order = matmul_triton if ON_GPU else matmul
    x, weight = randn(300, 1536, dtype=dtype), randn(sized(256, 8960), 1536, dtype=dtype, scale=0.03)
    split_bounds = (0, 384, 768, 1152, 1536)
    whole, whole_splits = fixed_order.linear(x, weight, None, "silu"), fixed_order.k_splits(x, weight, split_bounds)
    for rows in (slice(7, 8), slice(3, 30), slice(100, 150), slice(0, 300)):
        for columns in (slice(0, 16), slice(48, 208), slice(None)):
            part = fixed_order.linear(x[rows].clone(), weight[columns].clone(), None, "silu")
            assert torch.equal(part, whole[rows, columns])
        second_rank = fixed_order.k_splits(x[rows, 768:].contiguous(), weight[:, 768:].contiguous(), split_bounds[:3])
        assert torch.equal(second_rank, whole_splits[2:, rows])
