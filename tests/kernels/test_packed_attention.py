"""The CUDA kernel for Hopper GPUs. Triton's is in test_attention.py."""

import pytest
import torch

from support.accuracy import DEVICE, assert_as_accurate, randn
from support.kernels import exact_attention
from vergence_kernels.cuda import nvrtc
from vergence_kernels.cuda.packed_attention import packed_attention
from vergence_kernels.torch import packed_attention as packed_attention_torch
from vergence_kernels.torch.packed_attention import Packing

pytestmark = pytest.mark.skipif(bool(nvrtc.why_not_cuda(DEVICE, torch.float16)), reason="needs a Hopper GPU")
each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])


def assert_accurate(q, k, v, lengths):
    packing = Packing.of(lengths, DEVICE)
    results = (attend(q, k, v, packing) for attend in (packed_attention, packed_attention_torch.packed_attention))
    for *inputs, kernel, pytorch in zip(*(tensor.split(lengths) for tensor in (q, k, v, *results)), strict=True):
        assert_as_accurate(kernel, pytorch, exact_attention(*inputs, causal=False))


@each_dtype
@pytest.mark.parametrize("size", [24, 64, 72, 80, 128])
def test_against_float64(dtype, size):
    lengths = [1, 2772, 1024, 37, 129, *[64, 48] * 20]
    assert_accurate(*randn(sum(lengths), 3, 16, size, dtype=dtype).unbind(1), lengths)


@each_dtype
@pytest.mark.parametrize("growth", ["rising", "falling", "one spike"])
def test_scores_far_from_those_of_the_first_tile(dtype, growth):
    """The kernel keeps a stale peak for as long as it can."""
    q, k, v = randn(1500, 3, 4, 80, dtype=dtype).unbind(1)
    ramp = torch.linspace(0, 60, 1500, device=DEVICE)
    q[:, :, 0] = 20 * q[:, :, 0].sign()
    k[:, :, 0] = {"rising": ramp, "falling": -ramp, "one spike": 500 * (ramp == ramp[777])}[growth][:, None]
    assert_accurate(q, k, v, [1500])


def test_an_images_bits_do_not_depend_on_its_neighbours():
    lengths = [37, 700, 0, 9000, 23]
    qkv = randn(sum(lengths), 3, 16, 80, dtype=torch.bfloat16, scale=2)
    for index in (0, 1, 3, 4):
        beside_nan = torch.full_like(qkv, torch.nan)
        image = beside_nan.split(lengths)[index].copy_(qkv.split(lengths)[index]).clone()
        packed = packed_attention(*beside_nan.unbind(1), Packing.of(lengths, DEVICE)).split(lengths)[index]
        assert torch.equal(packed, packed_attention(*image.unbind(1), Packing.of([len(image)], DEVICE)))
