"""Attention, in the CPU's C kernels."""

import pytest
import torch

from support.accuracy import assert_as_accurate, randn
from support.c_kernels import F16, F32, each_dtype
from support.kernels import (
    Paged,
    assert_keeps_to_its_scope,
    exact_attention,
)
from vergence_kernels.cpu import packed_attention as c_packed_attention
from vergence_kernels.cpu import paged_attention as c_paged_attention
from vergence_kernels.torch import packed_attention, paged_attention
from vergence_kernels.torch.packed_attention import Packing
from vergence_kernels.torch.paged_attention import Grouping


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


@pytest.mark.parametrize("dtype", [F32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("size", "window"), [(24, 37), (512, 130), (64, 0)])
def test_windows_scales_and_tokens_that_see_ahead(dtype, size, window):
    attentions = c_paged_attention.paged_attention, paged_attention.paged_attention
    assert_keeps_to_its_scope(*attentions, dtype, size, 300, window, same_bits=True)
