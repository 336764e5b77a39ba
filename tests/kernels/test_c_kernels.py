"""The CPU's C kernels against float64, built for each instruction set that this machine runs."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from support.accuracy import ON_GPU, assert_as_accurate, randn
from support.kernels import (
    Paged,
    assert_add_norm,
    assert_gated_heads,
    assert_keeps_to_its_scope,
    assert_norms_a_branch_and_scales_the_sum,
    exact_activation,
    exact_attention,
    exact_rotation,
    random_levels,
)
from support.mixtures import ROUTINGS, Mixture, assert_routes
from support.recurrent import PUBLISHED, RAGGED, Recurrent, Span, lay_out, with_snapshots
from support.sampling import assert_handles_edges, assert_samples_as_pytorch, sampled
from vergence_kernels import sample_params, toolchain
from vergence_kernels.cpu import activation as c_activation
from vergence_kernels.cpu import delta_net as c_delta_net
from vergence_kernels.cpu import experts as c_experts
from vergence_kernels.cpu import graph, jobs, library
from vergence_kernels.cpu import matmul as c_matmul
from vergence_kernels.cpu import norm as c_norm
from vergence_kernels.cpu import packed_attention as c_packed_attention
from vergence_kernels.cpu import paged_attention as c_paged_attention
from vergence_kernels.cpu import rotary as c_rotary
from vergence_kernels.cpu import sample as c_sample
from vergence_kernels.torch import activation, matmul, packed_attention, paged_attention, rotary, sample
from vergence_kernels.torch.delta_net import CONTINUED, FRESH
from vergence_kernels.torch.experts import Routing
from vergence_kernels.torch.packed_attention import Packing
from vergence_kernels.torch.paged_attention import Grouping

pytestmark = pytest.mark.skipif(ON_GPU, reason="with a GPU, the kernels' tests make their tensors there")
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
each_dtype = pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
RUNNABLE = {"AVX512": ["plain", "AVX2", "AVX512"], "AVX2": ["plain", "AVX2"]}


@pytest.fixture(scope="module", autouse=True, params=RUNNABLE.get(torch.backends.cpu.get_cpu_capability(), ["plain"]))
def instruction_set(request):
    if toolchain.compiler() is None:
        pytest.skip("needs a C compiler")
    built = library.load(library.INSTRUCTIONS.get(request.param, ()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jobs, "library", lambda: built)
        yield


@pytest.fixture
def use_threads(monkeypatch):
    return lambda count: monkeypatch.setattr(jobs, "get_num_threads", lambda: count)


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
@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh", "quick_gelu"])
@pytest.mark.parametrize("gated", [False, True])
def test_activation(dtype, kind, gated):
    for scale in (0.5, 3, 50):
        x = randn(33, 2 * 1101, dtype=dtype, scale=scale)
        kernel, pytorch = (module.activate(x, kind, gated) for module in (c_activation, activation))
        assert_as_accurate(kernel, pytorch, exact_activation(x.double(), kind, gated))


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


@each_dtype
@pytest.mark.parametrize("size", [8, 24, 64, 72, 128])
def test_packed_attention(dtype, size):
    lengths = [1, 440, 64, 37]
    q, k, v = randn(sum(lengths), 3, 2, size, dtype=dtype).unbind(1)
    parts = zip(q.split(lengths), k.split(lengths), v.split(lengths), strict=True)
    exact = torch.cat([exact_attention(*part, causal=False) for part in parts])
    kernel, pytorch = (
        m.packed_attention(q, k, v, Packing.of(lengths, q.device)) for m in (c_packed_attention, packed_attention)
    )
    for sequence in zip(kernel.split(lengths), pytorch.split(lengths), exact.split(lengths), strict=True):
        assert_as_accurate(*sequence)


def test_one_images_overflow_stays_out_of_its_neighbour():
    q, k, v = randn(60, 3, 2, 72, dtype=F16).unbind(1)
    k[37:], v[37:] = torch.nan, torch.nan
    out = c_packed_attention.packed_attention(q, k, v, Packing.of([37, 23], q.device))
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
    kernel, pytorch = (paged.run(m.paged_attention, spans, grouping) for m in (c_paged_attention, paged_attention))
    owners = (torch.arange(heads) + grouping.offset) // grouping.size
    for index, start, _ in spans:
        q, k, v = paged.qkv[index].split([heads, kv_heads, kv_heads], 1)
        exact = exact_attention(q[start:], k[:, owners], v[:, owners], causal=True)
        assert_as_accurate(kernel[index], pytorch[index], exact)


@each_dtype
@pytest.mark.parametrize("size", [24, 128])
def test_attention_has_the_same_bits_whatever_the_chunk_the_batch_the_blocks_or_the_threads(dtype, size, use_threads):
    def scattered(block_size):
        paged = Paged([400, 77], 12, 2, size, dtype, block_size)
        for sequence, first in zip(qkv, paged.first_blocks, strict=True):
            at = torch.arange(len(sequence))
            slots = paged.blocks[first + at // block_size] * block_size + at % block_size
            paged.cache[0, slots], paged.cache[1, slots] = sequence[:, 12:].chunk(2, 1)
        paged.qkv = qkv
        return paged

    qkv, attention = [randn(length, 16, size, dtype=dtype) for length in (400, 77)], c_paged_attention.paged_attention
    use_threads(1)
    alone = [scattered(16).run(attention, [(index, 0, len(x))], Grouping(6))[0] for index, x in enumerate(qkv)]
    spans = [(0, 0, 1), (1, 76, 77), (0, 127, 128), (0, 128, 129), (0, 399, 400), (0, 62, 66), (0, 5, 131), (1, 3, 70)]
    for threads, block_size in ((1, 16), (2, 5), (3, 64)):
        use_threads(threads)
        parts = scattered(block_size).run(attention, [*spans, (0, 131, 390)], Grouping(6))
        for (index, start, stop), part in zip([*spans, (0, 131, 390)], parts, strict=True):
            assert torch.equal(part, alone[index][start:stop]), (threads, index, start, stop)


@pytest.mark.parametrize("heads", [range(0, 4), range(4, 9), range(9, 12)], ids=str)
def test_attention_has_the_same_bits_on_a_rank_with_part_of_the_heads(heads):
    paged, spans = Paged([150], 12, 2, 64, F32, 16), [(0, 149, 150), (0, 20, 140)]
    whole = paged.run(c_paged_attention.paged_attention, spans, Grouping(6))
    paged.heads, paged.qkv = len(heads), [paged.qkv[0][:, heads.start : heads.stop]]
    paged.cache = paged.cache[:, :, heads.start // 6 : heads[-1] // 6 + 1].contiguous()
    parts = paged.run(c_paged_attention.paged_attention, spans, Grouping(6, heads.start % 6))
    for part, expected in zip(parts, whole, strict=True):
        assert torch.equal(part, expected[:, heads.start : heads.stop])


@pytest.mark.parametrize("block", [-1, 5, 2**31 - 1])
def test_a_block_outside_the_cache_is_refused(block):
    paged = Paged([40], 2, 1, 16, F32, 16)  # in three of five blocks
    paged.blocks[2] = block
    paged.run(c_paged_attention.paged_attention, [(0, 31, 32)], Grouping(2))  # which does not reach it
    with pytest.raises(IndexError, match="block id"):
        paged.run(c_paged_attention.paged_attention, [(0, 32, 33)], Grouping(2))
    paged.blocks = paged.blocks[:2]
    with pytest.raises(IndexError, match="longer than its block table"):
        paged.run(c_paged_attention.paged_attention, [(0, 32, 33)], Grouping(2))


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


def test_python_and_c_declare_the_same_structs():
    modules = (
        jobs,
        graph,
        c_activation,
        c_delta_net,
        c_experts,
        c_matmul,
        c_norm,
        c_paged_attention,
        c_rotary,
        c_sample,
    )
    structs = {x for module in modules for x in vars(module).values() if type(x) is type(ctypes.Structure)}
    claims = [f"sizeof({struct.__name__}) == {ctypes.sizeof(struct)}" for struct in structs]
    for struct in structs:
        for field, kind in struct._fields_:
            claims.append(f"offsetof({struct.__name__}, {field}) == {getattr(struct, field).offset}")
            claims.append(
                f"_Generic(({struct.__name__}){{0}}.{field}, double: 1, default: 0) == {kind is jobs.double:d}"
            )
    assert len(structs) >= 11
    claims += [f"offsetof(SampleRow, {name}) == {at}" for name, (_, at) in sample_params.ROW.fields.items()]
    claims += [
        f"sizeof(SampleRow) == {sample_params.ROW.itemsize}",
        f"sizeof(SampleResult) == 4 * {sample_params.RESULT_WORDS}",
    ]
    source = '#include <stddef.h>\n#include "library.c"\n' + "".join(f'_Static_assert({c}, "{c}");\n' for c in claims)
    toolchain.run_compiler(toolchain.compiler(), ["-fsyntax-only", f"-I{library.SOURCES}", "-xc", "-"], source)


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


@each_dtype
@pytest.mark.parametrize("shape", [PUBLISHED._replace(key_heads=2, value_heads=4), RAGGED, RAGGED._replace(taps=2)])
def test_delta_net(dtype, shape, use_threads):
    use_threads(2)
    case = Recurrent(shape, 50, dtype)
    case.assert_accurate(c_delta_net.delta_net, with_snapshots(20, 50), padding=2)
    case.assert_same_bits_however_cut(c_delta_net.delta_net, with_snapshots(20, 50))


@pytest.mark.parametrize(("source", "target"), [(2, 0), (0, 2), (-3, 0), (CONTINUED, 0)])
def test_a_state_slot_out_of_range_is_refused_before_any_is_written(source, target):
    case, states = Recurrent(RAGGED, 2, F32), torch.zeros(2, *RAGGED.state)
    batch = lay_out([Span(0, 1, source, {1: target}), Span(0, 1, FRESH, {1: 1})])
    with pytest.raises(IndexError, match="slot"):
        c_delta_net.delta_net(case.projected, case.net, states, *batch)
    assert not states.any()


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


@pytest.mark.parametrize(("rows", "vocabulary"), [(120, 21), (120, 333), (60, 5003), (12, 151_936)])
def test_the_sampler_draws_pytorchs_tokens(rows, vocabulary):
    assert_samples_as_pytorch(c_sample.sample, rows, vocabulary, "cpu")


def test_the_sampler_at_its_edges():
    assert_handles_edges(c_sample.sample, "cpu")


@pytest.mark.parametrize("top_k", [0, 1, 3, 40, 10**6])
@pytest.mark.parametrize("top_p", [0, 0.3, 0.9, 1])
def test_the_cut_falls_where_a_sort_puts_it_among_ties_and_at_any_scale(top_k, top_p):
    """With many keys on few candidates, a token on the wrong side of the cut would be drawn."""
    rows = []
    for scale, offset, temperature in ((1, 0, 1), (1e-3, -50, 1e-3), (1, 0, 100), (1e4, 3e6, 1e-5), (0, 0, 1)):
        logits = (randn(70, dtype=F32, scale=3).round() * scale + offset).expand(16, -1)
        settings = [{"temperature": temperature, "top_k": top_k, "top_p": top_p}] * 16
        ours, theirs = (sampled(module.sample, logits.contiguous(), settings)[:, 0] for module in (c_sample, sample))
        rows += ours.tolist()
        assert ours.tolist() == theirs.tolist(), (scale, offset)
    assert len(set(rows)) > 5


def test_the_samplers_bits_do_not_depend_on_the_threads_or_the_stride(use_threads):
    wide = randn(9, 9000, dtype=F32, scale=3)
    settings = [{"temperature": 0.8, "top_p": 0.9, "top_logprobs": 5}] * 9
    use_threads(1)
    expected = sampled(c_sample.sample, wide[:, :8191].contiguous(), settings)
    use_threads(3)
    assert (sampled(c_sample.sample, wide[:, :8191], settings) == expected).all()


@pytest.mark.parametrize(
    ("slot", "mask_row", "forced", "cause"), [(2, -1, -1, "slot"), (0, 2, -1, "mask"), (0, -1, 50, "forced")]
)
def test_the_sampler_refuses_an_index_out_of_range(slot, mask_row, forced, cause):
    params = sample_params.as_array(
        sample_params.SampleParams(slot).pack() + sample_params.pack_draw(mask_row, forced, 0)
    )
    with pytest.raises(IndexError, match=cause):
        c_sample.sample(torch.zeros(1, 50), torch.from_numpy(params), sample.SamplerState.empty(2, 50, "cpu"))


@pytest.mark.parametrize("dtype", [F32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("size", "window"), [(24, 37), (512, 130), (64, 0)])
def test_windows_scales_and_tokens_that_see_ahead(dtype, size, window):
    attentions = c_paged_attention.paged_attention, paged_attention.paged_attention
    assert_keeps_to_its_scope(*attentions, dtype, size, 300, window, same_bits=True)


@pytest.mark.parametrize("dtype", [F32, torch.bfloat16], ids=str)
def test_a_norm_after_the_branch(dtype):
    assert_norms_a_branch_and_scales_the_sum(c_norm, dtype, 5, 75)
