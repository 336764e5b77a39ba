"""Times our engine. The clock starts when a prepared prompt is queued, unless a row is about the files."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise

import torch

from vergence import Engine, Reply, Stream
from vergence.inputs.media.sources import Access
from vergence.inputs.prompt import Prompt
from vergence.limits import GIB

from .trials import Trial
from .workload import Messages, Workload


class EngineSide:
    def __init__(self, engine: Engine, workload: Workload) -> None:
        self.engine, self.workload = engine, workload
        self._crowds = count()

    def trials(self) -> dict[str, Trial]:
        runs = {"decode": self.decode, "first_token": self.first_token, "batch": self.batch, "files": self.files}
        if self.workload.picture:
            runs |= {"follow_up": self.follow_up, "prepare": self.prepare}
        if self.workload.large_picture:
            runs |= {"large_first_token": self.large_first_token, "large_pause": self.large_pause}
        trials = {name: Trial(run) for name, run in runs.items()}
        if self.workload.large_picture and self.engine.options.tp == 1:  # other processes' allocators are out of sight
            trials["large_memory"] = Trial(self.large_memory, exact=True)
        return trials

    def usual(self) -> Prompt:
        return self._prepare(self.workload.usual())

    def large(self) -> Prompt:
        return self.engine.input_processor.chat(self.workload.large(), Access())

    def decode(self) -> float:
        reply = _finish(self._start(self.usual(), self.workload.reply_tokens))
        return (len(reply.token_ids) - 1) / (reply.seconds - reply.first_token_seconds)

    def first_token(self) -> float:
        return self._first_token_ms(self.usual())

    def batch(self) -> float:
        prompts = list(map(self._prepare, self.workload.crowd()))
        began = time.perf_counter()
        for stream in [self._start(prompt, self.workload.reply_tokens) for prompt in prompts]:
            _finish(stream)
        return time.perf_counter() - began

    def files(self) -> float:
        """What the HTTP row is held against: the same files, each decoded and queued by a thread of its own."""
        crowd = self.workload.crowd(next(self._crowds))

        def start(messages: Messages) -> Stream:
            return self._start(self._prepare(messages), self.workload.reply_tokens)

        with ThreadPoolExecutor(len(crowd)) as callers:
            began = time.perf_counter()
            tokens = sum(len(_finish(stream).token_ids) for stream in callers.map(start, crowd))
            return tokens / (time.perf_counter() - began)

    def follow_up(self) -> float:
        first = self.workload.usual()
        self._first_token_ms(self._prepare(first))
        return self._first_token_ms(self._prepare(self.workload.follow_up(first)))

    def prepare(self) -> float:
        messages = self.workload.usual()
        began = time.perf_counter()
        self._prepare(messages)
        return 1000 * (time.perf_counter() - began)

    def large_first_token(self) -> float:
        return self._first_token_ms(self.large())

    def large_memory(self) -> float:
        prompt, memory = self.large(), self.engine.decisions.memory
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        self._first_token_ms(prompt)
        own_blocks = -(-len(prompt.token_ids) // memory.capacity.block_size) * memory.block_bytes
        own_rows = prompt.image_tokens * memory.encoder_cache / memory.capacity.encoder_rows
        return (torch.cuda.max_memory_allocated() - resting + own_blocks + own_rows) / GIB

    def large_pause(self) -> float:
        large = self.large()
        with ThreadPoolExecutor(1) as reader, self._start(self.usual(), None) as running:
            next(running)
            arrivals = reader.submit(lambda: [time.perf_counter(), *(time.perf_counter() for _ in running)])
            self._first_token_ms(large)
        return 1000 * max(later - earlier for earlier, later in pairwise(arrivals.result()))

    def _prepare(self, messages: Messages) -> Prompt:
        return self.engine.input_processor.chat(messages, Access(), max_pixels=self.workload.max_pixels)

    def _start(self, prompt: Prompt, tokens: int | None) -> Stream:
        settings = {"max_tokens": tokens, "temperature": 0, "repetition_penalty": 1, "ignore_eos": True}
        return self.engine.submit(prompt, self.engine.sampling(settings))

    def _first_token_ms(self, prompt: Prompt) -> float:
        return 1000 * _finish(self._start(prompt, 1)).first_token_seconds


def _finish(stream: Stream) -> Reply:
    return next(piece.reply for piece in stream if piece.reply)
