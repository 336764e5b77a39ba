"""Holds the engine that the page and the API share, and replaces it in place."""

import asyncio
import gc
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from vergence import Engine, Health, Options, OutOfService, Overloaded, SetupError, VergenceError
from vergence_ckpt import refuse_faults

log = logging.getLogger("vergence")

_POLL_SECONDS = 0.05
_CLOSING_SECONDS = 10
_STOPPING = "The server is stopping."


@dataclass
class Reload:
    """One replacement of the engine, for onlookers."""

    activity: str = "Reading the checkpoint"
    share: float | None = None
    failure: str = ""
    cancelled: bool = False
    ended: threading.Event = field(default_factory=threading.Event)

    def report(self, activity: str, share: float | None = None) -> None:
        if self.cancelled:
            raise SetupError("The change was cancelled.")
        self.activity, self.share = activity, share


class Host:
    """Whoever runs something on the engine takes a `lease`. `engine` may be read at any time, for its facts."""

    def __init__(self, engine: Engine, fixed: str = "") -> None:
        """`fixed`: why the engine cannot be replaced, if it cannot."""
        self.engine, self.flags, self.fixed = engine, engine.info.options, fixed
        self.first_model = engine.info.model.name
        self.generation = 0  # counts the engines
        self.observers: list[Callable[[Engine], None]] = []  # told of a new engine before it serves
        self.reloading: Reload | None = None
        self.paused = False  # new requests wait
        self.draining = False  # new requests are refused
        self.leases = self.waiting = 0
        self._why_empty: str | None = None  # set while no model is loaded
        self._changed = threading.Condition()

    def health(self) -> Health:
        trouble = _STOPPING if self.draining else "The model is being reloaded." if self.paused else self._why_empty
        return Health(trouble) if trouble else self.engine.health()

    def check_open(self) -> None:
        """Raises if `lease` would, however long it waited."""
        if self.draining:
            raise OutOfService(_STOPPING)
        if self._why_empty and not self.paused:
            raise OutOfService(self._why_empty)

    @asynccontextmanager
    async def lease(self) -> AsyncIterator[Engine]:
        """Waits for a reload to end, and then holds the next one off."""
        if self.waiting >= self.flags.max_queue:
            raise Overloaded("The model is being reloaded, and the queue is full. Try again shortly.")
        self.waiting += 1
        try:
            while not self._take_lease():
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self.waiting -= 1
        with self._leased() as engine:
            yield engine

    @contextmanager
    def lease_on_thread(self) -> Iterator[Engine]:
        while not self._take_lease():
            time.sleep(_POLL_SECONDS)
        with self._leased() as engine:
            yield engine

    def reload(self, **changes: Any) -> Reload:
        """Starts to replace the engine by one with these options changed."""
        return self._start_reload(lambda: self._options_with(changes))

    def reload_as(self, options: Options) -> Reload:
        return self._start_reload(lambda: options)

    def cancel_reload(self) -> None:
        if reload := self.reloading:
            reload.cancelled = True

    def drain(self) -> None:
        """New requests are refused, and open ones go on. Safe in a signal handler."""
        self.draining = True
        self.cancel_reload()

    def stop(self) -> None:
        """Ends open requests with an error that says why. It does not block."""
        self.drain()
        self.engine.close(wait=False)

    def close(self) -> None:
        self.stop()
        if reload := self.reloading:
            reload.ended.wait(_CLOSING_SECONDS)
        self.engine.close()

    def _start_reload(self, options: Callable[[], Options]) -> Reload:
        with self._changed:
            if self.fixed or self.reloading:
                raise SetupError(self.fixed or "Another change is under way. Wait for it to end.")
            self.reloading = reload = Reload()
        threading.Thread(target=self._run, args=(reload, options), name="vergence-reload", daemon=True).start()
        return reload

    def _take_lease(self) -> bool:
        with self._changed:
            self.check_open()
            self.leases += not self.paused
            return not self.paused

    @contextmanager
    def _leased(self) -> Iterator[Engine]:
        try:
            yield self.engine
        finally:
            with self._changed:
                self.leases -= 1
                self._changed.notify()

    def _run(self, reload: Reload, wanted: Callable[[], Options]) -> None:
        try:
            options = wanted()
            refuse_faults(options)
            Engine.inspect(options)  # most faults show here, while the old engine still serves
            self._pause(reload)
            self._replace(options, reload)
        except Exception as error:
            reload.failure = _cause(error)
            log.error("The reload failed. %s", reload.failure)
        finally:
            with self._changed:
                self.reloading, self.paused = None, False
            reload.ended.set()

    def _options_with(self, changes: dict[str, Any]) -> Options:
        """Another model starts from the server's flags, less those that cannot apply to it."""
        options = self.engine.info.options
        if not (name := changes.get("model")):
            return Options.parse(**vars(options) | changes)
        options = replace(
            self.flags, attention=options.attention, deterministic=options.deterministic, draft=options.draft
        )
        options = Options.parse(**vars(options) | changes)
        if name == self.first_model:
            return options
        options = replace(for_another_model(options), model_impl="auto", quantization="none")
        bare = Options(model=options.model, device=options.device)
        refuse_faults(bare)
        model = Engine.inspect(bare)
        length = options.max_model_len and min(options.max_model_len, model.context)
        dither = options.audio_dither if "audio" in model.takes else None
        options = replace(options, max_model_len=length, audio_dither=dither)
        return options if model.vision else replace(options, min_pixels=None, max_pixels=None, vision_dtype=None)

    def _pause(self, reload: Reload) -> None:
        with self._changed:
            self.paused = True
            while count := self.leases:
                reload.report(f"Waiting for {count} running request{'s' * (count > 1)} to end")
                self._changed.wait(_POLL_SECONDS)
        reload.report("Loading")

    def _replace(self, options: Options, reload: Reload) -> None:
        """The old engine goes first, since the device may not hold both."""
        earlier = self.engine.info.options
        gc.unfreeze()  # the server froze it with all else that start-up made
        self.engine.close()
        try:
            self._install(Engine.from_options(options, progress=reload.report))
            return
        except Exception as error:
            failure = _cause(error)  # as text, since the traceback would keep the half-loaded weights
        if self.draining:
            raise SetupError(failure)

        def report(activity: str, share: float | None = None) -> None:
            if self.draining:  # a cancel does not count here, as it would leave no model at all
                raise SetupError(_STOPPING)
            reload.activity, reload.share = activity, share

        report("Loading the earlier model again")
        try:
            self._install(Engine.from_options(earlier, progress=report))
        except Exception as error:
            self._why_empty = f"No model is loaded. {_cause(error)} Choose one on the page, or restart."
            failure += f" The earlier model did not load either. {_cause(error)}"
        raise SetupError(failure)

    def _install(self, engine: Engine) -> None:
        for observe in self.observers:
            observe(engine)
        self.engine, self.generation, self._why_empty = engine, self.generation + 1, None


def for_another_model(options: Options) -> Options:
    """Without those that were meant for one checkpoint."""
    return replace(options, revision=None, chat_template=None, random_weights=False, trust_remote_code=False)


def _cause(error: Exception) -> str:
    if isinstance(error, VergenceError):
        return str(error)
    log.error("Loading failed", exc_info=error)
    return f"Loading failed with {type(error).__name__}: {str(error).strip():.300}"
