"""Attention through the optional flash-attn package."""

import torch
from flash_attn import flash_attn_varlen_func
from torch import Tensor

from .torch.packed_attention import Packing
from .torch.paged_attention import CAUSAL, Grouping, PagedBatch, Scope
from .triton import paged_attention as paged_attention_triton


def packed_attention(q: Tensor, k: Tensor, v: Tensor, packing: Packing) -> Tensor:
    longest = max(packing.lengths)
    return flash_attn_varlen_func(q, k, v, packing.starts, packing.starts, longest, longest)


def paged_attention(
    qkv: Tensor, heads: int, cache: Tensor, batch: PagedBatch, grouping: Grouping, scope: Scope = CAUSAL
) -> Tensor:
    """flash-attn for plain prompts with nothing cached. It pages only in blocks of 256, so ours read the cache."""
    prompts = batch.extents[batch.decodes :]
    if scope != CAUSAL or not prompts or any(extent.queries != extent.length for extent in prompts):
        return paged_attention_triton.paged_attention(qkv, heads, cache, batch, grouping, scope)
    kv_heads, lengths = cache.shape[2], [extent.length for extent in prompts]
    q, k, v = qkv[batch.decodes :].split([heads, kv_heads, kv_heads], dim=1)
    if heads != kv_heads * grouping.size:  # a rank with part of a group
        owners = (torch.arange(heads, device=qkv.device) + grouping.offset) // grouping.size
        k, v = k[:, owners], v[:, owners]
    starts = Packing.of(lengths, qkv.device).starts
    out = qkv.new_empty(len(qkv), heads, qkv.shape[2])
    out[batch.decodes :] = flash_attn_varlen_func(q, k, v, starts, starts, max(lengths), max(lengths), causal=True)
    if batch.decodes:
        paged_attention_triton.decode(qkv, out, cache, batch, grouping, scope)
    return out
