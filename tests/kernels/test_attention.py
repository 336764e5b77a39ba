import pytest
import torch

from support.accuracy import DEVICE, ON_GPU, assert_as_accurate, each_dtype, randn, sized
from support.kernels import Paged, exact_attention
from vergence_kernels.torch import packed_attention, paged_attention
from vergence_kernels.torch.packed_attention import Packing
from vergence_kernels.torch.paged_attention import Grouping
from vergence_kernels.triton import packed_attention as packed_attention_triton
from vergence_kernels.triton import paged_attention as paged_attention_triton


@each_dtype
@pytest.mark.parametrize("size", [24, 64, 72, 80, 128])
def test_packed_attention(dtype, size):
    lengths = sized([1, 140, 64, 37], [1, 2772, 1024, 37, 129])
    q, k, v = randn(sum(lengths), 3, sized(2, 16), size, dtype=dtype).unbind(1)
    parts = zip(q.split(lengths), k.split(lengths), v.split(lengths), strict=True)
    exact = torch.cat([exact_attention(*part, causal=False) for part in parts])
    packing = Packing.of(lengths, DEVICE)
    kernel, twin = (m.packed_attention(q, k, v, packing) for m in (packed_attention_triton, packed_attention))
    for sequence in zip(kernel.split(lengths), twin.split(lengths), exact.split(lengths), strict=True):
        assert_as_accurate(*sequence)


def test_one_images_overflow_stays_out_of_its_neighbour():
    q, k, v = randn(60, 3, 2, 80, dtype=torch.float16).unbind(1)
    k[37:], v[37:] = torch.nan, torch.nan
    assert packed_attention_triton.packed_attention(q, k, v, Packing.of([37, 23], DEVICE))[:37].isfinite().all()


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "grouping", "size", "block_size"),
    [(12, 2, Grouping(6), 128, 16), (7, 3, Grouping(3, offset=2), 64, 5), (2, 2, Grouping(1), 24, 256)],
)
def test_paged_attention(dtype, heads, kv_heads, grouping, size, block_size):
    lengths = sized([1, 270, 128, 21, 140], [1, 4099, 128, 1312, 2000])
    queries = sized([1, 1, 1, 21, 19], [1, 1, 1, 1312, 333])
    paged = Paged(lengths, heads, kv_heads, size, dtype, block_size)
    spans = [(index, length - queries[index], length) for index, length in enumerate(lengths)]
    kernel = paged.run(paged_attention_triton.paged_attention, spans, grouping)
    owners = (torch.arange(heads) + grouping.offset) // grouping.size
    for attention in (paged_attention.paged_attention, paged_attention.fixed_order_attention):
        twin = paged.run(attention, spans, grouping)
        for index, start, _ in spans:
            q, k, v = paged.qkv[index].split([heads, kv_heads, kv_heads], 1)
            exact = exact_attention(q[start:], k[:, owners], v[:, owners], causal=True)
            assert_as_accurate(kernel[index], twin[index], exact)


@each_dtype
@pytest.mark.parametrize("size", [64, 128])
def test_prefill_and_decode_give_the_same_bits(dtype, size):
    attention = paged_attention_triton.paged_attention if ON_GPU else paged_attention.fixed_order_attention
    length = sized(400, 2500)
    paged = Paged([length], 12, 2, size, dtype, 16)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    (whole,) = paged.run(attention, [(0, 0, length)], Grouping(6))
    spans = [(0, 0, 1), (0, 127, 128), (0, 128, 129), (0, length - 1, length), (0, 5, 131), (0, 131, 390)]
    parts = paged.run(attention, spans, Grouping(6))
    torch.set_num_threads(threads)
    for (_, start, stop), part in zip(spans, parts, strict=True):
        assert torch.equal(part, whole[start:stop]), (start, stop)
