"""One visitor's tuning, on the engine that serves everyone."""

import asyncio
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from vergence import BatchProgress, Engine, Options, RequestError, Tuning, tune

from ...host import Host, for_another_model
from ..batch.reading import Order, by_id, items_at_once
from ..controls import ImageTokens, Numbers
from ..files import KEPT_SECONDS, File
from ..jobs import Job, on_thread
from ..shared import Shared
from ..visitors import Visitor

RELOADING = ("model", "dtype", "vision_dtype", "quantization")
MOST_ITEMS = 500
_HALVINGS = 3  # of the slider's tokens, where none are named


class Tries(BaseModel):
    tokens: str = ""  # as typed
    model: str = ""
    dtype: list[str] = []
    vision_dtype: list[str] = []
    quantization: list[str] = []


class TuneOrder(Order):
    tries: Tries = Tries()
    expected: File | None = None


class TuneJob(Job):
    """Making one refuses what is wrong with the form."""

    kept_seconds, is_live = KEPT_SECONDS, False

    def __init__(self, shared: Shared, visitor: Visitor, order: TuneOrder, turns: asyncio.Semaphore) -> None:
        super().__init__()
        self._shared, self._visitor, self._turns, self._host = shared, visitor, turns, shared.host
        self.order, self.files, engine = order, by_id(order.files), shared.host.engine
        numbers, info = Numbers(engine, order.numbers), engine.info
        self.baseline = replace(
            info.options,
            model=info.model.name,
            dtype=info.dtype,
            vision_dtype=info.vision_dtype,
            min_pixels=None,
            max_pixels=numbers.pixels().get("max_pixels"),
        )
        self._tries = self._reloading_tries()
        if isinstance(control := numbers.controls.get("most_tokens"), ImageTokens):
            self._tries["max_pixels"] = list(map(control.pixels, _tokens(order.tries.tokens, control, numbers)))
        self.runs = math.prod(len({getattr(self.baseline, name), *values}) for name, values in self._tries.items())
        if self.runs == 1:
            raise RequestError("There is nothing to try. Raise “Most tokens for an image”, or name other settings.")
        self._settings = {"max_tokens": numbers["max_tokens"], "concurrency": items_at_once(engine)}
        self._settings |= order.thinking(info.model)
        self._earlier, self._generation, self._run = info.options, shared.host.generation, 0
        self.status, self.share = "Waiting for other visitors' jobs" if turns.locked() else "Starting", 0.0
        self.found: Tuning | None = None

    async def run(self) -> None:
        async with self._turns:
            self.interrupt = lambda: None  # the thread looks after each item
            await on_thread(self._tune)

    def _reloading_tries(self) -> dict[str, list[Any]]:
        model = self.order.tries.model.strip()
        asked = self.order.tries.model_dump() | {"model": [model] * bool(model)}
        tries = {name: asked[name] for name in RELOADING if asked[name]}
        if tries and (self._host.fixed or not self._visitor.is_operator):
            raise RequestError(self._host.fixed or "Settings that reload the engine are the operator's.")
        for name in RELOADING[1:]:
            for value in asked[name]:
                if why_not := self._host.engine.estimate.why_not(**{name: value}):
                    raise RequestError(f"{value} cannot be tried. {why_not}")
        return tries

    def _tune(self) -> None:
        order, files = self.order, self._shared.files
        expected = files.path(self._visitor, order.expected) if order.expected else None
        try:
            self.found = tune(
                self.baseline,
                {id: files.path(self._visitor, file) for id, file in self.files.items()},
                prompt=order.prompt,
                tries=self._tries,
                schema=order.format.read(),
                expected=expected,
                pages=order.pages.strip() or None,
                borrow=self._engine_with,
                watch=self._watch,
                **self._settings,
            )
        except RequestError as error:
            words = str(error).replace(str(expected), order.expected.name) if order.expected else str(error)
            raise RequestError(words) from None
        finally:
            self._restore()

    def _restore(self) -> None:
        """Unless the operator has chosen another engine meanwhile."""
        host = self._host
        if other := host.reloading:  # which may yet be cancelled
            other.ended.wait()
        if self._generation == host.generation and host.engine.info.options != self._earlier and not host.draining:
            self.status = "Loading the earlier settings again"
            if failure := _failure_of_loading(host, self._earlier):
                self.failure = f"The earlier settings did not load again. {failure}"

    @contextmanager
    def _engine_with(self, options: Options) -> Iterator[Engine]:
        self._check_engine()
        self.status = "Loading the next setting"
        try:
            serve(self._host, self._earlier, vars(options))
        finally:
            self._generation = self._host.generation
        with self._host.lease_on_thread() as engine:
            self._check_engine()
            self._run += 1
            self.status = f"Setting {self._run} of {self.runs}"
            yield engine

    def _watch(self, progress: BatchProgress) -> None:
        self._check_engine()
        if progress.total > MOST_ITEMS:
            raise RequestError(f"This tab tunes on {MOST_ITEMS} items at most. Choose a sample, or use vergence tune.")
        self.share = (self._run - 1 + progress.finished / progress.total) / self.runs

    def _check_engine(self) -> None:
        self.check()
        self._host.check_open()
        if self._host.reloading or self._generation != self._host.generation:
            raise RequestError("The operator has changed the engine, so the tuning cannot go on.")


def needs_reload(host: Host, options: Mapping[str, Any]) -> bool:
    info = host.engine.info
    present = zip(RELOADING, (info.model.name, info.dtype, info.vision_dtype, info.options.quantization), strict=True)
    return any(options.get(name) not in (None, value) for name, value in present)


def serve(host: Host, base: Options, options: Mapping[str, Any]) -> None:
    """Reloads the engine if it must, with `base` for all other options, and waits."""
    if not needs_reload(host, options):
        return
    wanted = replace(base, **{name: options[name] for name in RELOADING})
    if wanted.model != (base.model or host.first_model):
        wanted = for_another_model(wanted)
    if failure := _failure_of_loading(host, wanted):
        raise RequestError(failure)


def _failure_of_loading(host: Host, options: Options) -> str:
    (reload := host.reload_as(options)).ended.wait()
    return reload.failure


def _tokens(typed: str, control: ImageTokens, numbers: Numbers) -> list[int]:
    words = typed.replace(",", " ").split() or [str(numbers["most_tokens"] >> n + 1) for n in range(_HALVINGS)]
    try:
        return list(map(control.read, words))
    except ValueError:
        raise RequestError(f"The tokens to try must be whole numbers, such as 64 256, not “{typed:.40}”.") from None
