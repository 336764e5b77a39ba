"""The CPU's C kernels against float64, built for each instruction set that this machine runs."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from support.accuracy import ON_GPU, assert_as_accurate, randn
from support.kernels import Paged, assert_add_norm, exact_activation, exact_attention, exact_rotation, picks
from vergence_kernels.cpu import kernels as c_kernels
from vergence_kernels.cpu import library as c_library
from vergence_kernels.torch import activation, matmul, packed_attention, paged_attention, pick, rotary
from vergence_kernels.torch.packed_attention import Packing
from vergence_kernels.torch.paged_attention import Grouping

pytestmark = pytest.mark.skipif(ON_GPU, reason="with a GPU, the kernels' tests make their tensors there")
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
each_dtype = pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
RUNNABLE = {"AVX512": ["plain", "AVX2", "AVX512"], "AVX2": ["plain", "AVX2"]}


@pytest.fixture(scope="module", autouse=True, params=RUNNABLE.get(torch.backends.cpu.get_cpu_capability(), ["plain"]))
def instruction_set(request):
    if c_library.compiler() is None:
        pytest.skip("needs a C compiler")
    built = c_library.load(c_library.INSTRUCTIONS.get(request.param, ()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(c_kernels, "library", lambda: built)
        yield


@pytest.fixture
def use_threads(monkeypatch):
    return lambda count: monkeypatch.setattr(c_kernels, "get_num_threads", lambda: count)


@pytest.mark.parametrize(("dtype", "held"), [(F32, F32), (F32, BF16), (F32, F16), (BF16, BF16), (F16, F16)], ids=str)
@pytest.mark.parametrize("kind", [None, "silu", "gelu", "gelu_tanh", "quick_gelu"])
def test_linear(dtype, held, kind):
    columns, depth = 2 * 75, 601
    weight, bias = randn(columns, depth, dtype=held, scale=2 * depth**-0.5), randn(columns, dtype=dtype)
    for gated in (False, True) if kind else (False,):
        panels = c_kernels.arrange(weight, gated)
        assert panels.values.dtype == held
        for rows in (*range(1, 14), 200):
            x = randn(rows, depth, dtype=dtype)
            exact = exact_activation(F.linear(x.double(), weight.double(), bias.double()), kind, gated)
            twin = matmul.linear(x, weight.to(dtype), bias, kind, gated)
            assert_as_accurate(c_kernels.linear(x, panels, bias, kind, gated), twin, exact)


@each_dtype
@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh", "quick_gelu"])
@pytest.mark.parametrize("gated", [False, True])
def test_activation(dtype, kind, gated):
    for scale in (0.5, 3, 50):
        x = randn(33, 2 * 1101, dtype=dtype, scale=scale)
        kernel, twin = (module.activate(x, kind, gated) for module in (c_kernels, activation))
        assert_as_accurate(kernel, twin, exact_activation(x.double(), kind, gated))


@each_dtype
@pytest.mark.parametrize("rows", [1, 67])
def test_k_splits(dtype, rows):
    split_bounds = (0, 2304, 4608, 4608, 6785, 8960)
    x, weight = randn(rows, split_bounds[-1], dtype=dtype), randn(41, split_bounds[-1], dtype=dtype, scale=0.05)
    exact = torch.stack([x[:, a:b].double() @ weight[:, a:b].double().T for a, b in pairwise(split_bounds)])
    panels = c_kernels.arrange(weight)
    assert_as_accurate(c_kernels.k_splits(x, panels, split_bounds), matmul.k_splits(x, weight, split_bounds), exact)
    assert_as_accurate(
        c_kernels.one_split(x, panels, split_bounds), matmul.k_splits(x, weight, (0, 8960)), exact.sum(0)[None]
    )


@each_dtype
def test_bits_do_not_depend_on_the_batch_the_shard_or_the_threads(dtype, use_threads):
    x, weight = randn(300, 1536, dtype=dtype), randn(256, 1536, dtype=dtype, scale=0.03)
    split_bounds, panels = (0, 384, 768, 1152, 1536), c_kernels.arrange(weight)
    whole, whole_splits = c_kernels.linear(x, panels, None, "silu"), c_kernels.k_splits(x, panels, split_bounds)
    for threads, rows in enumerate((slice(7, 8), slice(3, 30), slice(100, 150), slice(0, 300)), 1):
        use_threads(threads)
        for columns in (slice(0, 16), slice(45, 208), slice(None)):
            part = c_kernels.linear(x[rows], c_kernels.arrange(weight[columns]), None, "silu")
            assert torch.equal(part, whole[rows, columns])
        second_rank = c_kernels.k_splits(x[rows, 768:], c_kernels.arrange(weight[:, 768:]), split_bounds[:3])
        assert torch.equal(second_rank, whole_splits[2:, rows])


def test_callers_on_several_threads_get_their_own_results(use_threads):
    panels, inputs = c_kernels.arrange(randn(640, 96, dtype=BF16)), randn(2000, 2, 96, dtype=F32)
    use_threads(1)
    expected = [c_kernels.linear(x, panels) for x in inputs]
    use_threads(3)
    with ThreadPoolExecutor(3) as callers:
        assert all(map(torch.equal, callers.map(lambda x: c_kernels.linear(x, panels), inputs), expected))


@each_dtype
def test_panels_give_back_their_rows(dtype):
    weight, rows = randn(131, 37, dtype=dtype), torch.randperm(131).int()
    panels = c_kernels.arrange(weight)
    assert torch.equal(panels.look_up(rows), weight[rows])
    for absent in (-1, 131):
        with pytest.raises(IndexError):
            panels.look_up(torch.tensor([absent]))


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_16_bit_numbers_are_widened_and_rounded_as_pytorch_does(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]
    panels = c_kernels.arrange(every)
    for factor in (1, 1.5, 0.37):
        x = torch.tensor([[factor]], dtype=dtype)
        exact = x.float() * every.float().T
        for ours, expected in (
            (c_kernels.linear(x.float(), panels), exact),
            (c_kernels.linear(x, panels), exact.to(dtype)),
        ):
            torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)


@each_dtype
@pytest.mark.parametrize("size", [8, 24, 64, 72, 128])
def test_packed_attention(dtype, size):
    lengths = [1, 440, 64, 37]
    q, k, v = randn(sum(lengths), 3, 2, size, dtype=dtype).unbind(1)
    parts = zip(q.split(lengths), k.split(lengths), v.split(lengths), strict=True)
    exact = torch.cat([exact_attention(*part, causal=False) for part in parts])
    kernel, twin = (m.packed_attention(q, k, v, Packing.of(lengths, q.device)) for m in (c_kernels, packed_attention))
    for sequence in zip(kernel.split(lengths), twin.split(lengths), exact.split(lengths), strict=True):
        assert_as_accurate(*sequence)


def test_one_images_overflow_stays_out_of_its_neighbour():
    q, k, v = randn(60, 3, 2, 72, dtype=F16).unbind(1)
    k[37:], v[37:] = torch.nan, torch.nan
    out = c_kernels.packed_attention(q, k, v, Packing.of([37, 23], q.device))
    assert out[:37].isfinite().all()
    assert out[37:].isnan().all()


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "grouping", "size", "block_size"),
    [(12, 2, Grouping(6), 128, 16), (7, 3, Grouping(3, offset=2), 64, 5), (2, 2, Grouping(1), 24, 256)],
)
def test_paged_attention(dtype, heads, kv_heads, grouping, size, block_size):
    lengths, queries = [1, 1270, 128, 21, 340], [1, 1, 1, 21, 219]
    paged = Paged(lengths, heads, kv_heads, size, dtype, block_size)
    spans = [(index, length - queries[index], length) for index, length in enumerate(lengths)]
    kernel, twin = (paged.run(m.paged_attention, spans, grouping) for m in (c_kernels, paged_attention))
    owners = (torch.arange(heads) + grouping.offset) // grouping.size
    for index, start, _ in spans:
        q, k, v = paged.qkv[index].split([heads, kv_heads, kv_heads], 1)
        exact = exact_attention(q[start:], k[:, owners], v[:, owners], causal=True)
        assert_as_accurate(kernel[index], twin[index], exact)


@each_dtype
@pytest.mark.parametrize("size", [24, 128])
def test_prefill_and_decode_give_the_same_bits(dtype, size):
    paged = Paged([400], 12, 2, size, dtype, 16)
    (whole,) = paged.run(c_kernels.paged_attention, [(0, 0, 400)], Grouping(6))
    spans = [(0, 0, 1), (0, 127, 128), (0, 128, 129), (0, 399, 400), (0, 62, 66), (0, 5, 131), (0, 131, 390)]
    for (_, start, stop), part in zip(spans, paged.run(c_kernels.paged_attention, spans, Grouping(6)), strict=True):
        assert torch.equal(part, whole[start:stop]), (start, stop)


@each_dtype
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize(("k_splits", "scaled"), [(0, False), (1, False), (4, False), (1, True), (4, True)])
@pytest.mark.parametrize(("rows", "width"), [(3, 75), (40, 1536)])
def test_add_norm(dtype, centered, k_splits, scaled, rows, width):
    assert_add_norm(c_kernels, dtype, centered, k_splits, scaled, rows, width)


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
    for module in (c_kernels, rotary):
        rotated, cache = qkv.clone(), qkv.new_zeros(2, 2 * tokens, kv_heads, size)
        module.rotate_and_cache(rotated, heads, cos_sin if turns else None, cache, slot_mapping, head_norm)
        results.append((rotated, cache))
    for kernel, twin, exact in zip(*results, exact_rotation(qkv, heads, cos_sin, slot_mapping, head_norm), strict=True):
        assert_as_accurate(kernel, twin, exact)


def test_greedy_takes_the_first_best_and_reports_bad_rows():
    logits = randn(5, 5003, dtype=F32) - 20
    logits[0, [2100, 2101, 5000]] = 9
    logits[1, 5002] = 9
    logits[2, 7], logits[3, 5001], logits[4, 3000] = torch.nan, torch.inf, -torch.inf
    assert picks(c_kernels, logits) == [2100, 5002, *[pick.NOT_FINITE] * 3]


@pytest.mark.parametrize(("temperature", "floor"), [(0.9, 0.5), (0.1, -torch.inf), (30.0, -torch.inf)])
def test_kernel_and_twin_draw_the_same_tokens(temperature, floor):
    logits = randn(200, 5003, dtype=F32)
    drawn = picks(c_kernels, logits, temperature, floor)
    assert drawn == picks(pick, logits, temperature, floor)
    assert drawn != picks(pick, logits)
