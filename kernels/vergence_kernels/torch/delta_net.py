"""The gated delta net: linear attention that keeps one matrix for each value head in place of a KV cache."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .activation import activate
from .paged_attention import Grouping, PagedBatch

FRESH, CONTINUED = -1, -2  # sources that are no slot
CHUNK = 64  # tokens that the Triton kernels take at once in a prefill
LENGTH_EPS = 1e-6  # under the root, when queries and keys are scaled to unit length


class DeltaShape(NamedTuple):
    """Of one rank's share. `grouping` says which key head a value head reads."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    grouping: Grouping

    @property
    def columns(self) -> tuple[int, ...]:
        """Of the projection: queries, keys, values, gates (z), write strengths (b) and time steps (a)."""
        keys, values = self.key_heads * self.key_size, self.value_heads * self.value_size
        return keys, keys, values, values, self.value_heads, self.value_heads

    @property
    def head_channels(self) -> int:
        """A query, a key and a value."""
        return 2 * self.key_size + self.value_size

    @property
    def state(self) -> tuple[int, int]:
        """For each value head its matrix, key by value, and then the convolution's last inputs, oldest first.

        Heads that share a key each keep its inputs, so that a head can be updated in place without the others.
        """
        return self.value_heads, self.key_size * self.value_size + (self.taps - 1) * self.head_channels

    def scratch_bytes(self, rows: int, dtype: torch.dtype, fused: bool) -> int:
        """`fused` is for the Triton kernels. PyTorch's version makes float32 copies."""
        per_head = (self.head_channels + 2 * CHUNK) * dtype.itemsize + 4 if fused else 24 * self.head_channels
        return rows * self.value_heads * per_head


class DeltaNet(NamedTuple):
    shape: DeltaShape
    convolution: Tensor  # [channels of the queries, keys and values, taps]
    a_log: Tensor  # [value heads]
    dt_bias: Tensor  # [value heads]
    norm_weight: Tensor  # [value size]
    eps: float


class StateSlots(NamedTuple):
    """Where each row's state comes from and goes to: int32 `[rows]`. Padding has -1 in both.

    A slot that a sequence reads may be written in the same call only by its last row, and only if no other reads it.
    """

    sources: Tensor  # for a sequence's first row a slot or FRESH, and for its other rows CONTINUED
    targets: Tensor  # the slot for the state after this row, or -1. Any row may leave a snapshot so


def delta_net(projected: Tensor, net: DeltaNet, states: Tensor, slots: StateSlots, batch: PagedBatch) -> Tensor:
    """`[rows, value heads * value size]`: the convolution, the delta rule and the gated norm.

    `projected` is `[rows, sum(shape.columns)]`, and `states` is float32 `[slots, *shape.state]`. This version goes
    token by token, so a token's bits depend on its context alone.
    """
    shape, (sources, targets) = net.shape, (column.tolist() for column in slots)
    *convolved, gates, strengths, steps = projected.float().split(shape.columns, 1)
    inputs, taps = _by_head(torch.cat(convolved, 1), shape), _by_head(net.convolution.float().T, shape)
    strengths, steps = 1 / (1 + torch.exp(-strengths)), steps + net.dt_bias
    softplus = steps.clamp(min=0) + torch.log1p(torch.exp(-steps.abs()))
    decays = torch.exp(-torch.exp(net.a_log.float()) * softplus)
    read = inputs.new_empty(len(inputs), shape.value_heads, shape.value_size)
    starts = [row for row, source in enumerate(sources) if source != CONTINUED]
    for start, stop in pairwise([*starts, len(sources)]):
        state = states.new_zeros(shape.state) if sources[start] == FRESH else states[sources[start]]
        matrix, earlier = state.tensor_split([shape.key_size * shape.value_size], 1)
        matrix = matrix.unflatten(1, (shape.key_size, shape.value_size))
        earlier = earlier.unflatten(1, (shape.taps - 1, shape.head_channels)).transpose(0, 1)
        history = torch.cat((earlier, inputs[start:stop]))
        for row, (query, key, value) in enumerate(zip(*_convolve(history, taps, shape), strict=True), start):
            matrix = matrix * decays[row, :, None, None]
            change = (value - (matrix * key[:, :, None]).sum(1)) * strengths[row, :, None]
            matrix = matrix + key[:, :, None] * change[:, None]
            read[row] = (matrix * query[:, :, None]).sum(1)
            if targets[row] >= 0:
                latest = history[row - start + 1 : row - start + shape.taps].transpose(0, 1)
                states[targets[row]] = torch.cat((matrix.flatten(1), latest.flatten(1)), 1)
    normed = read * torch.rsqrt((read * read).mean(-1, keepdim=True) + net.eps) * net.norm_weight
    return (normed.flatten(1) * activate(gates, "silu", position_free=True)).to(projected.dtype)


def _by_head(channels: Tensor, shape: DeltaShape) -> Tensor:
    """`[rows, value heads, head channels]`."""
    owners = (torch.arange(shape.value_heads, device=channels.device) + shape.grouping.offset) // shape.grouping.size
    queries, keys, values = channels.split(shape.columns[:3], 1)
    queries, keys = (x.unflatten(1, (-1, shape.key_size))[:, owners] for x in (queries, keys))
    return torch.cat((queries, keys, values.unflatten(1, (-1, shape.value_size))), 2)


def _convolve(history: Tensor, taps: Tensor, shape: DeltaShape) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and values of the tokens that follow the first `taps - 1` of `history`."""
    tokens = len(history) - len(taps) + 1
    total = history[:tokens] * taps[0]
    for tap in range(1, len(taps)):
        total += history[tap : tap + tokens] * taps[tap]
    sizes = [shape.key_size, shape.key_size, shape.value_size]
    queries, keys, values = activate(total, "silu", position_free=True).split(sizes, 2)
    queries, keys = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + LENGTH_EPS) for x in (queries, keys))
    return queries * shape.key_size**-0.5, keys, values
