"""Decides what each step computes. It counts tokens and blocks, and never touches a tensor."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from .batch import ScheduledChunk, decode_chunks, lay_out
from .cache_manager import CacheManager
from .cache_manager import Capacity as Capacity
from .drafting import DraftPlanner, attach
from .encoder_cache import EncoderCache
from .protocol import GRAPHED_PROMPTS, GRAPHED_TOKENS, EncoderWork, Splice, Step
from .request import Request

_SHORT_SHARE = 4  # a prompt is short if it takes no more than a quarter of a step
_LITTLE_TEXT = GRAPHED_TOKENS // 4  # so a step that stops before it is at least three quarters full
_LOOK_AHEAD = 64  # waiting requests among which short ones are sought


@dataclass(frozen=True)
class Planned:
    step: Step
    chunks: list[ScheduledChunk]  # in the order of the step's sequences
    masked: list[Request]  # those whose next token needs a mask, in the order of the masks
    only_decodes: bool = False
    drafted: int = 0  # tokens. If there are any, the next step cannot be planned until this one is read


class Scheduler:
    def __init__(self, capacity: Capacity, overlaps: bool = False) -> None:
        self.capacity, self.drafts = capacity, DraftPlanner(min(capacity.draft_rows, capacity.step_tokens), overlaps)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.totals: Counter[str] = Counter(preemptions=0, encoded_views=0)
        self.reset(capacity.most_blocks)

    def reset(self, most_blocks: int) -> None:
        """Empties both caches. Running requests go back to the queue, and will recompute their tokens."""
        while self.running:
            self._preempt_youngest()
        capacity = self.capacity
        self.cache = CacheManager(capacity, most_blocks)
        self.encoder_cache = EncoderCache(capacity.encoder_rows, capacity.encode_tokens, capacity.slice_tokens)

    def plan(self, steps_in_flight: bool, head_start: bool = False, may_draft: bool = True) -> Planned | None:
        """Decoding goes first, so that replies keep flowing; prompts get what is left of the token budget.

        With `head_start`, new items get a step to themselves, and an idle GPU encodes while the next is laid out.
        """
        if (ready := self._ready(may_preempt=not steps_in_flight)) is None:
            return None
        decoding, prefilling = ready
        del decoding[self.capacity.step_tokens :]
        work = self.encoder_cache.begin_step()
        prompts = self._plan_prompts(prefilling, self.capacity.step_tokens - len(decoding), work)
        if not (decoding or prompts or work.slice_until):
            return None
        drafting, only_decodes = [], not (prompts or work.slice_until)
        if may_draft and only_decodes and (chosen := self.drafts.choose(decoding, self.cache)):
            if steps_in_flight:  # a draft starts from the token that they draw
                return None
            attach(chosen, self.cache)
            drafting = [ScheduledChunk(r, r.scheduled, len(r.draft.request_slots), True) for r in chosen if r.draft]
            decoding = [request for request in decoding if not request.draft]
        chunks = decode_chunks(decoding) + drafting
        if chunks or not (head_start and work.items) or any(item.record for item in work.items):
            chunks += sorted(prompts, key=lambda chunk: chunk.tokens > 1)
        batch, masked = lay_out(chunks, len(decoding), self.capacity.block_size) if chunks else (None, [])
        if batch and self.cache.states:
            batch = replace(batch, state_slots=self.cache.states.lay_out(chunks))
        if batch and self.cache.windows:
            batch = self.cache.windows.lay_out(chunks, batch)
        for request, start, tokens, samples, _ in chunks:
            request.scheduled = start + tokens
            request.in_flight += samples
        self.totals["encoded_views"] += len(work.items) + bool(work.sliced)
        drafted = sum(chunk.tokens - 1 for chunk in drafting)
        return Planned(Step(batch, work, self.cache.pool.size), chunks, masked, only_decodes, drafted)

    def remove(self, request: Request) -> None:
        if request.request_slot is None:
            self.waiting.remove(request)
            return
        self.running.remove(request)
        self.cache.free(request)
        request.in_flight = 0

    def preempt(self, request: Request) -> None:
        self.remove(request)
        self.waiting.appendleft(request)

    def _ready(self, may_preempt: bool) -> tuple[list[Request], list[Request]] | None:
        """Those that decode, each with a block for its token, and those with more of a prompt to go.

        None if there are no blocks left, and the steps in flight must end before a request can be preempted.
        """
        decoding, prefilling, size = [], [], self.capacity.block_size
        for request in self.running:  # preemption shortens it from the far end
            if not (unscheduled := request.unscheduled):
                continue
            if unscheduled > 1 or request.scheduled < request.prompt_length:
                prefilling.append(request)
                continue
            while request.scheduled == len(request.blocks) * size and not self.cache.append_block(request):
                if not may_preempt:
                    return None
                self.totals["preemptions"] += 1
                if self._preempt_youngest() is request:
                    break
            else:
                decoding.append(request)
        return decoding, prefilling

    def _plan_prompts(self, prefilling: list[Request], budget: int, work: EncoderWork) -> list[ScheduledChunk]:
        """In order of arrival. Only while one takes several steps may short ones pass it, so none waits for ever."""
        chunks, short = list[ScheduledChunk](), self.capacity.step_tokens // _SHORT_SHARE
        line = self._line(prefilling)
        while budget > 0 and (request := next(line, None)):
            if self._would_outgrow_graph(chunks, budget, request):
                break
            is_long = request.unscheduled > short
            shares = is_long and short < budget < request.unscheduled and bool(self._short_ones(prefilling, short))
            if chunk := self._chunk(request, budget - short if shares else budget, work):
                chunks.append(chunk)
                budget -= chunk.tokens
            if chunk and chunk.samples:
                continue
            self.encoder_cache.let_short_ones_pass()
            for other in self._short_ones(prefilling, short) if is_long else ():
                fits = other.unscheduled <= budget and all(other is not chunk.request for chunk in chunks)
                running = fits and (other.request_slot is not None or self._admit(other))
                if running and (chunk := self._chunk(other, budget, work)):
                    chunks.append(chunk)
                    budget -= chunk.tokens
            break
        return chunks

    def _would_outgrow_graph(self, chunks: list[ScheduledChunk], budget: int, request: Request) -> bool:
        """Whether a little more text would cost the step its CUDA graph. That text then opens the next step.

        Outside a graph each launch gives up the GIL, and in a crowd it waits behind the threads that prepare requests.
        """
        room = GRAPHED_TOKENS - (self.capacity.step_tokens - budget)
        if not (self.capacity.prefers_graphs and chunks and room >= 0 and request.unscheduled <= _LITTLE_TEXT):
            return False
        is_full = request.unscheduled > room or len(chunks) == GRAPHED_PROMPTS
        return is_full and not any(chunk.splices for chunk in chunks)

    def _line(self, prefilling: list[Request]) -> Iterator[Request]:
        yield from prefilling
        while self.waiting and self._admit(request := self.waiting[0]):
            yield request

    def _short_ones(self, prefilling: list[Request], short: int) -> list[Request]:
        return [r for r in (*prefilling, *islice(self.waiting, _LOOK_AHEAD)) if r.unscheduled <= short]

    def _admit(self, request: Request) -> bool:
        if admitted := self.cache.admit(request):
            self.waiting.remove(request)
            self.running.append(request)
            request.admitted()
        return admitted

    def _preempt_youngest(self) -> Request:
        self.preempt(request := self.running[-1])
        return request

    def _chunk(self, request: Request, budget: int, work: EncoderWork) -> ScheduledChunk | None:
        """Up to `budget` tokens; fewer if they reach an item that this step cannot encode.

        A span that must stay whole waits for the next step; if the chunk starts with it, it exceeds the budget instead.
        """
        start, splices = request.scheduled, []
        stop = start + min(request.unscheduled, budget)
        for span in request.prompt.spans:
            if self.capacity.whole_spans and span.start < stop < span.stop:
                stop = span.start if start < span.start else span.stop
            first, last = max(span.start, start), min(span.stop, stop)
            if first < last and self.encoder_cache.provide(span.item, work):
                splices.append(Splice(span.item.key, span.first + first - span.start, last - first, first - start))
            elif first < last:
                stop = first
        if stop == start:
            return None
        return ScheduledChunk(request, start, stop - start, stop - start == request.unscheduled, tuple(splices))
