"""What a device offers, and how data crosses to it and back without waiting for it."""

import platform
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from vergence_kernels.cpu.library import why_not_c
from vergence_kernels.ops import why_not_triton

from .runtime.protocol import Hardware

_CPU_FEATURES = {"bfloat16": ("avx512_bf16", "amx_bf16", "bf16"), "float16": ("avx512_fp16", "amx_fp16", "fp16_arith")}


def inspect_device(device: torch.device, sharers: int = 1) -> Hardware:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        newer = ["bfloat16"] if torch.cuda.get_device_capability(device) >= (8, 0) else []
        dtypes, runs_triton = ["float32", "float16", *newer], why_not_triton(device) is None
        return Hardware(torch.cuda.get_device_name(device), total, free, dtypes, runs_triton, sharers)
    memory = psutil.virtual_memory()
    total, free = memory.total, memory.available
    with suppress(OSError, ValueError):  # a container's limit, where there is one
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        total, free = min(total, limit), min(free, limit - psutil.Process().memory_info().rss)
    features = torch.cpu.get_capabilities()
    native = [dtype for dtype, names in _CPU_FEATURES.items() if any(features.get(name) for name in names)]
    return Hardware(f"{platform.machine()} CPU", total, free, ["float32", *native], False, sharers, why_not_c())


def use_one_thread() -> None:
    """Keeps PyTorch single-threaded on the calling thread, and leaves the rest of the program as it was."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    # That also set the count that new threads start with. Another thread can undo just that part.
    undo = threading.Thread(target=torch.set_num_threads, args=(before,))
    undo.start()
    undo.join()


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """`array` in memory from which a copy to `device` does not block."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Valid once the device has got this far."""
    return tensor.to("cpu", non_blocking=True)
