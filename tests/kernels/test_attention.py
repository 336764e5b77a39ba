from itertools import product

import pytest
import torch
import triton.language as tl

from support.accuracy import DEVICE, ON_GPU, assert_as_accurate, each_dtype, each_width, randn, sized
from support.kernels import Paged, assert_keeps_to_its_scope, exact_attention
from vergence_kernels.torch import packed_attention, paged_attention
from vergence_kernels.torch.packed_attention import Packing
from vergence_kernels.torch.paged_attention import Extent, Grouping, PagedBatch
from vergence_kernels.triton import packed_attention as packed_attention_triton
from vergence_kernels.triton import paged_attention as paged_attention_triton
from vergence_kernels.triton import split_kv

FIXED_ORDER = {"triton": paged_attention_triton.fixed_order_attention, "torch": paged_attention.fixed_order_attention}


@each_dtype
@pytest.mark.parametrize("size", [24, 64, 72, 80, 128])
def test_packed_attention(dtype, size):
    lengths = sized([1, 140, 64, 37], [1, 2772, 1024, 37, 129])
    q, k, v = randn(sum(lengths), 3, sized(2, 16), size, dtype=dtype).unbind(1)
    parts = zip(q.split(lengths), k.split(lengths), v.split(lengths), strict=True)
    exact = torch.cat([exact_attention(*part, causal=False) for part in parts])
    packing = Packing.of(lengths, DEVICE)
    kernel, pytorch = (m.packed_attention(q, k, v, packing) for m in (packed_attention_triton, packed_attention))
    for sequence in zip(kernel.split(lengths), pytorch.split(lengths), exact.split(lengths), strict=True):
        assert_as_accurate(*sequence)


def test_one_images_overflow_stays_out_of_its_neighbour():
    q, k, v = randn(60, 3, 2, 80, dtype=torch.float16).unbind(1)
    k[37:], v[37:] = torch.nan, torch.nan
    assert packed_attention_triton.packed_attention(q, k, v, Packing.of([37, 23], DEVICE))[:37].isfinite().all()


def assert_paged_attention(paged, spans, grouping):
    heads, kv_heads = paged.heads, paged.cache.shape[2]
    owners = (torch.arange(heads) + grouping.offset) // grouping.size
    results = {}
    for module in (paged_attention_triton, paged_attention):
        results[module] = [
            paged.run(f, spans, grouping) for f in (module.paged_attention, module.fixed_order_attention)
        ]
    for at, (index, start, _) in enumerate(spans):
        q, k, v = paged.qkv[index].split([heads, kv_heads, kv_heads], 1)
        exact = exact_attention(q[start:], k[:, owners], v[:, owners], causal=True)
        for kernel, pytorch in product(*results.values()):
            assert_as_accurate(kernel[at], pytorch[at], exact)


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "grouping", "size", "block_size"),
    [
        (12, 2, Grouping(6), 128, 16),
        (7, 3, Grouping(3, offset=2), 64, 5),
        (2, 2, Grouping(1), 24, 256),
        (*sized((2, 1), (16, 4)), Grouping(sized(2, 4)), 256, 16),
    ],
)
def test_paged_attention(dtype, heads, kv_heads, grouping, size, block_size):
    lengths = sized([1, 150, 64, 21, 75], [1, 4099, 128, 1312, 2000])
    queries = sized([1, 1, 1, 5, 23], [1, 1, 1, 1312, 333])
    paged = Paged(lengths, heads, kv_heads, size, dtype, block_size)
    spans = [(index, length - queries[index], length) for index, length in enumerate(lengths)]
    assert_paged_attention(paged, spans, grouping)


@each_width
@pytest.mark.parametrize("fixed_order", [False, True])
@pytest.mark.parametrize(("size", "window"), sized([(16, 37), (16, 0)], [(256, 512), (256, 37), (512, 0)]))
def test_windows_scales_and_tokens_that_see_ahead(dtype, fixed_order, size, window, tensor_cores):
    name = "fixed_order_attention" if fixed_order else "paged_attention"
    attentions = (getattr(module, name) for module in (paged_attention_triton, paged_attention))
    assert_keeps_to_its_scope(*attentions, dtype, size, sized(200, 1400), window, fixed_order)


def test_one_long_context_among_many_short_ones(monkeypatch):
    """More sequences than the kernels read at once, and more parts than they merge at once."""
    if not ON_GPU:
        monkeypatch.setattr(split_kv, "_AT_ONCE", tl.constexpr(4))
    lengths = torch.randint(1, sized(100, 400), (sized(6, 300),)).tolist()
    lengths[-2] = sized(2200, 150_000)
    paged = Paged(lengths, 2, 1, 16, torch.float16, 16)
    assert_paged_attention(paged, [(index, n - 1, n) for index, n in enumerate(lengths)], Grouping(2))


@pytest.mark.parametrize("attention", [paged_attention_triton.paged_attention, FIXED_ORDER["triton"]])
def test_a_graphs_padding_changes_nothing(attention):
    paged = Paged([70, 30], 2, 1, 16, torch.float16, 16)
    spans = [(0, 69, 70), (0, 69, 70), (1, 3, 30)]  # the tile follows the number of decodes, so both runs have two
    qkv = torch.cat([paged.qkv[index][start:stop] for index, start, stop in spans])
    real = [Extent(0, 1, 70, 0), Extent(1, 1, 0, 0), Extent(2, 27, 30, paged.first_blocks[1]), Extent(29, 0, 0, 0)]
    captured = [*real[:2], Extent(2, 200, 200, 0), Extent(202, 2, 2, 0)]  # only the table on the device is current
    table = torch.tensor(real, dtype=torch.int32, device=DEVICE)
    out = attention(qkv, 2, paged.cache, PagedBatch(captured, table, paged.blocks, 16, 2, 4096), Grouping(2))
    decoded, _, prefilled = paged.run(attention, spans, Grouping(2))
    assert torch.equal(out, torch.cat((decoded, torch.zeros_like(decoded), prefilled)))


def test_spare_places_for_decodes_leave_the_rows_of_many_prompts_alone():
    lengths = [9] + [2 + 7 * n % 40 for n in range(35)]
    paged, spans = Paged(lengths, 2, 1, 16, torch.float16, 16), [(0, 8, 9)]
    spans += [(index, 0, lengths[index]) for index in range(1, 36)]
    qkv, extents = torch.cat([paged.qkv[index][start:stop] for index, start, stop in spans]), []
    for index, start, stop in spans:
        extents.append(Extent(sum(one.queries for one in extents), stop - start, stop, paged.first_blocks[index]))
    extents[1:1] = [Extent(0, 0, 0, 0)] * 7
    batch = PagedBatch(extents, torch.tensor(extents, dtype=torch.int32, device=DEVICE), paged.blocks, 16, 8, 64)
    out = paged_attention_triton.paged_attention(qkv, 2, paged.cache, batch, Grouping(2))
    torch.testing.assert_close(
        out, torch.cat(paged.run(paged_attention.paged_attention, spans, Grouping(2))), atol=4e-3, rtol=0
    )


@each_dtype
@pytest.mark.parametrize("kind", sized(["triton", "torch"], ["triton"]))
@pytest.mark.parametrize("size", sized([64], [64, 128]))
def test_prefill_and_decode_give_the_same_bits(dtype, kind, size, one_thread, tensor_cores):
    attention, length, group = FIXED_ORDER[kind], sized(150, 2500), sized(2, 6)
    paged = Paged([length], 2 * group, 2, size, dtype, 16)
    (whole,) = paged.run(attention, [(0, 0, length)], Grouping(group))
    last = (0, length - 1, length)
    for spans in ([last], [(0, 0, 1), (0, 127, 128), (0, 128, 129), last, (0, 5, 31), (0, 120, sized(140, 390))]):
        for (_, start, stop), part in zip(spans, paged.run(attention, spans, Grouping(group)), strict=True):
            assert torch.equal(part, whole[start:stop]), (start, stop)


def test_contexts_that_outgrow_the_scratch_keep_their_bits(monkeypatch, tensor_cores):
    if not ON_GPU:
        monkeypatch.setattr(paged_attention_triton, "PARTIAL_RESULTS", 5)
    lengths = sized([700, 300], [200_000, 70_000])
    paged = Paged(lengths, 2, 1, 16, torch.float16, 16)
    decoded, prefilled = (
        paged.run(FIXED_ORDER["triton"], [(index, n - queries, n) for index, n in enumerate(lengths)], Grouping(2))
        for queries in (1, 2)
    )
    for one, two in zip(decoded, prefilled, strict=True):
        assert torch.equal(one, two[1:])
