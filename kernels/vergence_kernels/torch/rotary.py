"""Rotary positions, and the write of keys and values into the paged cache."""

from typing import NamedTuple

import torch
from torch import Tensor

_ROWS_AT_ONCE = 4096  # bounds the float32 copies for a large image


class HeadNorm(NamedTuple):
    """An RMSNorm of each query and key head, before it is rotated."""

    query_weight: Tensor
    key_weight: Tensor
    eps: float
    unit_offset: bool = False  # it multiplies by 1 + weight, in float32
    of_values: bool = False  # value heads pass one too, which has no weight


def rotate_and_cache(
    qkv: Tensor,
    query_heads: int,
    cos_sin: Tensor | None,
    cache: Tensor | None = None,
    slot_mapping: Tensor | None = None,
    norm: HeadNorm | None = None,
) -> None:
    """Rotates the queries and keys of `qkv` in place, then stores keys and values at `slot_mapping` of `cache`.

    `qkv` is `[tokens, query heads + 2 * KV heads, head size]`, and its tokens may lie further apart. `cos_sin` is
    float32 `[tokens, rotary size]`, cosines first, or None for a model without rotary positions. Only so many of a
    head's first values turn. `cache` is `[2, slots, KV heads, head size]`. A negative slot marks padding.
    """
    kv_heads = (qkv.shape[1] - query_heads) // 2
    if cos_sin is not None:
        turned = qkv[:, : query_heads + kv_heads]
        for heads, angles in zip(turned.split(_ROWS_AT_ONCE), cos_sin.split(_ROWS_AT_ONCE), strict=True):
            cos, sin = angles[:, None].chunk(2, dim=-1)
            x = heads.float()
            if norm:
                weight = torch.cat((norm.query_weight.expand(query_heads, -1), norm.key_weight.expand(kv_heads, -1)))
                x = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + norm.eps) * (weight.float() + norm.unit_offset)
            low, high, rest = x.tensor_split([cos.shape[-1], angles.shape[-1]], dim=-1)
            heads.copy_(torch.cat((low * cos - high * sin, high * cos + low * sin, rest), dim=-1))
    if norm and norm.of_values:
        x = (values := qkv[:, query_heads + kv_heads :]).float()
        values.copy_(x * torch.rsqrt((x * x).mean(-1, keepdim=True) + norm.eps))
    if cache is not None and slot_mapping is not None:
        real = slot_mapping >= 0
        cache[:, slot_mapping[real]] = qkv[real, query_heads:].unflatten(1, (2, kv_heads)).transpose(0, 1)
