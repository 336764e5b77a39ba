import pytest
import torch

from support.accuracy import DEVICE, assert_as_accurate, each_dtype, randn, sized
from support.kernels import assert_add_norm, exact_rotation, picks
from vergence_kernels.torch import pick, rotary
from vergence_kernels.triton import norm as norm_triton
from vergence_kernels.triton import pick as pick_triton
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
    for kernel, twin, expected in zip(*results, (exact, exact_cache), strict=True):
        assert_as_accurate(kernel, twin, expected)


@pytest.mark.parametrize("module", [pick, pick_triton])
def test_greedy_takes_the_first_best_and_reports_bad_rows(module):
    logits = randn(5, 5003, dtype=torch.float32) - 20
    logits[0, [2100, 2101, 5000]] = 9
    logits[1, 5002] = 9
    logits[2, 7], logits[3, 4000], logits[4, 3000] = torch.nan, torch.inf, -torch.inf
    assert picks(module, logits) == [2100, 5002, *[pick.NOT_FINITE] * 3]


def test_kernel_and_twin_draw_the_same_tokens():
    logits = randn(sized(8, 200), sized(5003, 151936), dtype=torch.float32)
    drawn = picks(pick_triton, logits, 0.9, floor=0.5)
    assert drawn == picks(pick, logits, 0.9, floor=0.5)
    assert drawn != picks(pick, logits)
    assert all(row[token] >= 0.5 for row, token in zip(logits, drawn, strict=True))


def test_draws_follow_the_softmax():
    logits, draws = torch.tensor([2.0, 1.0, 0.5, 0.0, -1.0], device=DEVICE), 4000
    seen = torch.tensor(picks(pick, logits.repeat(draws, 1), 1.5)).bincount(minlength=5)
    expected = (logits.cpu() / 1.5).softmax(0) * draws
    assert ((seen - expected) ** 2 / expected).sum() < 18.5  # chi-squared with 4 degrees of freedom, p = 0.001
