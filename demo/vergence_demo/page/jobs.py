"""Work that outlasts the request that started it: a reply, a batch, a comparison, a checkpoint's check or copy."""

import asyncio
import logging
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from typing import ClassVar, TypeVar

from vergence import Cancelled, VergenceError

log = logging.getLogger("vergence")

_WATCH_SECONDS = 0.5
Result = TypeVar("Result")
Kind = TypeVar("Kind", bound="Job")


class Job(ABC):
    patience: ClassVar[float] = float("inf")  # it is stopped when no page has asked for its news for so many seconds
    kept_seconds: ClassVar[float] = 3600  # after it has ended
    is_live: ClassVar[bool] = True  # its page polls as fast as it changes

    def __init__(self) -> None:
        self.stopped = threading.Event()
        self.was_abandoned = self.has_ended = False
        self.failure = ""  # any exception's, as a sentence
        self.followed_at = time.monotonic()
        # How `stop` ends the present stage. At first it cancels `run`, which must replace it before starting a thread.
        self.interrupt: Callable[[], object] = lambda: None

    @abstractmethod
    async def run(self) -> None: ...

    def stop(self) -> None:
        """On the event loop."""
        self.stopped.set()
        self.interrupt()

    def check(self) -> None:
        if self.stopped.is_set():
            raise Cancelled("It was stopped.")

    async def supervise(self) -> None:
        task = asyncio.create_task(self.run())
        self.interrupt = task.cancel
        while not (await asyncio.wait([task], timeout=_WATCH_SECONDS))[0]:
            if time.monotonic() - self.followed_at > self.patience and not self.stopped.is_set():
                self.was_abandoned = True
                self.stop()
        if not task.cancelled() and (error := task.exception()) and not self.stopped.is_set():
            self.failure = cause_of(error)
        self.has_ended, self.interrupt = True, lambda: None  # which lets go of the engine


class Jobs:
    """Each belongs to an owner, and no other can name it."""

    def __init__(self) -> None:
        self._jobs: dict[tuple[str, str], Job] = {}
        self._tasks: set[asyncio.Task[None]] = set()  # the event loop holds them only weakly

    def start(self, owner: str, name: str, job: Job) -> None:
        """Once for a name, so that a request may be repeated."""

        async def keep() -> None:
            await job.supervise()
            asyncio.get_running_loop().call_later(job.kept_seconds, self._expire, owner, name, weakref.ref(job))

        if self._jobs.setdefault((owner, name), job) is job:
            self._tasks.add(task := asyncio.create_task(keep()))
            task.add_done_callback(self._tasks.discard)

    def follow(self, owner: str, name: str, kind: type[Kind]) -> Kind | None:
        if not isinstance(job := self._jobs.get((owner, name)), kind):
            return None
        job.followed_at = time.monotonic()
        return job

    def of(self, owner: str, kind: type[Kind]) -> dict[str, Kind]:
        """By name, oldest first."""
        return {
            name: job for (whose, name), job in self._jobs.copy().items() if whose == owner and isinstance(job, kind)
        }

    def is_busy(self, owner: str) -> bool:
        return any(job.is_live and not job.has_ended for job in self.of(owner, Job).values())  # type: ignore[type-abstract]

    def stop(self, owner: str, name: str) -> None:
        if job := self._jobs.get((owner, name)):
            job.stop()

    def forget(self, owner: str, name: str) -> None:
        self._jobs.pop((owner, name), None)

    def _expire(self, owner: str, name: str, ended: weakref.ref[Job]) -> None:
        if self._jobs.get((owner, name)) is ended():  # another may have taken its name
            self.forget(owner, name)


async def on_thread(work: Callable[[], Result]) -> Result:
    """A thread of its own: work that waits for memory then keeps no other from a pool, nor the server from exiting."""
    outcome: Future[Result] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="vergence-page", daemon=True).start()
    return await asyncio.wrap_future(outcome)


def cause_of(error: BaseException) -> str:
    if isinstance(error, VergenceError):
        return str(error)
    log.error("The page's work failed", exc_info=error)
    return f"It failed with {type(error).__name__}: {str(error).strip():.300}"
