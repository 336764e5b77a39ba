"""Times our engine. The clock starts when a prepared prompt is queued."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import torch

from vergence import Reply, Stream
from vergence.core import Core
from vergence.limits import GIB
from vergence.media.sources import Access
from vergence.prompt import Prompt

from .workload import Messages, Workload


class EngineSide:
    def __init__(self, core: Core, workload: Workload) -> None:
        self.core, self.workload = core, workload

    def rows(self) -> dict[str, Callable[[], float]]:
        rows = {"decode": self.decode, "first_token": self.first_token, "batch": self.batch}
        if self.workload.picture:
            rows |= {"follow_up": self.follow_up, "prepare": self.prepare}
        if self.workload.large_picture:
            rows |= {"large_first_token": self.large_first_token, "large_pause": self.large_pause}
            if self.core.options.tp == 1:  # other processes' allocators are out of sight
                rows["large_memory"] = self.large_memory
        return rows

    def usual(self) -> Prompt:
        return self._prepare(self.workload.request(self.workload.picture))

    def large(self) -> Prompt:
        return self.core.prompter.chat(self.workload.request(self.workload.large_picture), Access())

    def decode(self) -> float:
        reply = _finish(self._start(self.usual(), self.workload.reply_tokens))
        return (len(reply.token_ids) - 1) / (reply.seconds - reply.first_token_seconds)

    def first_token(self) -> float:
        return self._first_token_ms(self.usual())

    def batch(self) -> float:
        prompts = [self.usual() for _ in range(self.workload.batch)]
        began = time.perf_counter()
        for stream in [self._start(prompt, self.workload.reply_tokens) for prompt in prompts]:
            _finish(stream)
        return time.perf_counter() - began

    def follow_up(self) -> float:
        first = self.workload.request(self.workload.picture)
        self._first_token_ms(self._prepare(first))
        answer = {"role": "assistant", "content": "It is a pattern of colours."}
        return self._first_token_ms(self._prepare([*first, answer, *self.workload.request(None)]))

    def prepare(self) -> float:
        messages = self.workload.request(self.workload.picture)
        began = time.perf_counter()
        self._prepare(messages)
        return 1000 * (time.perf_counter() - began)

    def large_first_token(self) -> float:
        return self._first_token_ms(self.large())

    def large_memory(self) -> float:
        prompt, memory = self.large(), self.core.decisions.memory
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
        return self.core.prompter.chat(messages, Access(), max_pixels=self.workload.max_pixels)

    def _start(self, prompt: Prompt, tokens: int | None) -> Stream:
        settings = {"max_tokens": tokens, "temperature": 0, "repetition_penalty": 1, "ignore_eos": True}
        return self.core.submit(prompt, self.core.sampling(settings))

    def _first_token_ms(self, prompt: Prompt) -> float:
        return 1000 * _finish(self._start(prompt, 1)).first_token_seconds


def _finish(stream: Stream) -> Reply:
    return next(piece.reply for piece in stream if piece.reply)
