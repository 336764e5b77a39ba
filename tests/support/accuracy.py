"""The bound that every kernel is held to. With a GPU the kernels run there, large; without, small, interpreted."""

import pytest
import torch

from vergence_kernels.cuda.nvrtc import why_not_cuda

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
# The interpreter's bfloat16 products are not to be trusted.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if ON_GPU else [])]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
# For kernels that are slow to compile, and treat the 16-bit dtypes alike.
each_width = pytest.mark.parametrize("dtype", [DTYPES[0], DTYPES[-1]], ids=str)
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
needs_hopper = pytest.mark.skipif(bool(why_not_cuda(DEVICE, torch.float16)), reason="needs a Hopper GPU")


def sized(small, large):
    return large if ON_GPU else small


def randn(*shape, dtype, scale=1.0):
    return (torch.randn(*shape, device=DEVICE) * scale).to(dtype)


def assert_as_accurate(kernel, pytorch, exact):
    """The kernel's error against float64 is at most twice the torch implementation's, plus one unit of rounding."""
    assert kernel.shape == pytorch.shape == exact.shape
    assert kernel.dtype == pytorch.dtype
    unit = torch.finfo(kernel.dtype).eps * exact.abs().max().item()
    kernel_error, torch_error = ((result.double() - exact).abs().max().item() for result in (kernel, pytorch))
    assert torch_error <= 32 * unit, "the torch implementation itself is wrong"
    assert kernel_error <= 2 * torch_error + unit
