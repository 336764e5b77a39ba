"""Launches packed_attention.cu."""

import functools
import math
from ctypes import c_float, c_int, c_void_p

import torch
from torch import Tensor

from ..torch.packed_attention import Packing
from ..triton import packed_attention as packed_attention_triton
from ..triton.launch import gpu
from . import nvrtc
from .driver import SHARED_BYTES, SLAB, WARPGROUP, Kernel, tensor_map

_WIDEST_HEAD = 128
_GROUPS, _KEYS = 2, 128


def source(dtype: torch.dtype, size: int) -> str:
    row_bytes = 2 * SLAB * -(-size // SLAB)
    slots = min(8, (SHARED_BYTES // row_bytes - 64 * _GROUPS - 2) // _KEYS)
    return nvrtc.source_of(
        "packed_attention",
        dtype,
        {"SIZE": size, "GROUPS": _GROUPS, "KEYS": _KEYS, "SLOTS": slots},
        nvrtc.wgmma("score", _KEYS, a_in_registers=True, b_transposed=True),
        nvrtc.wgmma("mix", size, a_in_registers=True, b_transposed=False),
    )


@functools.cache
def _kernel(dtype: torch.dtype, size: int, device: torch.device) -> Kernel:
    return Kernel(source(dtype, size), "packed_attention", (1 + _GROUPS) * WARPGROUP, device)


def packed_attention(q: Tensor, k: Tensor, v: Tensor, packing: Packing) -> Tensor:
    """The head size is a multiple of 8. Rows past the last sequence are left unwritten."""
    tokens, heads, size = q.shape
    if size > _WIDEST_HEAD:
        return packed_attention_triton.packed_attention(q, k, v, packing)
    out = q.new_empty(q.shape)
    maps = (
        tensor_map(t.data_ptr(), (size, heads, rows, tokens), (t.stride(1), t.stride(0), t.stride(0)), (1, rows, 1))
        for t, rows in ((q, 64 * _GROUPS), (k, _KEYS), (v, _KEYS))
    )
    _kernel(q.dtype, size, q.device)(
        gpu(q.device).multiprocessors,
        *(*maps, c_void_p(out.data_ptr()), c_void_p(packing.starts.data_ptr())),
        *(c_int(len(packing.lengths)), c_int(heads), c_float(math.log2(math.e) / math.sqrt(size))),
    )
    return out
