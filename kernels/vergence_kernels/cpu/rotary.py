from torch import Tensor

from ..torch.rotary import HeadNorm
from .jobs import Array, address, array, double, i64, pointer, run, strided, struct

Rotation = struct(
    "Rotation",
    qkv=Array, cos_sin=Array, cache=Array, query_weight=Array, key_weight=Array, slot_mapping=pointer,
    rows=i64, stride=i64, query_heads=i64, kv_heads=i64, size=i64, rotary_size=i64, cache_slots=i64, unit_offset=i64,
    normed_values=i64, threads=i64, eps=double,
)  # fmt: skip


def rotate_and_cache(
    qkv: Tensor,
    query_heads: int,
    cos_sin: Tensor | None,
    cache: Tensor | None = None,
    slot_mapping: Tensor | None = None,
    norm: HeadNorm | None = None,
) -> None:
    """Raises `IndexError` for a slot beyond the cache."""
    rows, heads, size = qkv.shape
    kv_heads = (heads - query_heads) // 2
    job = Rotation(
        qkv=strided(qkv), rows=rows, stride=qkv.stride(0), query_heads=query_heads, kv_heads=kv_heads, size=size
    )
    if cos_sin is not None:
        assert len(cos_sin) == rows and cos_sin.shape[1] <= size
        job.cos_sin, job.rotary_size = array(cos_sin), cos_sin.shape[1]
    if cache is not None and slot_mapping is not None:
        assert slot_mapping.shape[0] == rows
        job.cache, job.cache_slots, job.slot_mapping = array(cache), cache.shape[1], address(slot_mapping)
    if norm:
        job.query_weight, job.key_weight, job.eps = array(norm.query_weight), array(norm.key_weight), norm.eps
        job.unit_offset, job.normed_values = norm.unit_offset, norm.of_values
    run("rotate_and_cache", job)
