"""Decides what each step computes. It counts tokens and blocks, and never touches a tensor."""

from collections import Counter, deque
from dataclasses import dataclass

import numpy as np

from .block_pool import BlockPool
from .encoder_cache import EncoderCache
from .protocol import LAST_SAMPLED, ScheduledChunk, Splice, Step
from .request import Request


@dataclass(frozen=True)
class Capacity:
    request_slots: int  # requests that run at once
    step_tokens: int
    block_size: int
    first_blocks: int
    most_blocks: int
    encoder_rows: int
    encode_tokens: int  # image tokens that one step encodes, unless a single view has more
    slice_tokens: int  # a view with more is encoded over several steps


@dataclass(frozen=True)
class Planned:
    step: Step
    requests: list[Request]  # one for each run


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.totals: Counter[str] = Counter(preemptions=0, encoded_views=0)
        self._free_slots = list(reversed(range(capacity.request_slots)))
        self.reset(capacity.most_blocks)

    def reset(self, most_blocks: int) -> None:
        """Empties both caches. Running requests go back to the queue, and will recompute their tokens."""
        while self.running:
            self._preempt_youngest()
        self.pool = BlockPool(min(self.capacity.first_blocks, most_blocks), most_blocks)
        self.views = EncoderCache(self.capacity.encoder_rows, self.capacity.encode_tokens, self.capacity.slice_tokens)

    def plan(self, steps_in_flight: bool) -> Planned | None:
        """Decoding goes first, so that replies keep flowing; prompts get what is left of the token budget."""
        if not self._grow_tables(may_preempt=not steps_in_flight):
            return None
        step, chosen, budget = Step(), [], self.capacity.step_tokens
        self.views.begin()
        ready = deque(sorted((r for r in self.running if r.unscheduled), key=lambda request: request.unscheduled > 1))
        while budget and (request := ready.popleft() if ready else self._admit()):
            run = self._run(request, min(request.unscheduled, budget), step)
            if run:
                chosen.append((run, request))
                budget -= len(run.tokens)
            if not run or not run.draw:  # it waits for the encoder or the budget, and later ones must not overtake it
                break
        if not chosen and not step.encode_share:
            return None
        chosen.sort(key=lambda pair: len(pair[0].tokens) > 1)
        step.runs, step.blocks = [run for run, _ in chosen], self.pool.size
        self.totals["encoded_views"] += len(step.encode)
        return Planned(step, [request for _, request in chosen])

    def computed(self, request: Request, tokens: int) -> None:
        """The request's first `tokens` are in the cache: its full blocks can now serve others."""
        full = tokens // self.capacity.block_size
        if full > request.published:
            digests = request.digests(full, self.capacity.block_size)
            for index in range(request.published, full):
                self.pool.publish(int(request.blocks[index]), digests[index])
            request.published = full

    def remove(self, request: Request) -> None:
        """A step in flight may still write to the freed blocks. Steps run in order, so that is harmless."""
        if request.request_slot is None:
            self.waiting.remove(request)
            return
        self.running.remove(request)
        self.pool.release(request.blocks.tolist())
        self._free_slots.append(request.request_slot)
        request.request_slot, request.in_flight = None, 0

    def _grow_tables(self, may_preempt: bool) -> bool:
        """Finds a block for each request whose next token needs one. False if the steps in flight must end first."""
        for request in list(self.running):
            while request.request_slot is not None and self._needs_block(request):
                if block := self.pool.take([], 1):
                    request.blocks = np.append(request.blocks, np.int32(block[0]))
                elif may_preempt:
                    self._preempt_youngest()
                    self.totals["preemptions"] += 1
                else:
                    return False
        return True

    def _needs_block(self, request: Request) -> bool:
        return request.scheduled == len(request.blocks) * self.capacity.block_size and request.unscheduled > 0

    def _preempt_youngest(self) -> None:
        request = self.running[-1]
        self.remove(request)
        self.waiting.appendleft(request)

    def _admit(self) -> Request | None:
        """Seats the longest-waiting request if all its tokens fit, so that a long prompt never stalls halfway."""
        if not self.waiting or not self._free_slots:
            return None
        request, size = self.waiting[0], self.capacity.block_size
        length = len(request.tokens)
        shared = self.pool.find(request.digests((length - 1) // size, size))  # the last token must run, for its logits
        blocks = self.pool.take(shared, -(-length // size) - len(shared), spare=len(self.running))
        if blocks is None:
            return None
        self.running.append(self.waiting.popleft())
        request.request_slot, request.slot_knows_history = self._free_slots.pop(), False
        request.blocks = np.array(blocks, np.int32)
        request.published, request.scheduled = len(shared), len(shared) * size
        if request.cached_tokens is None:
            request.cached_tokens = request.scheduled
        return request

    def _run(self, request: Request, count: int, step: Step) -> ScheduledChunk | None:
        """Up to `count` tokens; fewer if they reach a view that this step cannot encode."""
        assert request.request_slot is not None
        start, stop, prompt = request.scheduled, request.scheduled + count, request.prompt
        splices = []
        positions: np.ndarray | int = start - request.position_lag
        if start < len(prompt.token_ids):
            for span in prompt.spans:
                first, last = max(span.start, start), min(span.stop, stop)
                if first < last and self.views.provide(span.item, step):
                    splices.append(Splice(span.item.key, first - span.start, last - first, first - start))
                elif first < last:
                    stop = first
            if stop == start:
                return None
            recomputed = np.arange(len(prompt.token_ids), stop, dtype=np.int32) - request.position_lag
            positions = np.hstack((prompt.positions[:, start:stop], np.tile(recomputed, (len(prompt.positions), 1))))
        tokens = request.tokens[start:stop] or [LAST_SAMPLED]
        draw = request.next_draw() if stop - start == request.unscheduled else None
        request.scheduled = stop
        request.in_flight += draw is not None
        record = bool(request.probe and request.probe.record)
        return ScheduledChunk(request.request_slot, start, tokens, positions, request.blocks, splices, draw, record)
