"""Causal attention over the paged KV cache, with grouped queries."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_QUERIES_AT_ONCE = 256  # the causal mask is [these, context], never [context, context]
_TILE, _SEGMENT = 16, 128  # the shapes of the fixed order
KEY_ALIGNMENT = 128  # a context may lose a multiple of so many unseen keys at its start, and no kernel's bits change
FLOOR = -1e30  # the peak of a segment with nothing visible; finite, so that two of them subtract to zero
PARTIAL_RESULTS = 2048  # the most that the Triton kernels keep for a batch of decodes, besides one a sequence


def decode_scratch_bytes(sequences: int, heads: int, head_size: int) -> int:
    """The most that the Triton kernels need for partial results, however long the contexts."""
    return 4 * (PARTIAL_RESULTS + sequences) * heads * (max(16, 1 << (head_size - 1).bit_length()) + 2)


class Grouping(NamedTuple):
    """Query head `h` reads KV head `(h + offset) // size`. The offset is for a rank that starts inside a group."""

    size: int
    offset: int = 0


class Scope(NamedTuple):
    """How a layer departs from plain causal attention."""

    scale: float | None = None  # of the scores, in place of 1 / sqrt(head size)
    window: int = 0  # a token sees no more than the last so many, itself included. Earlier slots may hold anything
    looks_ahead: bool = False  # it also sees as many later tokens as `PagedBatch.ahead` says


CAUSAL = Scope()


class Extent(NamedTuple):
    """One sequence of a batch."""

    first_row: int
    queries: int
    length: int  # tokens in the cache, the queries' own included
    first_block: int  # where its block table starts in `PagedBatch.blocks`


@dataclass(frozen=True)
class PagedBatch:
    """Where each sequence's queries and cache blocks are. Sequences with one query come first."""

    extents: list[Extent]
    table: Tensor  # the same on the device: int32 [sequences, 4]
    blocks: Tensor  # int32: all block tables, end to end
    block_size: int
    decodes: int  # how many sequences have one query
    max_length: int  # a bound on every length; a CUDA graph replays with other lengths below it
    ahead: Tensor | None = None  # int32 [rows]: how many tokens of its own picture follow each, all in this batch

    @functools.cached_property
    def context_slots(self) -> list[Tensor]:
        """For each sequence, the cache slot of every token."""
        within = torch.arange(self.block_size, device=self.blocks.device)
        tables = (self.blocks[e.first_block : e.first_block - (-e.length // self.block_size)] for e in self.extents)
        return [
            (table[:, None] * self.block_size + within).flatten()[: extent.length]
            for table, extent in zip(tables, self.extents, strict=True)
        ]


def paged_attention(
    qkv: Tensor, heads: int, cache: Tensor, batch: PagedBatch, grouping: Grouping, scope: Scope = CAUSAL
) -> Tensor:
    """`[tokens, heads, head size]` for the first `heads` heads of `qkv`, whose keys are in `cache` already."""
    return _by_sequence(_library, qkv[:, :heads], cache, batch, grouping, scope)


def fixed_order_attention(
    qkv: Tensor, heads: int, cache: Tensor, batch: PagedBatch, grouping: Grouping, scope: Scope = CAUSAL
) -> Tensor:
    """`paged_attention` in which a token's bits depend on its context alone, not on its chunk or its rank."""
    return _by_sequence(_segmented, qkv[:, :heads], cache, batch, grouping, scope)


def _by_sequence(
    attend: Callable[[Tensor, Tensor, Tensor, Tensor, float | None], Tensor],
    q: Tensor,
    cache: Tensor,
    batch: PagedBatch,
    grouping: Grouping,
    scope: Scope,
) -> Tensor:
    heads, kv_heads = q.shape[1], cache.shape[2]
    # The heads of a group become extra query rows of their KV head, so that keys and values are never repeated.
    whole_groups = F.pad(q, (0, 0, grouping.offset, kv_heads * grouping.size - grouping.offset - heads))
    grouped = whole_groups.unflatten(1, (kv_heads, grouping.size)).transpose(0, 1)
    out, ahead = torch.empty_like(grouped), batch.ahead if scope.looks_ahead else None
    for extent, slot_mapping in zip(batch.extents, batch.context_slots, strict=True):
        past = extent.length - extent.queries
        keys, values = (half.index_select(0, slot_mapping).transpose(0, 1) for half in cache)
        if scope.window and past >= scope.window:
            keys[:, : past - scope.window + 1] = values[:, : past - scope.window + 1] = 0
        for done in range(0, extent.queries, _QUERIES_AT_ONCE):
            count = min(_QUERIES_AT_ONCE, extent.queries - done)
            rows = slice(extent.first_row + done, extent.first_row + done + count)
            seen = past + done + count if ahead is None else extent.length
            own = torch.arange(past + done, past + done + count, device=q.device)[:, None]
            key = torch.arange(seen, device=q.device)
            visible = key <= (own if ahead is None else own + ahead[rows, None])
            visible = (visible & (key > own - scope.window) if scope.window else visible).repeat_interleave(
                grouping.size, 0
            )
            mixed = attend(grouped[:, rows].flatten(1, 2), keys[:, :seen], values[:, :seen], visible, scope.scale)
            out[:, rows] = mixed.unflatten(1, (count, grouping.size))
    return out.transpose(0, 1).flatten(1, 2)[:, grouping.offset : grouping.offset + heads]


def _library(q: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float | None) -> Tensor:
    return F.scaled_dot_product_attention(q[None], keys[None], values[None], visible, scale=scale)[0]


def _segmented(q: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float | None) -> Tensor:
    """A softmax for each fixed segment of the context, merged in order. BLAS sees one shape of tile only."""
    kv_heads, rows, size = q.shape
    tiles = F.pad(q.float(), (0, 0, 0, -rows % _TILE)).reshape(kv_heads, -1, _TILE, size)
    hidden = ~F.pad(visible, (0, -keys.shape[1] % _SEGMENT, 0, -rows % _TILE)).unflatten(0, (-1, _TILE))
    keys, values = (F.pad(half.float(), (0, 0, 0, -half.shape[1] % _SEGMENT)) for half in (keys, values))

    def product(left: Tensor, right: Tensor) -> Tensor:
        copies = right[:, None].expand(-1, left.shape[1], -1, -1).contiguous()
        return torch.bmm(left.flatten(0, 1), copies.flatten(0, 1)).unflatten(0, left.shape[:2])

    peak = tiles.new_full((*tiles.shape[:3], 1), FLOOR)
    mass, mixed = torch.zeros_like(peak), torch.zeros_like(tiles)
    for start in range(0, keys.shape[1], _SEGMENT):
        scores = product(tiles, keys[:, start : start + _SEGMENT].mT) * (scale or size**-0.5)
        scores.masked_fill_(hidden[..., start : start + _SEGMENT], -torch.inf)
        raised = torch.maximum(peak, scores.amax(-1, keepdim=True))
        weights, decay, peak = torch.exp(scores - raised), torch.exp(peak - raised), raised
        mass = mass * decay + weights.sum(-1, keepdim=True)
        mixed = mixed * decay + product(weights, values[:, start : start + _SEGMENT])
    return (mixed / mass).flatten(1, 2)[:, :rows]
