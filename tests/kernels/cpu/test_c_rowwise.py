"""Activations, norms and rotary positions, in the CPU's C kernels."""

import pytest
import torch

from support.accuracy import assert_as_accurate, randn
from support.c_kernels import BF16, F16, F32, each_dtype
from support.kernels import (
    assert_add_norm,
    assert_gated_heads,
    assert_norms_a_branch_and_scales_the_sum,
    exact_activation,
    exact_rotation,
)
from vergence_kernels.cpu import activation as c_activation
from vergence_kernels.cpu import graph
from vergence_kernels.cpu import matmul as c_matmul
from vergence_kernels.cpu import norm as c_norm
from vergence_kernels.cpu import rotary as c_rotary
from vergence_kernels.torch import activation, rotary


@each_dtype
@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh", "quick_gelu"])
@pytest.mark.parametrize("gated", [False, True])
def test_activation(dtype, kind, gated):
    for scale in (0.5, 3, 50):
        x = randn(33, 2 * 1101, dtype=dtype, scale=scale)
        kernel, pytorch = (module.activate(x, kind, gated) for module in (c_activation, activation))
        assert_as_accurate(kernel, pytorch, exact_activation(x.double(), kind, gated))


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_16_bit_numbers_are_widened_and_rounded_as_pytorch_does(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]
    packed = c_matmul.arrange(every)
    for factor in (1, 1.5, 0.37):
        x = torch.tensor([[factor]], dtype=dtype)
        exact = x.float() * every.float().T
        for ours, expected in (
            (c_matmul.linear(x.float(), packed), exact),
            (c_matmul.linear(x, packed), exact.to(dtype)),
        ):
            torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)


def test_a_slot_outside_the_cache_is_refused_before_any_is_written_in_a_replay_too():
    qkv, cache, slots = randn(2, 4, 16, dtype=F32), torch.zeros(2, 8, 1, 16), torch.tensor([0, 7], dtype=torch.int32)
    with (recorded := graph.CpuGraph()).recording():
        c_rotary.rotate_and_cache(qkv, 2, None, cache, slots)
    assert cache[:, [0, 7]].all()
    cache[:], slots[1] = 0, 8
    for attempt in (recorded.replay, lambda: c_rotary.rotate_and_cache(qkv, 2, None, cache, slots)):
        with pytest.raises(IndexError, match="slot"):
            attempt()
    assert not cache.any()


@each_dtype
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize(("k_splits", "scaled"), [(0, False), (1, False), (4, False), (1, True), (4, True)])
@pytest.mark.parametrize(("rows", "width"), [(3, 75), (40, 1536)])
def test_add_norm(dtype, centered, k_splits, scaled, rows, width):
    assert_add_norm(c_norm, dtype, centered, k_splits, scaled, rows, width)


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "turns", "normed"),
    [(12, 2, 128, 1, False), (16, 16, 80, 1, False), (5, 2, 64, 0, False), (16, 8, 128, 1, True), (3, 1, 24, 1, True)],
)
def test_rotate_and_cache(dtype, heads, kv_heads, size, turns, normed):
    tokens = 33
    qkv = randn(tokens, heads + 2 * kv_heads, size, dtype=dtype)
    angles = randn(tokens, size // 2, dtype=F32, scale=9 * turns)
    cos_sin = torch.cat((angles.cos(), angles.sin()), -1)
    slot_mapping = torch.randperm(2 * tokens)[:tokens].int()
    slot_mapping[-1] = -1
    head_norm = rotary.HeadNorm(*randn(2, size, dtype=dtype), 1e-6) if normed else None

    results = []
    for module in (c_rotary, rotary):
        rotated, cache = qkv.clone(), qkv.new_zeros(2, 2 * tokens, kv_heads, size)
        module.rotate_and_cache(rotated, heads, cos_sin if turns else None, cache, slot_mapping, head_norm)
        results.append((rotated, cache))
    for kernel, pytorch, exact in zip(
        *results, exact_rotation(qkv, heads, cos_sin, slot_mapping, head_norm), strict=True
    ):
        assert_as_accurate(kernel, pytorch, exact)


@each_dtype
def test_a_norm_that_adds_one_to_its_weight(dtype):
    assert_add_norm(c_norm, dtype, False, 4, False, 3, 75, unit_offset=True)


@each_dtype
@pytest.mark.parametrize(("size", "rotary_size"), [(256, 64), (24, 6)])
def test_gated_heads(dtype, size, rotary_size):
    assert_gated_heads(c_rotary.rotate_and_cache, c_activation.sigmoid_gate, dtype, 33, size, rotary_size)


@pytest.mark.parametrize("dtype", [F32, torch.bfloat16], ids=str)
def test_a_norm_after_the_branch(dtype):
    assert_norms_a_branch_and_scales_the_sum(c_norm, dtype, 5, 75)
