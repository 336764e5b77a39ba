"""Slots of recurrent state: one for each running request, and snapshots from which later prompts can go on.

State cannot be cut back to an earlier token, as keys and values can. So a prefix serves only up to a snapshot, and
these are taken where a later prompt is likely to depart. Like a block, each is known by the hash of all before it.
"""

from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from vergence_kernels.torch.delta_net import CONTINUED, FRESH

from .batch import ScheduledChunk
from .block_pool import BlockPool
from .request import Request

_WORTH_A_SNAPSHOT = 32  # tokens that a prompt shares with an earlier one, and had to compute again


@dataclass
class _Holding:
    own: int
    source: int  # from which its next chunk starts
    wanted: list[int]  # lengths at which it is yet to leave a snapshot
    snapshots: dict[int, int]  # by length: the slots that steps under way, or its next one, read or write
    rows: list[int] = field(default_factory=list)  # the slot for the state after each row of its draft


class StateCache:
    """Snapshots that nobody holds give way, least recently used first, to running requests and to newer ones."""

    def __init__(self, first_slots: int, most_slots: int, draft_slots: int, block_size: int) -> None:
        self.pool, self._block_size = BlockPool(first_slots, most_slots), block_size
        self.for_drafts = self.pool.take([], draft_slots) or []  # held throughout, or drafts would evict snapshots
        self._holdings: dict[Request, _Holding] = {}

    def resumable(self, hashes: list[bytes]) -> int:
        """How many of these blocks lead up to the last snapshot among them."""
        return next((count for count in range(len(hashes), 0, -1) if self.pool.find([hashes[count - 1]])), 0)

    def admit(self, request: Request, resumed: int, known: int) -> bool:
        """The request goes on from the snapshot after `resumed` blocks. The KV cache had `known` blocks of it."""
        snapshot = self.pool.find(request.block_hashes[resumed - 1 : resumed]) if resumed else []
        if (slots := self.pool.take(snapshot, 1)) is None:
            return False
        start, shared = resumed * self._block_size, known * self._block_size
        places = _departures(request) + [shared] * (shared - start >= _WORTH_A_SNAPSHOT)
        wanted = [length for at in places if (length := at - at % self._block_size) > start]
        held = {start: slots[0]} if resumed else {}
        self._holdings[request] = _Holding(slots[-1], held.get(start, FRESH), list(dict.fromkeys(wanted)), held)
        return True

    def lay_out(self, chunks: list[ScheduledChunk]) -> np.ndarray:
        """Each row's source and target. A snapshot that falls in these chunks is skipped if no slot is left."""
        sources, targets, unlent = [], [], iter(self.for_drafts)
        for request, start, tokens, _, _ in chunks:
            holding = self._holdings[request]
            sources += [holding.source] + [CONTINUED] * (tokens - 1)
            targets += [-1] * (tokens - 1) + [holding.own]
            if request.draft:
                targets[-tokens:] = holding.rows = [*islice(unlent, tokens - 1), holding.own]
            elif holding.wanted:
                for length in holding.wanted:
                    if length <= start + tokens and (slot := self.pool.take([], 1)):
                        targets[length - start - tokens - 1] = holding.snapshots[length] = slot[0]
                holding.wanted = [length for length in holding.wanted if length > start + tokens]
            holding.source = targets[-1]
        return np.array([sources, targets], np.int32)

    def keep_row(self, request: Request, row: int) -> None:
        holding = self._holdings[request]
        if (slot := holding.rows[row]) != holding.own:
            self.for_drafts[self.for_drafts.index(slot)] = holding.own
            holding.own = holding.source = slot

    def publish(self, request: Request, computed: int) -> None:
        holding = self._holdings[request]
        for length, slot in list(holding.snapshots.items()):
            if length <= computed:
                self.pool.publish(slot, request.block_hashes[length // self._block_size - 1])
                if slot != holding.source:
                    self.pool.release([holding.snapshots.pop(length)])

    def free(self, request: Request) -> None:
        holding = self._holdings.pop(request)
        self.pool.release([holding.own, *holding.snapshots.values()])


def _departures(request: Request) -> list[int]:
    """Another question about the same pictures starts after them, and a follow-up has the last turn rewritten."""
    prompt, last = request.prompt, request.prompt_length - 1
    return [min(span.stop, last) for span in prompt.spans[-1:]] + [
        last if prompt.last_turn is None else prompt.last_turn
    ]
