"""What the Triton kernels need to know about the GPU that they run on."""

import functools
from typing import Any, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

T = TypeVar("T")


class Gpu(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # the most bytes for one program


INTERPRETER = Gpu((0, 0), 8, 2**18)


@functools.cache
def gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return INTERPRETER
    facts: Any = torch.cuda.get_device_properties(device)
    return Gpu((facts.major, facts.minor), facts.multi_processor_count, facts.shared_memory_per_block_optin)


def is_hopper_or_newer(device: torch.device) -> bool:
    return gpu(device).capability >= (9, 0)


def first_that_fits(device: torch.device, needs: dict[T, int]) -> T:
    """`needs` has tiles, fastest first, with their bytes of shared memory. The last is taken if no other fits."""
    return next((tile for tile, size in needs.items() if size <= gpu(device).shared_memory), [*needs][-1])


@functools.cache
def overlapped(device: torch.device) -> dict[str, Any]:
    """Launch arguments that let a kernel be scheduled while the one before it still runs."""
    return {"OVERLAP": True, "launch_pdl": True} if is_hopper_or_newer(device) else {"OVERLAP": False}


@triton.jit
def await_inputs(OVERLAP: tl.constexpr, RUN_AHEAD: tl.constexpr = False) -> None:
    """Before this, an overlapped kernel may only read weights and a batch's tables, which no such kernel writes.

    It also lets the next kernel start: after the wait, or with `RUN_AHEAD` before it, so that a chain of short kernels
    is resident all at once.
    """
    if OVERLAP:
        if RUN_AHEAD:
            gdc_launch_dependents()
            gdc_wait()
        else:
            gdc_wait()
            gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Asks for these lines to be brought into the L2 cache, and does not wait for them."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1
    )


def power_of_two(size: int) -> int:
    """The least power of two that holds `size`, and that `tl.dot` takes as a side."""
    return max(16, 1 << (size - 1).bit_length())
