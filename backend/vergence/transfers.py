"""Copies to a device and back that do not wait for it."""

import numpy as np
import torch
from torch import Tensor

_SMALL = 2**16  # bytes that CUDA copies from any memory without waiting for the device


def staging_array(rows: int, columns: int) -> np.ndarray:
    """An empty int32 array that a GPU can read where it lies. It must not change until an upload of it has ended."""
    return torch.empty(rows, columns, dtype=torch.int32, pin_memory=torch.cuda.is_initialized()).numpy()


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """`array` in memory from which a copy to `device` does not block."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda" or array.nbytes <= _SMALL or tensor.is_pinned():
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    np.copyto(pinned.numpy(), array)  # PyTorch's copy would wake all its threads
    return pinned


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    if device.type == "cuda" and array.nbytes > _SMALL and torch.cuda.current_stream(device).query():
        return torch.from_numpy(array).to(device)  # there is nothing to wait for, and the driver's copy is faster
    return staged(array, device).to(device, non_blocking=True)


def upload_into(target: Tensor, array: np.ndarray) -> None:
    """Fills the first rows of `target`."""
    target[: len(array)].copy_(staged(array, target.device), non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Valid once the device has got this far."""
    return tensor.to("cpu", non_blocking=True)
