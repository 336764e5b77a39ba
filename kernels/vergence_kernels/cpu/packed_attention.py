from itertools import accumulate

import torch
from torch import Tensor

from ..torch.packed_attention import Packing
from ..torch.paged_attention import Extent
from .jobs import address, array, empty, run, strided
from .paged_attention import Attention


def packed_attention(q: Tensor, k: Tensor, v: Tensor, packing: Packing) -> Tensor:
    """The paged kernel, without block tables."""
    (rows, heads, size), lengths, out = q.shape, packing.lengths, empty(*q.shape, dtype=q.dtype)
    q, k, v = (x if x.stride()[1:] == (size, 1) else x.contiguous() for x in (q, k, v))
    stops = accumulate(lengths)
    extents = torch.tensor([Extent(stop - n, min(n, rows), n, 0) for n, stop in zip(lengths, stops, strict=True)]).int()
    job = Attention(
        q=strided(q),
        keys=strided(k),
        values=strided(v),
        out=array(out),
        q_stride=q.stride(0),
        key_stride=k.stride(0),
        value_stride=v.stride(0),
        rows=rows,
        heads=heads,
        kv_heads=heads,
        size=size,
        group=1,
        extents=address(extents),
        sequences=len(lengths),
        most_queries=min(max(lengths), rows),
    )
    run("attention", job)
    return out
