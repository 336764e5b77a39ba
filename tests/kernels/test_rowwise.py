import pytest
import torch

from support.accuracy import DEVICE, assert_as_accurate, each_dtype, randn, sized
from support.kernels import (
    assert_add_norm,
    assert_gated_heads,
    assert_norms_a_branch_and_scales_the_sum,
    exact_rotation,
)
from vergence_kernels.torch import rotary
from vergence_kernels.triton import activation as activation_triton
from vergence_kernels.triton import norm as norm_triton
from vergence_kernels.triton import rotary as rotary_triton


@each_dtype
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize(("k_splits", "scaled"), [(0, False), (1, False), (4, False), (1, True), (4, True)])
def test_add_norm(dtype, centered, k_splits, scaled):
    rows, width = sized((3, 72), (517, 1536))
    assert_add_norm(norm_triton, dtype, centered, k_splits, scaled, rows, width)


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "turns", "normed"),
    [(12, 2, 128, 1, False), (16, 16, 80, 1, False), (5, 2, 64, 0, False), (16, 8, 128, 1, True), (3, 1, 24, 1, True)],
)
def test_rotate_and_cache(dtype, heads, kv_heads, size, turns, normed):
    tokens = sized(5, 333)
    qkv = randn(tokens, heads + 2 * kv_heads, size, dtype=dtype)
    angles = randn(tokens, size // 2, dtype=torch.float32, scale=9 * turns)
    cos_sin = torch.cat((angles.cos(), angles.sin()), -1)
    slot_mapping = torch.randperm(2 * tokens, device=DEVICE)[:tokens].int()
    slot_mapping[-1] = -1

    head_norm = rotary.HeadNorm(*randn(2, size, dtype=dtype), 1e-6) if normed else None
    exact, exact_cache = exact_rotation(qkv, heads, cos_sin, slot_mapping, head_norm)

    results = []
    for module in (rotary_triton, rotary):
        rotated, cache = qkv.clone(), torch.zeros_like(exact_cache, dtype=dtype)
        module.rotate_and_cache(rotated, heads, cos_sin if turns else None, cache, slot_mapping, head_norm)
        results.append((rotated, cache))
    for kernel, pytorch, expected in zip(*results, (exact, exact_cache), strict=True):
        assert_as_accurate(kernel, pytorch, expected)


@each_dtype
def test_a_norm_that_adds_one_to_its_weight(dtype):
    assert_add_norm(norm_triton, dtype, False, 4, False, *sized((3, 72), (517, 4096)), unit_offset=True)


@each_dtype
@pytest.mark.parametrize(("size", "rotary_size"), [(256, 64), (24, 6)])
def test_gated_heads(dtype, size, rotary_size):
    kernels = rotary_triton.rotate_and_cache, activation_triton.sigmoid_gate
    assert_gated_heads(*kernels, dtype, sized(3, 333), size, rotary_size)


@each_dtype
def test_a_norm_after_the_branch(dtype):
    assert_norms_a_branch_and_scales_the_sum(norm_triton, dtype, *sized((3, 72), (517, 2560)))
