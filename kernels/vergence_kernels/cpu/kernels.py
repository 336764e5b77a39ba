"""Calls the kernels in `c/`. They compute in float32 and in a fixed order; their twins document the signatures.

Each call packs its arguments into one struct. A tape can record those of a decoder's layers, which must therefore
leave no arithmetic or copying to PyTorch.
"""

import functools
from dataclasses import dataclass
from itertools import accumulate, pairwise
from struct import Struct

import torch
import torch.nn.functional as F
from torch import Tensor, get_num_threads

from ..torch import norm as torch_norm
from ..torch import pick
from ..torch.activation import Activation
from ..torch.norm import Norm
from ..torch.packed_attention import Packing
from ..torch.paged_attention import Grouping, PagedBatch
from ..torch.rotary import HeadNorm
from .graph import call
from .library import library

_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2, "gelu_tanh": 3, "quick_gelu": 4}
_SPAN, _ARRANGING, _LOOK_UP, _PRODUCT, _ATTENTION, _ACTIVATING, _ADD_NORM, _ROTATION, _PICKING = (
    Struct(fields).pack for fields in ("2q", "8q", "9q", "16q", "22q", "9q", "19qd", "17qd", "11q")
)


@dataclass(frozen=True)
class PackedWeight:
    """A weight in the order that `c/matmul.c` reads it, in any of the three dtypes."""

    values: Tensor  # [panels, depth, two vectors' lanes]
    outputs: int
    gated: bool

    @functools.cached_property
    def fields(self) -> tuple[int, ...]:
        return *_array(self.values), len(self.values), self.outputs, self.values.shape[1], self.gated

    def __len__(self) -> int:
        return self.outputs

    def look_up(self, rows: Tensor) -> Tensor:
        """Those rows of the plain matrix, for an embedding that is also the head."""
        rows, out = rows.long().contiguous(), self.values.new_empty(len(rows), self.values.shape[1])
        if not library().look_up(_LOOK_UP(*self.fields, out.data_ptr(), rows.data_ptr(), len(rows))):
            raise IndexError(f"The matrix has only {self.outputs} rows.")
        return out


def padded_rows(rows: int) -> int:
    """Whole pairs of the widest panels, so that a weight takes the same bytes on every CPU."""
    return rows + -rows % 64


def room_for_packed(sizes: list[int]) -> tuple[Tensor, ...]:
    """Spans of so many bytes, cut from one allocation. On huge pages, which that allows, they are read faster."""
    room = torch.empty(sum(sizes), dtype=torch.uint8)
    library().prefer_huge_pages(_SPAN(room.data_ptr(), room.data_ptr() + len(room)))
    return room.split(sizes)


def arrange(weight: Tensor, gated: bool = False, room: Tensor | None = None) -> PackedWeight:
    weight, height = weight.contiguous(), 2 * library().lanes()
    shape = padded_rows(len(weight)) // height, weight.shape[1], height
    values = weight.new_empty(shape) if room is None else room.view(weight.dtype).view(shape)
    panels = PackedWeight(values, len(weight) // (1 + gated), gated)
    library().arrange(_ARRANGING(*panels.fields, weight.data_ptr(), get_num_threads()))
    return panels


def linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    gated: bool = False,
) -> Tensor:
    assert gated == weight.gated
    out = torch.empty(x.shape[0], weight.outputs, dtype=x.dtype)
    _product(x, weight, bias, out, 0, x.shape[1], activation)
    return out


def k_splits(x: Tensor, weight: PackedWeight, split_bounds: tuple[int, ...]) -> Tensor:
    out = torch.empty(len(split_bounds) - 1, x.shape[0], weight.outputs, dtype=torch.float32)
    for split, (start, stop) in zip(out, pairwise(split_bounds), strict=True):
        _product(x, weight, None, split, start, stop)
    return out


def one_split(x: Tensor, weight: PackedWeight, split_bounds: tuple[int, ...]) -> Tensor:
    """`leaves` for callers that need only their sum."""
    out = torch.empty(1, x.shape[0], weight.outputs, dtype=torch.float32)
    _product(x, weight, None, out, 0, x.shape[1])
    return out


def _product(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    out: Tensor,
    start: int,
    stop: int,
    kind: Activation | None = None,
) -> None:
    x = x.contiguous() if x.dtype is torch.float32 else _activated(x, None, False, torch.float32)
    rows, depth = x.shape
    assert stop <= depth == weight.fields[4]
    settings = rows, start, stop, _ACTIVATIONS[kind], get_num_threads()
    call(library().product, _PRODUCT(*weight.fields, x.data_ptr(), *_array(bias), *_array(out), *settings), out)


def library_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None, gated: bool = False
) -> Tensor:
    """For a plain weight: PyTorch's product, and an activation that makes no float32 copies."""
    y = F.linear(x, weight, bias)
    return activate(y, activation, gated) if activation else y


def activate(x: Tensor, kind: Activation, gated: bool = False) -> Tensor:
    return _activated(x, kind, gated, x.dtype)


def _activated(x: Tensor, kind: Activation | None, gated: bool, dtype: torch.dtype) -> Tensor:
    x, out = x.contiguous(), torch.empty(x.shape[0], x.shape[1] // (1 + gated), dtype=dtype)
    job = _ACTIVATING(*_array(x), *_array(out), *out.shape, gated, _ACTIVATIONS[kind], get_num_threads())
    call(library().activate_rows, job, out)
    return out


def add_norm(
    residual: Tensor,
    norm: Norm,
    branch: Tensor | None = None,
    branch_bias: Tensor | None = None,
    branch_scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    if not residual.is_contiguous():
        return torch_norm.add_norm(residual, norm, branch, branch_bias, branch_scale, out)
    rows, width = residual.shape
    out = torch.empty(rows, width, dtype=norm.weight.dtype) if out is None else out
    job = _ADD_NORM(
        *_array(residual), *_array(norm.weight), *_array(norm.bias),
        *_array(branch), *_array(branch_bias), *_array(branch_scale), *_array(out),
        rows, width, 0 if branch is None else branch.shape[0], norm.centered, get_num_threads(), norm.eps,
    )  # fmt: skip
    call(library().add_norm, job, out)
    return out


def rotate_and_cache(
    qkv: Tensor,
    query_heads: int,
    cos_sin: Tensor | None,
    cache: Tensor | None = None,
    slot_mapping: Tensor | None = None,
    norm: HeadNorm | None = None,
) -> None:
    rows, heads, size = qkv.shape
    query_weight, key_weight, eps = norm or (None, None, 0.0)
    slots_at, room = (0, 0) if cache is None or slot_mapping is None else (_integers(slot_mapping), cache.shape[1])
    job = _ROTATION(
        *_array(qkv), *_array(cos_sin), *_array(cache), *_array(query_weight), *_array(key_weight), slots_at,
        rows, query_heads, (heads - query_heads) // 2, size, room, get_num_threads(), eps,
    )  # fmt: skip
    call(library().rotate_and_cache, job)


def paged_attention(qkv: Tensor, heads: int, cache: Tensor, batch: PagedBatch, grouping: Grouping) -> Tensor:
    (rows, all_heads, size), (_, room, kv_heads, _) = qkv.shape, cache.shape
    out = torch.empty(rows, heads, size, dtype=qkv.dtype)
    keys, kind = _array(cache)
    stride, sequences = kv_heads * size, len(batch.extents)
    most_queries = 1 if sequences == rows else max(extent.queries for extent in batch.extents)
    job = _ATTENTION(
        *_array(qkv), keys, kind, keys + room * stride * cache.itemsize, kind, *_array(out),
        all_heads * size, stride, stride, heads, kv_heads, size, *grouping,
        _integers(batch.table), sequences, most_queries, _integers(batch.blocks), batch.block_size, get_num_threads(),
    )  # fmt: skip
    call(library().attention, job, out)
    return out


def packed_attention(q: Tensor, k: Tensor, v: Tensor, packing: Packing) -> Tensor:
    (_, heads, size), lengths, out = q.shape, packing.lengths, q.new_empty(q.shape)
    q, k, v = (x if x.stride()[1:] == (size, 1) else x.contiguous() for x in (q, k, v))
    extents = torch.tensor([(stop - n, n, n, 0) for n, stop in zip(lengths, accumulate(lengths), strict=True)]).int()
    job = _ATTENTION(
        *(field for x in (q, k, v, out) for field in (x.data_ptr(), _TYPES[x.dtype])),
        q.stride(0), k.stride(0), v.stride(0), heads, heads, size, *Grouping(1),
        _integers(extents), len(lengths), max(lengths), 0, 0, get_num_threads(),
    )  # fmt: skip
    library().attention(job)
    return out


def pick_tokens(logits: Tensor, temperatures: Tensor, floors: Tensor, keys: Tensor) -> Tensor:
    tokens = torch.empty(len(logits), dtype=torch.int32)
    numbers = [x.float().contiguous() for x in (logits, temperatures, floors)]
    job = _PICKING(
        *(x.data_ptr() for x in numbers), _integers(keys), _integers(tokens),
        *logits.shape, pick.MIX_FIRST, pick.MIX_SECOND, pick.NOT_FINITE, get_num_threads(),
    )  # fmt: skip
    library().pick_tokens(job)
    return tokens


def _array(tensor: Tensor | None) -> tuple[int, int]:
    if tensor is None:
        return 0, 0
    assert tensor.is_contiguous()
    return tensor.data_ptr(), _TYPES[tensor.dtype]


def _integers(tensor: Tensor) -> int:
    assert tensor.dtype is torch.int32 and tensor.is_contiguous()
    return tensor.data_ptr()
