"""Times our engine. With a picture the clock starts when a prepared prompt is queued, unless a row is about the files.

With text alone it starts from the messages, as it must for `Engine.chat` and through HTTP.
"""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from itertools import count, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch

from vergence import Batch, ContextOverflow, Engine, Prompt, Reply, SetupError, Stream, limits

from .rows import ROWS
from .trials import WARM_UP_TOKENS, Trial
from .workload import BOUNDED_STRINGS, GREEDY, LOGPROBS, PENALTY, RANDOM_TOKENS, SCHEMA, TOP_P, Messages, Workload


class Load(NamedTuple):
    """What a row asks of the engine at once."""

    prompt: Prompt
    requests: int = 1
    reply_tokens: int = 1


class EngineSide:
    def __init__(self, engine: Engine, workload: Workload) -> None:
        self.engine, self.workload, self.costs = engine, workload, engine.estimate.costs
        self._crowds = count()

    def trials(self) -> dict[str, Trial]:
        work = self.workload

        def long(run: Callable[..., float], tokens: int, *arguments: Any) -> Trial:
            return Trial(partial(run, *arguments, tokens), warm_up=partial(run, *arguments, WARM_UP_TOKENS))

        trials = {
            "decode": Trial(self.decode),
            "first_token": Trial(lambda: self._first_token_ms(self.usual())),
            "batch": Trial(partial(self.batch, work.batch, work.reply_tokens)),
            "files": Trial(self.files),
            "text_threads": long(self.threads, work.text_reply_tokens),
        }
        for row, requests, settings in (
            ("text", work.text_batch, GREEDY),
            ("text_top_p", work.text_batch, TOP_P),
            ("text_penalty", work.text_batch, PENALTY),
            ("text_logprobs", work.text_batch, LOGPROBS),
            ("text_schema", work.text_batch, SCHEMA),
            ("text_max_length", work.text_batch, BOUNDED_STRINGS),
            ("wide_text", work.wide_batch, GREEDY),
            ("wide_top_p", work.wide_batch, TOP_P),
        ):
            if requests:
                trials[row] = long(self.streams, work.text_reply_tokens, requests, settings)
        for row, requests, draft, right in (
            ("undrafted", 1, "off", 0),
            ("predicted", 1, "prediction", 0.9),
            ("mispredicted", 1, "auto", 0),
            ("text_undrafted", work.text_batch, "off", 0),
            ("text_mispredicted", work.text_batch, "auto", 0),
        ):
            trials[row] = long(self.drafted, work.text_reply_tokens, requests, draft, right)
        if work.long_batch:
            trials["long_batch"] = long(self.batch, work.long_reply_tokens, work.long_batch)
        if work.long_batch and work.picture:
            for row, run in (("prepared", self.batch), ("folder", self.folder)):
                trials[row] = Trial(
                    partial(run, work.long_batch, work.record_tokens), partial(run, 2, work.record_tokens)
                )
        if work.picture:
            trials |= {"follow_up": Trial(self.follow_up), "prepare": Trial(self.prepare)}
        if work.small_picture:
            trials["small_first_token"] = Trial(lambda: self._first_token_ms(self._prepare(work.small())))
        if work.large_picture:
            trials["large_first_token"] = Trial(lambda: self._first_token_ms(self.large()))
            trials["large_pause"] = Trial(self.large_pause)
            if self.engine.info.options.tp == 1:  # other processes' allocators are out of sight
                trials["large_memory"] = Trial(self.large_memory, exact=True)
        return trials

    def load(self, row: str) -> Load | None:
        """For the rows that have a limit."""
        work = self.workload
        match row:
            case "decode":
                return Load(self.usual(), 1, work.reply_tokens)
            case "first_token":
                return Load(self.usual())
            case "small_first_token":
                return Load(self._prepare(work.small()))
            case "large_first_token":
                return Load(self.large())
            case "batch":
                return Load(self.usual(), work.batch, work.reply_tokens)
            case "long_batch" if work.long_batch:
                return Load(self.usual(), work.long_batch, work.long_reply_tokens)
            case "undrafted":
                return Load(self.text(), 1, work.text_reply_tokens)
            case "text" | "text_undrafted":
                return Load(self.text(), work.text_batch, work.text_reply_tokens)
            case "wide_text" if work.wide_batch:
                return Load(self.text(), work.wide_batch, work.text_reply_tokens)
        return None

    def why_not(self, row: str, load: Load) -> str | None:
        """Why the engine, as it was started, would not do what the row's title says."""
        info, (prompt, requests, tokens) = self.engine.info, load
        if prompt.length + tokens > info.max_length:
            return f"the context must have {prompt.length + tokens:,} tokens, not {info.max_length:,}"
        if tokens > (info.options.max_new_tokens or tokens):
            return f"--max-new-tokens must be at least {tokens}"
        if row == "batch":  # its requests may take turns
            return None
        if requests > info.options.max_batch_size:
            return f"--max-batch-size must be at least {requests}"
        blocks = requests * self.costs.blocks(len(prompt.token_ids) + tokens)
        if blocks > self.costs.most_blocks:
            return f"the KV cache must have {blocks:,} blocks, not {self.costs.most_blocks:,}"
        return None

    def limits(self, loads: Mapping[str, Load]) -> tuple[dict[str, float], dict[str, float]]:
        """The device's ceilings, and what each row would show if its prompts, and then its steps, ran at those."""
        ceilings = self.costs.ceilings()
        found = {}
        for row, (prompt, requests, tokens) in loads.items():
            prefill = self.costs.prefill(prompt, requests).seconds(ceilings)
            step = self.costs.step(len(prompt.token_ids) + tokens / 2, requests).seconds(ceilings)
            seconds = prefill + (tokens - 1) * step
            in_units = {"ms": 1000 * seconds, "s": seconds, "tok/s": requests * tokens / seconds}
            found[row] = 1 / step if row in ("decode", "undrafted") else in_units[ROWS[row].unit]
        return ceilings._asdict(), found if self.engine.info.options.tp == 1 else {}

    def usual(self) -> Prompt:
        return self._prepare(self.workload.usual())

    def large(self) -> Prompt:
        return self.engine.prepare(self.workload.large())

    def text(self) -> Prompt:
        return self.engine.prepare(self._text_request())

    @cached_property
    def _text_request(self) -> Callable[[], Messages]:
        def tokens_of(messages: Messages) -> int:
            try:
                return len(self.engine.prepare(messages).token_ids)
            except ContextOverflow:
                return self.workload.text_prompt_tokens

        return self.workload.text_requests(tokens_of)

    def decode(self) -> float:
        reply = _finish(self._start(self.usual(), self.workload.reply_tokens))
        return (len(reply.token_ids) - 1) / (reply.seconds - reply.first_token_seconds)

    def batch(self, requests: int, tokens: int) -> float:
        with ThreadPoolExecutor() as decoders:
            prompts = list(decoders.map(self._prepare, self.workload.crowd(requests)))
        began = time.perf_counter()
        for stream in [self._start(prompt, tokens) for prompt in prompts]:
            _finish(stream)
        return time.perf_counter() - began

    def folder(self, files: int, tokens: int) -> float:
        """What `vergence batch` does once the model has loaded, from listing the files to the last line on disk."""
        with TemporaryDirectory(prefix="vergence-bench-") as scratch:
            (pictures := Path(scratch, "pictures")).mkdir()
            for number, (message,) in enumerate(self.workload.crowd(files)):
                picture, words = message["content"]
                (pictures / f"{number}.jpg").write_bytes(picture["image"])
            settings = _settings(tokens)
            settings.update(max_pixels=self.workload.max_pixels, out=Path(scratch, "out.jsonl"))
            began = time.perf_counter()
            with Batch(self.engine, pictures, prompt=words["text"], **settings) as job:
                errors = [record.error for record in job if record.error]
            if errors:
                raise SetupError(errors[0])
            return time.perf_counter() - began

    def streams(self, requests: int, settings: Mapping[str, Any], tokens: int) -> float:
        """One thread starts all the text requests, and then reads every piece of every stream."""
        crowd = [self._text_request() for _ in range(requests)]
        began = time.perf_counter()
        streams = [self.engine.stream(messages, **_settings(tokens), **settings) for messages in crowd]
        return sum(len(_finish(stream).token_ids) for stream in streams) / (time.perf_counter() - began)

    def drafted(self, requests: int, draft: str, right: float, tokens: int) -> float:
        """Each request has a prediction, in which that share of the tokens are the reply's."""
        chance, vocabulary = np.random.default_rng(), self.engine.info.model.vocabulary
        settings = _settings(tokens) | RANDOM_TOKENS
        crowd = [(self.text(), settings | {"seed": int(seed)}) for seed in chance.integers(2**62, size=requests)]
        for at, (prompt, own) in enumerate(crowd):
            ids = chance.integers(vocabulary, size=tokens, dtype=np.int32)
            if right:
                places = chance.permutation(tokens)[: round(right * tokens)]
                ids[places] = np.array(_finish(self.engine.submit(prompt, self.engine.sampling(own))).token_ids)[places]
            crowd[at] = replace(prompt, prediction=ids), own
        began = time.perf_counter()
        streams = [self.engine.submit(prompt, self.engine.sampling(own | {"draft": draft})) for prompt, own in crowd]
        replies = list(map(_finish, streams))
        decoding = time.perf_counter() - began - replies[0].first_token_seconds  # one row's prompt is in the cache
        return requests * (tokens - 1) / decoding

    def threads(self, tokens: int) -> float:
        """Each text request has a thread that waits in `Engine.chat`. The clock starts once all the threads have."""
        crowd, began = [self._text_request() for _ in range(self.workload.text_batch)], list[float]()
        gate = threading.Barrier(len(crowd), lambda: began.append(time.perf_counter()))

        def chat(messages: Messages) -> int:
            gate.wait()
            return len(self.engine.chat(messages, **_settings(tokens), **GREEDY).token_ids)

        with ThreadPoolExecutor(len(crowd)) as callers:
            return sum(callers.map(chat, crowd)) / (time.perf_counter() - began[0])

    def files(self) -> float:
        """What the HTTP row is held against: the same files, each decoded and queued by a thread of its own."""
        crowd = self.workload.crowd(self.workload.batch, next(self._crowds))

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

    def large_memory(self) -> float:
        prompt, gpu = self.large(), self.engine.info.options.first_gpu
        torch.cuda.reset_peak_memory_stats(gpu)
        resting = torch.cuda.memory_allocated(gpu)
        self._first_token_ms(prompt)
        return (torch.cuda.max_memory_allocated(gpu) - resting + self.costs.cache_bytes(prompt)) / limits.GIB

    def large_pause(self) -> float:
        large = self.large()
        with ThreadPoolExecutor(1) as reader, self._start(self.usual(), None) as running:
            next(running)
            arrivals = reader.submit(lambda: [time.perf_counter(), *(time.perf_counter() for _ in running)])
            self._first_token_ms(large)
        return 1000 * max(later - earlier for earlier, later in pairwise(arrivals.result()))

    def _prepare(self, messages: Messages) -> Prompt:
        return self.engine.prepare(messages, max_pixels=self.workload.max_pixels)

    def _start(self, prompt: Prompt, tokens: int | None) -> Stream:
        return self.engine.submit(prompt, self.engine.sampling(_settings(tokens) | GREEDY))

    def _first_token_ms(self, prompt: Prompt) -> float:
        return 1000 * _finish(self._start(prompt, 1)).first_token_seconds


def _settings(tokens: int | None) -> dict[str, Any]:
    """A reply of just that length, without the penalty that a checkpoint may ask for.

    Random weights repeat themselves, which would flatter drafts.
    """
    return {"max_tokens": tokens, "repetition_penalty": 1, "ignore_eos": True, "draft": "off"}


def _finish(stream: Stream) -> Reply:
    return next(piece.reply for piece in stream if piece.reply)
