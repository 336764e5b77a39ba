"""Blocks for the layers with a sliding window. A request gives each back once its window has moved past it.

They have a pool of their own, and the same hashes as the other layers' blocks. A prefix serves a later prompt only
where the blocks of the window before its end are still there.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from vergence_kernels.torch.paged_attention import KEY_ALIGNMENT

from .batch import ScheduledChunk, slot_mapping
from .block_pool import BlockPool
from .protocol import ScheduledBatch
from .request import Request

_EDGE_BLOCKS = 3  # one at each end of the window, and one that a reply has left but not yet given back
STEPS_IN_FLIGHT = 2


def blocks_for_window(window: int, tokens: int, block_size: int) -> int:
    """The most that a request of so many tokens holds, apart from its chunks in flight."""
    return min(-(-window // block_size) + _EDGE_BLOCKS, -(-tokens // block_size))


@dataclass
class _Holding:
    reserved: int
    table: np.ndarray  # for every block of the request; only those from `first` to `stop` are held
    first: int
    stop: int


class WindowCache:
    """Admission reserves a whole window for each request, so no running one ever waits for these blocks."""

    def __init__(self, window: int, first_blocks: int, most_blocks: int, for_chunks: int, block_size: int) -> None:
        """`for_chunks` of the blocks are kept for the steps in flight."""
        self.pool, self._window, self._block_size = BlockPool(first_blocks, most_blocks), window, block_size
        self.for_chunks, self._unreserved = for_chunks, most_blocks - for_chunks
        self._holdings: dict[Request, _Holding] = {}

    def resumable(self, hashes: list[bytes]) -> list[bool]:
        """For each number of these blocks, from none on: whether the window after them is cached."""
        found, run = [True], 0
        for count, block_hash in enumerate(hashes, 1):
            run = run + 1 if self.pool.find([block_hash]) else 0
            found.append(run >= count - self._first_seen(count * self._block_size))
        return found

    def has_room(self, request: Request) -> bool:
        return self._needed(request) <= self._unreserved

    def admit(self, request: Request, resumed: int) -> None:
        first = self._first_seen(resumed * self._block_size)
        table = np.zeros(self._blocks(request.most_tokens), np.int32)
        table[first:resumed] = self.pool.take(self.pool.find(request.block_hashes[first:resumed]), 0) or []
        self._holdings[request] = holding = _Holding(self._needed(request), table, first, resumed)
        self._unreserved -= holding.reserved

    def lay_out(self, chunks: list[ScheduledChunk], batch: ScheduledBatch) -> ScheduledBatch:
        """Adds these layers' tables, without the start of each context that no token of the step sees."""
        size, extents, tables = self._block_size, batch.extents.copy(), [batch.blocks]
        unit, at = math.lcm(KEY_ALIGNMENT, size), len(batch.blocks)
        for (request, start, tokens, _, _), extent in zip(chunks, extents, strict=True):
            holding, stop = self._holdings[request], self._blocks(start + tokens)
            if stop > holding.stop:
                holding.table[holding.stop : stop] = self.pool.take([], stop - holding.stop)
                holding.stop = stop
            unseen = max(start - self._window + 1, 0) // unit * unit
            extent[2:] = start + tokens - unseen, at
            tables.append(holding.table[unseen // size : stop])
            at += len(tables[-1])
        blocks = np.concatenate(tables)
        return replace(batch, blocks=blocks, window_extents=extents, window_slots=slot_mapping(extents, blocks, size))

    def publish(self, request: Request, blocks: range, computed: int) -> None:
        """These blocks are now full, and no step reads further back than the window after `computed` tokens."""
        holding = self._holdings[request]
        for index in blocks:
            self.pool.publish(int(holding.table[index]), request.block_hashes[index])
        passed = min(self._first_seen(computed), blocks.stop)
        for block in holding.table[holding.first : passed].tolist():  # the oldest is the first to be evicted
            self.pool.release([block])
        holding.first = max(holding.first, passed)

    def cut_back(self, request: Request) -> None:
        """Takes back the blocks that only a rejected draft needed."""
        holding, stop = self._holdings[request], self._blocks(request.scheduled)
        self.pool.release(holding.table[stop : holding.stop].tolist())
        holding.stop = stop

    def free(self, request: Request) -> None:
        holding = self._holdings.pop(request)
        self.pool.release(holding.table[holding.first : holding.stop].tolist())
        self._unreserved += holding.reserved

    def _needed(self, request: Request) -> int:
        return blocks_for_window(self._window, request.most_tokens, self._block_size)

    def _first_seen(self, token: int) -> int:
        """The block in which that token's window starts."""
        return max(token - self._window + 1, 0) // self._block_size

    def _blocks(self, tokens: int) -> int:
        return -(-tokens // self._block_size)
