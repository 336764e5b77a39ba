"""Lets an encoder pause inside attention. Its time grows with the square of the rows, to minutes on a CPU."""

from collections.abc import Sequence

from torch import Tensor

from vergence_kernels.ops import Ops
from vergence_kernels.torch.packed_attention import Packing

from .protocol import Encoding

_QUERIES = 1536  # whole tasks for the C kernel, on every instruction set
_TAKE_SOME_QUERIES = ("C", "sdpa")


def attend(ops: Ops, qkv: Sequence[Tensor], packing: Packing, block: int, blocks: int) -> Encoding:
    """`ops.packed_attention`, in one of so many blocks. Where it pauses follows from the rows alone."""
    q, k, v = qkv
    can_pause = q.device.type == "cpu" and ops.packed_name in _TAKE_SOME_QUERIES and len(packing.lengths) == 1
    if not can_pause or len(q) <= _QUERIES:
        return ops.packed_attention(q, k, v, packing)
    out = q.new_empty(q.shape)
    for start in range(0, len(q), _QUERIES):
        yield (block + start / len(q)) / blocks
        out[start : start + _QUERIES] = ops.packed_attention(q[start : start + _QUERIES], k, v, packing)
    return out


def finish(encoding: Encoding) -> Tensor:
    """Runs it with no pause."""
    try:
        while True:
            next(encoding)
    except StopIteration as end:
        rows: Tensor = end.value
    return rows
