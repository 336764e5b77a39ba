"""Rotary positions fused with the write into the paged cache."""

import triton
import triton.language as tl
from torch import Tensor

from ..torch.rotary import HeadNorm
from .launch import await_inputs, overlapped, power_of_two


@triton.jit
def _gains(
    query: tl.tensor,
    key: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    is_query: tl.tensor,
    UNIT_OFFSET: tl.constexpr,
) -> tl.tensor:
    gains = tl.where(is_query, tl.load(query + column, inside), tl.load(key + column, inside)).to(tl.float32)
    return gains + 1 if UNIT_OFFSET else gains


@triton.jit
def _rotate_and_cache(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slot_mapping: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    eps: float,
    UNIT_OFFSET: tl.constexpr,
    NORMED_VALUES: tl.constexpr,
    STRIDE: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TURNING: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    pair = tl.arange(0, HALF_BLOCK)[None, :]
    first_value: tl.constexpr = QUERY_HEADS + KV_HEADS
    inside = (head < first_value + KV_HEADS) & (pair < HALF)
    first, second = pair, HALF + pair
    if TURNING < HALF:  # the values that do not turn are paired among themselves, with an angle of zero
        first, second = (
            tl.where(pair < TURNING, first, TURNING + pair),
            tl.where(pair < TURNING, TURNING + pair, second),
        )
    here = qkv + token * STRIDE + head * (2 * HALF)
    await_inputs(OVERLAP, RUN_AHEAD=True)
    low, high = tl.load(here + first, inside), tl.load(here + second, inside)
    if cos_sin is not None:
        cos = tl.load(cos_sin + token * (2 * TURNING) + pair, pair < TURNING, 1.0)
        sin = tl.load(cos_sin + token * (2 * TURNING) + TURNING + pair, pair < TURNING, 0.0)
        turns = head < first_value
        x, y = low.to(tl.float32), high.to(tl.float32)
        if query_weight is not None:
            shrink = tl.rsqrt(tl.sum(tl.where(inside, x * x + y * y, 0.0), 1) / (2 * HALF) + eps)[:, None]
            if NORMED_VALUES:
                low, high = (x * shrink).to(low.dtype), (y * shrink).to(low.dtype)
            x = x * shrink * _gains(query_weight, key_weight, first, pair < HALF, head < QUERY_HEADS, UNIT_OFFSET)
            y = y * shrink * _gains(query_weight, key_weight, second, pair < HALF, head < QUERY_HEADS, UNIT_OFFSET)
        low = tl.where(turns, (x * cos - y * sin).to(low.dtype), low)
        high = tl.where(turns, (y * cos + x * sin).to(low.dtype), high)
        tl.store(here + first, low, inside & (turns | NORMED_VALUES))
        tl.store(here + second, high, inside & (turns | NORMED_VALUES))
    if keys is not None:
        slot = tl.load(slot_mapping + token).to(tl.int64)
        is_key = inside & (slot >= 0) & (head >= QUERY_HEADS) & (head < first_value)
        is_value = inside & (slot >= 0) & (head >= first_value)
        key = keys + (slot * KV_HEADS + head - QUERY_HEADS) * (2 * HALF)
        value = values + (slot * KV_HEADS + head - first_value) * (2 * HALF)
        tl.store(key + first, low, is_key)
        tl.store(key + second, high, is_key)
        tl.store(value + first, low, is_value)
        tl.store(value + second, high, is_value)


def rotate_and_cache(
    qkv: Tensor,
    query_heads: int,
    cos_sin: Tensor | None,
    cache: Tensor | None = None,
    slot_mapping: Tensor | None = None,
    norm: HeadNorm | None = None,
) -> None:
    tokens, heads, size = qkv.shape
    kv_heads, head_block = (heads - query_heads) // 2, 16 if size <= 256 else 4
    touched = heads - kv_heads if cache is None else heads
    keys, values = (None, None) if cache is None else cache
    turning = (size if cos_sin is None else cos_sin.shape[1]) // 2
    _rotate_and_cache[tokens, -(-touched // head_block)](
        *(qkv, cos_sin, keys, values, slot_mapping, *(norm or (None, None, 0.0, False, False)), qkv.stride(0)),
        *(query_heads, kv_heads, size // 2, turning, head_block, power_of_two(size // 2)),
        enable_fp_fusion=False,  # which product joins the sum must not depend on a rank's head count
        **overlapped(qkv.device),
    )
