"""What the Triton kernels need to know about the GPU that they run on."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@functools.cache
def is_hopper_or_newer(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


@functools.cache
def overlapped(device: torch.device) -> dict[str, Any]:
    """Launch arguments that let a kernel be scheduled while the one before it still runs."""
    return {"OVERLAP": True, "launch_pdl": True} if is_hopper_or_newer(device) else {"OVERLAP": False}


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Must come before an overlapped kernel touches anything that an earlier kernel writes or reads."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


def power_of_two(size: int) -> int:
    """The least power of two that holds `size`, and that `tl.dot` takes as a side."""
    return max(16, 1 << (size - 1).bit_length())
