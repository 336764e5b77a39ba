"""Shrinks each row of a stage to a few numbers, so that whole runs can be kept and set against each other."""

import functools
import hashlib

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

WIDTH = 16
_ROWS_AT_ONCE = 2048


def fingerprint(rows: Tensor) -> np.ndarray:
    """float64 `[rows, WIDTH]`: sums of columns under fixed random signs.

    It is linear and keeps a row's squared length on average, so it keeps the distance between two runs too.
    """
    signs = _signs(rows.shape[-1]).to(rows.device)
    sums = [
        F.pad(chunk.double() * signs, (0, -len(signs) % WIDTH)).view(len(chunk), -1, WIDTH).sum(1)
        for chunk in rows.reshape(-1, len(signs)).split(_ROWS_AT_ONCE)
    ]
    return torch.cat(sums).cpu().numpy()


@functools.cache
def _signs(columns: int) -> Tensor:
    # From a hash, since a random generator may change between releases, and saved comparisons must not.
    return torch.tensor([1 - 2 * (byte & 1) for byte in hashlib.shake_128(b"vergence").digest(columns)])
