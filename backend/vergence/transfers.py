"""Copies to a device and back that do not wait for it."""

import numpy as np
import torch
from torch import Tensor


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """`array` in memory from which a copy to `device` does not block."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    np.copyto(pinned.numpy(), array)  # PyTorch's copy would wake all its threads
    return pinned


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


def upload_into(target: Tensor, array: np.ndarray) -> None:
    """Fills the first rows of `target`."""
    target[: len(array)].copy_(staged(array, target.device), non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Valid once the device has got this far."""
    return tensor.to("cpu", non_blocking=True)
