"""What the ranks do together. With one rank, each of these hands back its input."""

import torch.distributed as dist
from torch import Tensor


class Collectives:
    def __init__(self, rank: int = 0, ranks: int = 1, deterministic: bool = False) -> None:
        self.rank, self.ranks, self.deterministic = rank, ranks, deterministic
        self.entered = 0  # when the group stalls, the rank with the lowest count is the one being waited for

    def combine(self, k_splits: Tensor) -> Tensor:
        """k-splits whose sum is the sum of all ranks' k-splits."""
        if self.ranks == 1:
            return k_splits
        if self.deterministic:  # only move the data: a reduction would add in an order of its own
            return self.gather(k_splits)
        return self.sum(k_splits if len(k_splits) == 1 else k_splits.sum(0, keepdim=True))

    def sum(self, x: Tensor) -> Tensor:
        if self.ranks > 1:
            self.entered += 1
            dist.all_reduce(x)
        return x

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, in rank order, joined along the first axis."""
        if self.ranks == 1:
            return x
        self.entered += 1
        joined = x.new_empty(self.ranks * len(x), *x.shape[1:])
        _all_gather(joined, x.contiguous())
        return joined

    def broadcast(self, x: Tensor, owner: int) -> Tensor:
        if self.ranks > 1:
            self.entered += 1
            dist.broadcast(x, owner)
        return x


_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed after PyTorch 2.11
