"""Gives each running request its slot, its KV blocks and any recurrent state, and finds the prefixes it can share."""

import hashlib
import math
from array import array
from dataclasses import dataclass
from itertools import islice

from .block_pool import BlockPool
from .request import Request
from .state_cache import StateCache
from .window_cache import WindowCache

_WORTH_WAITING = 2  # blocks


@dataclass(frozen=True)
class Capacity:
    """What the memory plan grants, from the layers' declarations."""

    request_slots: int  # requests that run at once
    step_tokens: int
    block_size: int
    first_blocks: int
    most_blocks: int
    encoder_rows: int
    encode_tokens: int  # image tokens that one step encodes, unless a single view has more
    slice_tokens: int  # a view with more is encoded over several steps
    first_states: int = 0
    most_states: int = 0  # slots of recurrent state, for running requests and snapshots together
    window: int = 0  # of the layers that have a sliding one
    first_window_blocks: int = 0
    most_window_blocks: int = 0
    chunk_window_blocks: int = 0  # of those, kept for the steps in flight
    whole_spans: bool = False  # a picture's tokens see each other, so no chunk or cached prefix may end among them
    draft_rows: int = 0  # the most of a step that checks drafts
    draft_slots: int = 0  # request slots beyond the others, so that even a small batch has some to lend
    draft_states: int = 0  # of `most_states`, kept for drafts
    prefers_graphs: bool = False  # a crowd of short prompts is taken in by steps that fit the CUDA graphs


class CacheManager:
    def __init__(self, capacity: Capacity, most_blocks: int) -> None:
        self.block_size = capacity.block_size
        self.pool = BlockPool(min(capacity.first_blocks, most_blocks), most_blocks)
        states = capacity.first_states, capacity.most_states, capacity.draft_states
        self.states = StateCache(*states, self.block_size) if capacity.most_states else None
        windows = capacity.first_window_blocks, capacity.most_window_blocks, capacity.chunk_window_blocks
        self.windows = WindowCache(capacity.window, *windows, self.block_size) if capacity.window else None
        self._whole_spans = capacity.whole_spans
        self._most_running, self._slots = capacity.request_slots, capacity.request_slots + capacity.draft_slots
        self._free_slots = list(reversed(range(self._slots)))
        self._coming: dict[bytes, Request] = {}  # blocks of prompts that running requests are about to compute

    def admit(self, request: Request) -> bool:
        """Only if all its tokens fit, so that a long prompt never stalls halfway.

        One whose prompt another request is computing just now waits for that, so `n` replies prefill once.
        """
        if self._running == self._most_running or (self.windows and not self.windows.has_room(request)):
            return False
        length, size = len(request.tokens), self.block_size
        hashes = self._hashes(request, (length - 1) // size)  # the last token must run, for its logits
        shared = self.pool.find(hashes)
        if (ahead := len(shared) + _WORTH_WAITING - 1) < len(hashes) and hashes[ahead] in self._coming:
            return False
        if self.windows or self._whole_spans:
            del shared[self._resumable(request, hashes[: len(shared)]) :]
        if self.states:
            known, shared = len(shared), shared[: self.states.resumable(hashes[: len(shared)])]
            if not self.states.admit(request, len(shared), known):
                return False
        # Each running request may need a block for its next token.
        if (blocks := self.pool.take(shared, -(-length // size) - len(shared), spare=self._running)) is None:
            if self.states:
                self.states.free(request)
            return False
        if self.windows:
            self.windows.admit(request, len(shared))
        request.request_slot, request.blocks = self._free_slots.pop(), array("i", blocks)
        request.published, request.scheduled = len(shared), len(shared) * size
        self._coming |= dict.fromkeys(hashes[len(shared) :], request)
        return True

    def append_block(self, request: Request, spare: int = 0) -> bool:
        if block := self.pool.take([], 1, spare):
            request.blocks.extend(block)
        return bool(block)

    @property
    def room_for_drafts(self) -> int:
        """In tokens."""
        return min(len(self._free_slots), len(self.states.for_drafts)) if self.states else len(self._free_slots)

    def lend_for_drafts(self, lengths: dict[Request, int]) -> dict[Request, list[int]]:
        """A request slot for each row of each draft, which is cut short where blocks are scarce.

        Free slots are lent as they are, since nothing is admitted before `keep_row` has settled the step.
        """
        lent, slots, size = {}, reversed(self._free_slots), self.block_size
        window_blocks = self.windows.for_chunks if self.windows else math.inf
        for request, length in lengths.items():
            start = request.scheduled
            while start + length >= len(request.blocks) * size and self.append_block(request, self._running):
                pass
            last = int(min(start + length, min(len(request.blocks), start // size + 1 + window_blocks) * size - 1))
            window_blocks -= last // size - start // size
            if last > start:
                lent[request] = [request.request_slot or 0, *islice(slots, last - start)]
        return lent

    def keep_row(self, request: Request, row: int) -> None:
        """The request goes on from that row of its draft. Later steps overwrite the keys and values past it."""
        assert request.draft and request.request_slot is not None
        request.scheduled -= len(request.draft.tokens) - row
        if row:
            slot = request.draft.request_slots[row]
            self._free_slots[self._free_slots.index(slot)] = request.request_slot
            request.move_to(slot)
        if self.states:
            self.states.keep_row(request, row)
        if self.windows:
            self.windows.cut_back(request)
        request.draft = None

    def publish(self, request: Request, computed: int) -> None:
        """The request's first `computed` tokens are in the cache: its full blocks can now serve others."""
        if (full := computed // self.block_size) > request.published:
            hashes = self._hashes(request, full)[request.published :]
            for block, block_hash in zip(request.blocks[request.published : full], hashes, strict=True):
                self.pool.publish(block, block_hash)
                self._coming.pop(block_hash, None)
            if self.windows:
                self.windows.publish(request, range(request.published, full), computed)
            request.published = full
            if self.states:
                self.states.publish(request, computed)

    def free(self, request: Request) -> None:
        """A step in flight may still write to the freed blocks. Steps run in order, so that is harmless."""
        assert request.request_slot is not None
        for block_hash in request.block_hashes[request.published :]:
            if self._coming.get(block_hash) is request:
                del self._coming[block_hash]
        self.pool.release(request.blocks.tolist())
        if self.states:
            self.states.free(request)
        if self.windows:
            self.windows.free(request)
        self._free_slots.append(request.request_slot)
        request.request_slot, request.scheduled, request.draft = None, 0, None

    @property
    def _running(self) -> int:
        return self._slots - len(self._free_slots)

    def _resumable(self, request: Request, hashes: list[bytes]) -> int:
        """The most of these cached blocks after which the request can go on."""
        size, fits = self.block_size, self.windows.resumable(hashes) if self.windows else [True] * (len(hashes) + 1)
        for span in request.prompt.spans if self._whole_spans else ():
            for count in range(span.start // size + 1, min(-(-span.stop // size), len(fits))):
                fits[count] = False
        return max(count for count, fit in enumerate(fits) if fit)

    def _hashes(self, request: Request, blocks: int) -> list[bytes]:
        """A block's hash covers every token and every picture up to its end."""
        hashes, size = request.block_hashes, self.block_size
        if len(hashes) < blocks:
            items: dict[int, list[object]] = {}
            if len(hashes) * size < request.prompt_length:
                for span in request.prompt.spans:
                    items.setdefault(span.start // size, []).append((span.start, span.item.key, span.time))
            last = hashes[-1] if hashes else hashlib.sha256(request.salt.encode()).digest()
            first, step = len(hashes), 4 * size
            tokens = array("i", request.tokens[first * size : blocks * size]).tobytes()
            for index, at in enumerate(range(0, len(tokens), step), first):
                content = last + tokens[at : at + step]
                last = hashlib.sha256(content + repr(items[index]).encode() if index in items else content).digest()
                hashes.append(last)
        return hashes[:blocks]
