"""Non-causal attention over packed sequences, as in a vision tower: each image attends to itself."""

from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Packing:
    """Sequences laid end to end."""

    lengths: list[int]
    starts: Tensor  # int32 [sequences + 1], on the device

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> "Packing":
        starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, pin_memory=device.type == "cuda")
        return cls(lengths, starts.to(device, non_blocking=True))

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.split(self.lengths) if len(self.lengths) > 1 else (rows,)


def packed_attention(q: Tensor, k: Tensor, v: Tensor, packing: Packing) -> Tensor:
    """All of `q`, `k`, `v` and the result are `[tokens, heads, head size]`.

    With four axes and no mask PyTorch takes a tiled kernel, on a CPU too, so no score matrix is built.
    Here and in C, `q` may be some of the rows of a lone sequence, and the result then has those.
    """
    out = q.new_empty(q.shape)
    for *inputs, target in zip(*map(packing.split, (q, k, v, out)), strict=True):
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in inputs)
        target.copy_(F.scaled_dot_product_attention(query, key, value)[0].transpose(0, 1))
    return out
