"""Reads items with one engine, and keeps it full.

Each item has a thread, which has it prepared and then sleeps until its whole reply is there.
"""

import json
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import islice
from queue import SimpleQueue
from typing import Any, NamedTuple

from ..engine import Engine
from ..errors import Cancelled, EngineError, MediaError, OutOfService, Overloaded, RequestError, VergenceError, one_line
from ..inputs.prompt import Prompt
from ..options import Options
from ..preparation import PREPARE_KEYWORDS
from ..replies import Reply, TokenLogprob
from ..sampling import Sampling
from .items import FileItem, Item, Question, Task
from .read_ahead import ReadAhead
from .records import Record

log = logging.getLogger("vergence")

_FIRST_SHARE, _MOST_FIRST_PIXELS = 4, 2**20  # without max_pixels, a first reading gets a quarter of the engine's limit
_RETRY_SECONDS = 0.1
_MOST_ON_A_CPU = 8


class Result(NamedTuple):
    record: Record
    stamp: str  # of the content that was read


class Reader:
    """Raises `RequestError` for a task that no item could meet."""

    def __init__(self, engine: Engine, task: Task, concurrency: int | None, stamps: bool) -> None:
        self._engine, self._task, self._stamps = engine, _with_first_pixels(task, engine), stamps
        self._concurrency = concurrency or default_concurrency(engine.info.options, engine.info.device_type != "cpu")
        self._threads = ThreadPoolExecutor(self._concurrency, "vergence-batch")
        self._read_ahead = ReadAhead(engine)
        self._stopped = threading.Event()
        self._on_stop: set[Callable[[], None]] = set()
        asked, drawn = _sorted(self._task.settings)
        engine.sampling(drawn)
        if task.prompt is not None:
            engine.prepare(task.messages(), **asked)

    def read(self, items: Iterable[Item]) -> Iterator[Result]:
        """In the order in which they finish. Several threads may call it, and share the concurrency."""
        waiting, finished, under_way = iter(items), SimpleQueue[Future[Result | None]](), 0
        while True:
            for item in islice(waiting, 0 if self._stopped.is_set() else self._concurrency - under_way):
                self._threads.submit(self._result, item).add_done_callback(finished.put)
                under_way += 1
            if not under_way:
                return
            under_way -= 1
            if result := finished.get().result():
                yield result

    def stop(self) -> None:
        """Safe from any thread."""
        self._stopped.set()
        for cancel in list(self._on_stop):
            cancel()

    def close(self) -> None:
        """It does not wait for the engine's step to end, which on a CPU may take long."""
        self.stop()
        self._threads.shutdown(wait=False)

    def _result(self, item: Item) -> Result | None:
        """None once stopped. The stamp comes first, so a file that changes meanwhile is read again next time."""
        stamp = item.stamp() if self._stamps else ""
        try:
            record = self._record(item)
        except Cancelled:
            return None
        except OutOfService:
            raise
        except Exception as error:
            record = Record(item.id, error=_sentence(error, item))
        return Result(replace(record, path=item.path, page=item.page), stamp)

    def _record(self, item: Item) -> Record:
        first, below = self._answer(item), self._task.reread_below
        assert first
        if below is None or not first.is_below(below):
            return first
        try:
            second = self._answer(item, more_tokens_than=first.image_tokens)
        except RequestError as error:
            return replace(first, notices=[*first.notices, f"It could not be read again. {_sentence(error, item)}"])
        if second is None:
            return first
        spent = first.image_tokens + second.image_tokens
        if second.json is None:
            notice = "It was read again, but that reply was cut off, so the first stands."
            return replace(first, image_tokens=spent, notices=[*first.notices, notice])
        notice = (
            f"It was read again with {second.image_tokens:,} image tokens, since with {first.image_tokens:,} "
            f"a field's confidence was {first.least_confidence:.2f}."
        )
        return replace(second, image_tokens=spent, notices=[*second.notices, notice], reread=True)

    def _answer(self, item: Item, more_tokens_than: int | None = None) -> Record | None:
        """A full queue is waited for. A failed step ends all its requests, guilty or not, so each gets a second try."""
        failed_before = False
        while not self._stopped.is_set():
            try:
                return self._ask(item, more_tokens_than)
            except Overloaded:
                self._stopped.wait(_RETRY_SECONDS)
            except EngineError:
                if failed_before:
                    raise
                failed_before = True
        raise Cancelled

    def _ask(self, item: Item, more_tokens_than: int | None) -> Record | None:
        """With `more_tokens_than`: at the engine's highest resolution, or None if that shows no more."""
        engine = self._engine

        def prepare() -> tuple[Prompt, Sampling, list[str]]:
            question = item.question(self._task)
            asked, drawn = _sorted(question.settings)
            if more_tokens_than is not None:
                asked.pop("max_pixels", None)
            sampling, notices = engine.sampling(drawn), self._on_the_model(question)
            return engine.prepare(question.messages, lease=lease, **asked), sampling, notices

        with engine.host_memory.lease() as lease, self._stoppable(lease.cancel):
            prompt, sampling, notices = self._read_ahead.run(prepare, lease)
            if more_tokens_than is not None and prompt.image_tokens <= more_tokens_than:
                return None
            with engine.submit(prompt, sampling, streamed=False) as stream, self._stoppable(stream.close):
                reply = next(piece.reply for piece in stream if piece.reply)
        if reply.finish_reason == "cancelled":
            raise Cancelled
        return self._from_reply(item, reply, notices)

    def _on_the_model(self, question: Question) -> list[str]:
        name = self._engine.info.model.name
        return (
            [] if question.model in (None, name) else [f"The request names {question.model!r:.100}; {name} answered."]
        )

    def _from_reply(self, item: Item, reply: Reply, notices: list[str]) -> Record:
        return Record(
            id=item.id,
            text=reply.text,
            json=None if reply.parsed is None else json.loads(reply.text),  # plain data, also for a pydantic class
            confidence=reply.confidence,
            finish_reason=reply.finish_reason,
            image_tokens=reply.image_tokens,
            notices=[*reply.notices, *notices],
            reasoning=reply.reasoning or None,
            tool_calls=reply.message.get("tool_calls") or None,
            boxes=[asdict(box) | {"box": list(box.box)} for box in reply.boxes] or None,
            logprobs=list(map(self._logprob, reply.logprobs)) or None,
        )

    def _logprob(self, entry: TokenLogprob) -> dict[str, Any]:
        def one(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self._engine.tokenizer.spelling(token), "logprob": max(logprob, -9999.0)}  # OpenAI's floor

        return one(entry.token_id, entry.logprob) | {"top_logprobs": [one(*pair) for pair in entry.top]}

    @contextmanager
    def _stoppable(self, cancel: Callable[[], None]) -> Iterator[None]:
        self._on_stop.add(cancel)
        try:
            if self._stopped.is_set():
                cancel()
            yield
        finally:
            self._on_stop.discard(cancel)


def default_concurrency(options: Options, on_gpu: bool) -> int:
    """A full batch, and the next one ready. A CPU gains nothing from so many, and would take minutes to finish one."""
    most = options.max_batch_size + min(options.max_batch_size, options.max_queue)
    return most if on_gpu else min(most, _MOST_ON_A_CPU)


def _with_first_pixels(task: Task, engine: Engine) -> Task:
    most, vision = engine.info.max_pixels, engine.info.model.vision
    if task.reread_below is None:
        return task
    if not (most and vision):
        raise RequestError("reread_below does not apply: this model takes no pictures.", "reread_below")
    first = task.settings.get("max_pixels") or max(
        min(most // _FIRST_SHARE, _MOST_FIRST_PIXELS), vision.smallest_view_pixels
    )
    if isinstance(first, int) and first >= most:
        message = f"A second reading would show no more: the first has {first:,} pixels, and the engine takes {most:,}."
        raise RequestError(f"{message} Lower max_pixels.", "reread_below")
    return replace(task, settings={**task.settings, "max_pixels": first})


def _sorted(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Into the keywords of `prepare` and those of `sampling`."""
    drawn = dict(settings)
    return {name: drawn.pop(name) for name in PREPARE_KEYWORDS if name in drawn}, drawn


def _sentence(error: Exception, item: Item) -> str:
    if isinstance(error, MediaError) and isinstance(item, FileItem):
        return f"The file {error.phrase}"
    if isinstance(error, VergenceError):
        return str(error)
    log.debug("%s failed", item.id, exc_info=error)
    return f"It failed unexpectedly ({type(error).__name__}: {one_line(error)})."
