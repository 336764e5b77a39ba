"""The engine's thread: takes requests in, keeps the workers fed, hands tokens out, and recovers from failures."""

import functools
import itertools
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from vergence_kernels import sample_params

from ..errors import EngineError, NotFinite, OutOfService, Overloaded, VergenceError, is_out_of_memory, one_line
from ..replies import Piece, Reply, TokenLogprob
from .masks import MaskFiller
from .protocol import Executor, Masks, Reset, StepOutput
from .request import Request
from .scheduler import Capacity, Planned, Scheduler

log = logging.getLogger("vergence")

_IDLE_POLL_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 60
_NO_MEMORY = "Memory ran out, though the plan had room. Free the device of other programs, or lower max_pixels."


class Loop:
    """`submit`, `cancel`, `resize` and `stop` are for other threads. All else runs on the thread that calls `run`."""

    def __init__(
        self, executor: Executor, capacity: Capacity, max_queue: int, not_finite_advice: str, least_blocks: int = 0
    ) -> None:
        """The KV pool may shrink to `least_blocks` if memory runs out while it is made."""
        self.executor, self.scheduler = executor, Scheduler(capacity, executor.overlaps)
        self.trouble: str | None = None  # why requests cannot be served just now
        self.totals: Counter[str] = Counter(failed=0, restarts=0)
        self.observers: list[Callable[[Reply], None]] = []
        self._most_open, self._advice = capacity.request_slots + max_queue, not_finite_advice
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._in_flight: deque[Planned] = deque()
        self._planned_ahead: Planned | None = None  # the next step, if it was planned while masks were filled
        self._at_hand: Planned | None = None  # the step being launched or collected
        self._delivered_at = 0.0
        self._open: set[Request] = set()
        self._awaiting_grammar: set[Request] = set()
        self._mask_filler = MaskFiller()
        self._lock = threading.Lock()  # over `_open` and `_refusing`
        self._refusing = self._stopping = False
        self._most_blocks, self._least_blocks = capacity.most_blocks, least_blocks or capacity.most_blocks

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def check_room(self, count: int = 1) -> None:
        if self._refusing:
            raise OutOfService(self.trouble)
        if len(self._open) + count > self._most_open:
            raise Overloaded(f"The queue is full: {len(self._open)} requests are open. Try again shortly.")

    def submit(self, request: Request) -> None:
        with self._lock:
            self.check_room()
            self._open.add(request)
            self._inbox.put(functools.partial(self._enqueue, request))

    def cancel(self, request: Request) -> None:
        # No lock here: the garbage collector calls this, on any thread and at any moment.
        self._inbox.put(functools.partial(self._cancel, request))

    def resize(self, blocks: int) -> None:
        """Gives the KV pool another size, and waits for it. Running requests recompute their tokens."""
        done: Future[None] = Future()

        def change() -> None:
            self._most_blocks = blocks
            try:
                self._reset()
            finally:
                done.set_result(None)

        with self._lock:
            if self._refusing:  # the next restart takes it
                self._most_blocks = blocks
                return
            self._inbox.put(change)
        done.result()

    def stop(self) -> None:
        self._stopping = True
        self.executor.interrupt()
        self._inbox.put(lambda: None)

    def run(self) -> None:
        try:
            while not self._stopping:
                if (culprits := self._guarded_turn()) and not self._stopping:
                    self._recover(*culprits)
        finally:
            self._refuse("The engine is closed.")

    def _guarded_turn(self) -> tuple[list[Request], str] | None:
        """After a failure: the requests that it ends, and why. By then its traceback has let go of its tensors."""
        try:
            self._turn()
            return None
        except Exception as error:
            if is_out_of_memory(error) and (planned := self._at_hand):
                requests = [chunk.request for chunk in planned.chunks]
                prompts = [chunk.request for chunk in planned.chunks if chunk.tokens > 1 and not planned.drafted]
                return prompts or requests or list(self.scheduler.running), _NO_MEMORY
            if not isinstance(error, EngineError):
                log.exception("A step failed")
            message = str(error) if isinstance(error, EngineError) else f"The engine failed: {one_line(error)}"
            return [*self.scheduler.running, *self.scheduler.waiting], message

    def _turn(self) -> None:
        self._at_hand = None
        self._read_inbox(wait=0)
        busy, overlaps = bool(self._in_flight), self.executor.overlaps
        planned = self._at_hand = self._planned_ahead or self.scheduler.plan(busy, head_start=overlaps and not busy)
        self._planned_ahead = None
        if planned:
            self._in_flight.append(planned)
            self.executor.launch(planned.step)
            self.executor.sample(self._masks(planned))
        if not self._in_flight:
            self.executor.check()
            self._read_inbox(wait=_IDLE_POLL_SECONDS)
        # With one step queued behind another, the device does not wait while we read results and plan.
        elif not (planned and overlaps) or planned.drafted or len(self._in_flight) > 1:
            self._collect()

    def _enqueue(self, request: Request) -> None:
        """The scheduler gets a request only when its grammar has compiled, so that no step waits for that."""
        if request.finished:
            return
        if request.grammar and not request.grammar.done():
            self._awaiting_grammar.add(request)
            request.grammar.add_done_callback(lambda _: self._inbox.put(functools.partial(self._enqueue, request)))
            return
        self._awaiting_grammar.discard(request)
        self.scheduler.waiting.append(request)
        request.matcher = request.grammar and request.grammar.result().deep_copy()

    def _masks(self, planned: Planned) -> Masks:
        """A mask follows from the token before it, so the earlier step is read first, while this one runs.

        The device would wait for whatever this thread does besides, so that is done while the masks are filled.
        """
        if not planned.masked:
            return Masks(None)
        earlier = self._receive() if len(self._in_flight) > 1 else None
        with self._mask_filler.filling(planned.masked) as rows:
            if earlier:
                self._deliver(*earlier)
                # Drafts ask the grammars, which are in use, so a batch that may get some is planned later.
                if not self.scheduler.drafts.applies_to(len(planned.chunks)):
                    self._planned_ahead = self.scheduler.plan(steps_in_flight=True, may_draft=False)
        self._at_hand = planned
        return Masks(rows)

    def _read_inbox(self, wait: float) -> None:
        with suppress(Empty):
            if wait:
                self._inbox.get(timeout=wait)()
        while not self._inbox.empty():
            self._inbox.get()()

    def _collect(self) -> None:
        self._deliver(*self._receive())

    def _receive(self) -> tuple[Planned, StepOutput, list[int]]:
        """The oldest step in flight and its tokens, which the grammars may now take."""
        planned = self._at_hand = self._in_flight.popleft()
        output = self.executor.collect()
        tokens = [] if output.sampled is None else output.sampled[:, sample_params.TOKEN].tolist()
        if planned.masked and not planned.drafted:
            for request, token in zip(
                (chunk.request for chunk in planned.chunks if chunk.samples), tokens, strict=True
            ):
                if request.matcher and token != sample_params.NOT_FINITE:
                    request.unmatched.append(token)
        return planned, output, tokens

    def _deliver(self, planned: Planned, output: StepOutput, tokens: list[int]) -> None:
        (self._deliver_drafts if planned.drafted else self._deliver_tokens)(planned, output, tokens)
        earlier, self._delivered_at = self._delivered_at, time.perf_counter()
        if planned.only_decodes:
            self.scheduler.drafts.costs.note(len(planned.chunks), planned.drafted, self._delivered_at - earlier)

    def _deliver_tokens(self, planned: Planned, output: StepOutput, tokens: list[int]) -> None:
        _deliver_records(planned, output)
        _deliver_scores(planned, output)
        self._fail_unencoded(output)
        cache, size, place = self.scheduler.cache, self.scheduler.capacity.block_size, -1
        logprobs, logits = _Logprobs(output.sampled), iter(output.logits)
        for request, start, count, samples, _ in planned.chunks:
            place += samples
            kept = next(logits) if samples and request.probe else None
            if request.finished:
                continue
            if samples and tokens[place] == sample_params.NOT_FINITE:
                where = f"token {request.generated + 1} of the reply"
                self._end(request, NotFinite(f"The logits for {where} are NaN or infinite. {self._advice}"))
                continue
            if count > 1 or (start + 1) % size == 0:
                cache.publish(request, start + count)
            if samples:
                request.in_flight -= 1
                if request.probe and kept is not None:
                    request.probe.logits.append(kept)
                self._accept(request, tokens[place], logprobs, place)

    def _deliver_drafts(self, planned: Planned, output: StepOutput, tokens: list[int]) -> None:
        """A row counts if the rows before it drew what it was fed. So it is what a step of its own would have been."""
        cache, logprobs, stop = self.scheduler.cache, _Logprobs(output.sampled), 0
        for request, start, count, _, _ in planned.chunks:
            first, stop, draft, right = stop, stop + count, request.draft, 0
            while draft and right < len(draft.tokens) and tokens[first + right] == draft.tokens[right]:
                right += 1
            if tokens[first + right] == sample_params.NOT_FINITE:  # perhaps by a wrong guess: it is computed again
                request.drafter = None
                self.scheduler.preempt(request)
                continue
            request.in_flight -= 1
            if draft:
                cache.keep_row(request, right)
                request.drafted_tokens += len(draft.tokens)
            for row in range(right + 1):
                cache.publish(request, start + row + 1)
                request.accepted_draft_tokens += row < right
                if request.matcher:
                    request.matcher = draft.matchers[row] if draft else request.matcher
                    request.unmatched[:] = [tokens[first + row]]
                self._accept(request, tokens[first + row], logprobs, first + row)
                if request.finished:
                    break

    def _accept(self, request: Request, token: int, logprobs: "_Logprobs", place: int) -> None:
        logprob = logprobs.of(place, request.sampling.top_logprobs) if request.sampling.logprobs else None
        if request.sampling.confidence:
            request.allowed_logprobs.append(logprobs.among_allowed[place])
        if last := request.accept(token, logprob):
            self._end(request, self._mask_filler.fault_of(request) or last)

    def _fail_unencoded(self, output: StepOutput) -> None:
        for key in output.unencoded:
            self.scheduler.encoder_cache.drop(key)
            for request in list(self.scheduler.running):
                sound = request.published * self.scheduler.capacity.block_size  # tokens from steps that have ended
                if any(span.item.key == key and span.stop > sound for span in request.prompt.spans):
                    self._end(request, EngineError(_NO_MEMORY))

    def _cancel(self, request: Request) -> None:
        if not request.finished:
            self._end(request, request.cancelled())

    def _end(self, request: Request, last: Piece | VergenceError) -> None:
        """Everything is released before the caller hears of it."""
        if request.finished:
            return
        if request in self._awaiting_grammar:
            self._awaiting_grammar.remove(request)
        else:
            self.scheduler.remove(request)
        request.finish()
        with self._lock:
            self._open.discard(request)
        if isinstance(last, VergenceError):
            self.totals["failed"] += 1
        elif last.reply:
            for observe in self.observers:
                observe(last.reply)
        request.mailbox.put(last)

    def _reset(self) -> None:
        self._in_flight.clear()
        self._planned_ahead = None
        while True:
            self.scheduler.reset(self._most_blocks)
            try:
                return self.executor.reset(Reset(self.scheduler.cache.pool.size))
            except Exception as error:
                if not is_out_of_memory(error) or self._most_blocks <= self._least_blocks:
                    raise
            self._most_blocks = max(self._least_blocks, self._most_blocks * 3 // 4)
            log.warning("The KV cache no longer fits in memory; trying %d blocks.", self._most_blocks)

    def _recover(self, culprits: list[Request], message: str) -> None:
        """Requests that arrive during the first attempt wait for it. If it fails, they are refused until one works."""
        self.trouble = message
        log.error("%s", message)
        for request in culprits:
            self._end(request, EngineError(message))
        pause = 1.0
        while not self._stopping:
            try:
                self._reset()
            except Exception as error:
                if self._stopping:
                    return
                self._refuse(f"The engine could not restart: {one_line(error)}")
                log.error("%s Trying again in %.0f s.", self.trouble, pause)
                resume = time.monotonic() + pause
                while not self._stopping and time.monotonic() < resume:
                    time.sleep(_IDLE_POLL_SECONDS)
                pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
            else:
                self.totals["restarts"] += 1
                self.trouble, self._refusing = None, False
                log.info("Serving again.")
                return

    def _refuse(self, message: str) -> None:
        with self._lock:
            self.trouble, self._refusing = message, True
        while not self._inbox.empty():
            with suppress(Exception):  # a resize that cannot be done any more
                self._read_inbox(wait=0)
        for request in [*self.scheduler.running, *self.scheduler.waiting, *self._awaiting_grammar]:
            self._end(request, OutOfService(message))


class _Logprobs:
    """Reads the sampler's result. Its arrays become lists all at once, and only if a request asks."""

    def __init__(self, sampled: Any) -> None:
        self._sampled = sampled

    def of(self, place: int, top: int) -> TokenLogprob:
        """With so many of the likeliest tokens."""
        tokens, logprobs = self._lists
        return TokenLogprob(tokens[place], logprobs[place], self._pairs[place, :top].tobytes() if top else b"")

    @functools.cached_property
    def among_allowed(self) -> list[float]:
        return self._sampled.view(np.float32)[:, sample_params.ALLOWED_LOGPROB].tolist()

    @functools.cached_property
    def _lists(self) -> tuple[list[int], list[float]]:
        ids, values = self._sampled, self._sampled.view(np.float32)
        return ids[:, sample_params.TOKEN].tolist(), values[:, sample_params.LOGPROB].tolist()

    @functools.cached_property
    def _pairs(self) -> np.ndarray:
        """`[rows, likeliest, 2]`: an id, and the bits of its log-probability."""
        starts = sample_params.TOP_IDS, sample_params.TOP_VALUES
        return np.stack([self._sampled[:, at : at + sample_params.TOP_LOGPROBS] for at in starts], axis=2)


def _deliver_scores(planned: Planned, output: StepOutput) -> None:
    if output.scored is None:
        return
    logprobs, rows = _Logprobs(output.scored), itertools.count()
    for request, start, count, _, _ in planned.chunks:
        if scores := request.scores:
            for place in scores.places(start, count):
                scores.logprobs[place] = logprobs.of(next(rows), scores.top)


def _deliver_records(planned: Planned, output: StepOutput) -> None:
    for record in output.records:
        for index, (request, start, _, _, splices) in enumerate(planned.chunks):
            if request.probe and record.owner in (index, *(splice.key for splice in splices)):
                place = start if record.owner == index else record.owner
                request.probe.stages.setdefault(record.stage, {})[place] = record.values
