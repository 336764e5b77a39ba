"""What a device offers, and which threads use it."""

import os
import platform
import re
import threading

import torch

from vergence_kernels.cpu.library import why_not_c
from vergence_kernels.ops import why_not_triton

from . import machine
from .errors import SetupError
from .runtime.protocol import Hardware

_CPU_FEATURES = {"bfloat16": ("avx512_bf16", "amx_bf16", "bf16"), "float16": ("avx512_fp16", "amx_fp16", "fp16_arith")}


def usable_gpu(index: int) -> torch.device:
    """Raises `SetupError` if there is no such GPU, or the installed PyTorch cannot run on it."""
    if index >= (count := torch.cuda.device_count()):
        raise SetupError(f"There is no GPU cuda:{index}: PyTorch finds {count}, numbered from 0. Change --device.")
    built, (major, minor) = torch.cuda.get_arch_list(), torch.cuda.get_device_capability(index)
    if built and not torch.version.hip and not any(_runs_on(target, major, minor) for target in built):
        raise SetupError(
            f"PyTorch {torch.__version__} has no code for this {torch.cuda.get_device_name(index)} "
            f"(sm_{major}{minor}), only for {', '.join(built)}. Install a build of PyTorch for "
            f"{'CUDA 12.6' if (major, minor) < (7, 5) else 'the newest CUDA'}, or use --device cpu."
        )
    return torch.device("cuda", index)


def _runs_on(target: str, major: int, minor: int) -> bool:
    """sm_80 is machine code for 8.0 to 8.9, and sm_90a for 9.0 only. compute_80 is PTX, which later GPUs compile."""
    if not (match := re.fullmatch(r"(sm|compute)_(\d+)(\d)([a-z]?)", target)):
        return True
    built_for = int(match[2]), int(match[3])
    if match[4] == "a":
        return built_for == (major, minor)
    return built_for <= (major, minor) and (built_for[0] == major or (match[1] == "compute" and not match[4]))


def use_device(device: torch.device) -> None:
    """For every thread that touches the device. Left at GPU 0, it would open a context of hundreds of MiB there."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def inspect_device(device: torch.device, sharers: int = 1) -> Hardware:
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info(device)
        newer = ["bfloat16"] if torch.cuda.get_device_capability(device) >= (8, 0) else []
        name, dtypes = torch.cuda.get_device_name(device), ["float32", "float16", *newer]
        return Hardware(name, total, free, dtypes, sharers, why_not_triton=why_not_triton(device))
    (total, free), features = machine.memory(), torch.cpu.get_capabilities()
    native = [dtype for dtype, names in _CPU_FEATURES.items() if any(features.get(name) for name in names)]
    return Hardware(f"{platform.machine()} CPU", total, free, ["float32", *native], sharers, why_not_c=why_not_c())


def fit_threads(sharers: int = 1) -> None:
    """PyTorch counts the host's cores, and a CPU quota then stops all its threads in turn. The user's count wins."""
    threads = torch.get_num_threads()
    allowed = threads if "OMP_NUM_THREADS" in os.environ else min(threads, machine.cpus())
    if (share := max(1, allowed // sharers)) != threads:
        torch.set_num_threads(share)


def use_one_thread() -> None:
    """Keeps PyTorch single-threaded on the calling thread, and leaves the rest of the program as it was."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    # That also set the count that new threads start with. Another thread can undo just that part.
    undo = threading.Thread(target=torch.set_num_threads, args=(before,))
    undo.start()
    undo.join()
