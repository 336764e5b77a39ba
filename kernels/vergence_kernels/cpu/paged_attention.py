from torch import Tensor

from ..torch.paged_attention import CAUSAL, Grouping, PagedBatch, Scope
from .jobs import Array, address, array, double, empty, i64, pointer, run, strided, struct

Attention = struct(
    "Attention",
    q=Array, keys=Array, values=Array, out=Array, q_stride=i64, key_stride=i64, value_stride=i64,
    rows=i64, heads=i64, kv_heads=i64, size=i64, group=i64, group_offset=i64,
    extents=pointer, sequences=i64, most_queries=i64,
    blocks=pointer, block_entries=i64, block_size=i64, cache_slots=i64,
    ahead=pointer, window=i64, scale=double, threads=i64,
)  # fmt: skip


def paged_attention(
    qkv: Tensor, heads: int, cache: Tensor, batch: PagedBatch, grouping: Grouping, scope: Scope = CAUSAL
) -> Tensor:
    """Raises `IndexError` for a block that the cache does not have, or a sequence that outruns its block table."""
    (rows, _, size), (_, cache_slots, kv_heads, _) = qkv.shape, cache.shape
    out, keys, sequences = empty(rows, heads, size, dtype=qkv.dtype), array(cache), len(batch.extents)
    job = Attention(
        q=strided(qkv),
        keys=keys,
        values=Array(keys.start + cache.nbytes // 2, keys.type),
        out=array(out),
        q_stride=qkv.stride(0),
        key_stride=kv_heads * size,
        value_stride=kv_heads * size,
        rows=rows,
        heads=heads,
        kv_heads=kv_heads,
        size=size,
        group=grouping.size,
        group_offset=grouping.offset,
        extents=address(batch.table),
        sequences=sequences,
        most_queries=1 if sequences == batch.decodes else max(extent.queries for extent in batch.extents),
        blocks=address(batch.blocks),
        block_entries=batch.blocks.shape[0],
        block_size=batch.block_size,
        cache_slots=cache_slots,
        window=scope.window,
        scale=scope.scale or 0,
    )
    if scope.looks_ahead and batch.ahead is not None:
        assert len(batch.ahead) == rows
        job.ahead = address(batch.ahead)
    run("attention", job)
    return out
