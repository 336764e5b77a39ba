"""The workers as the engine's loop sees them, and the crew of one that runs on the loop's own thread."""

import gc
from collections import deque
from typing import Protocol

import torch

from ..models.collectives import Collectives
from ..worker.hardware import inspect_device
from ..worker.worker import Launched, Progress, Worker
from .protocol import Hardware, Loaded, Outcome, Reset, Setup, Step


class Crew(Protocol):
    def gather(self) -> list[Hardware]:
        """Starts the workers, and says what each one's device offers."""

    def load(self, setup: Setup, progress: Progress) -> list[Loaded]: ...

    def launch(self, step: Step) -> None:
        """Queues a step. Steps run in order."""

    def ready(self) -> bool:
        """Whether the oldest step has ended, or would gain nothing from another being queued behind it."""

    def collect(self) -> Outcome:
        """Waits for the oldest step."""

    def check(self) -> None:
        """Raises if a worker has failed while idle."""

    def reset(self, order: Reset) -> None:
        """Drops the steps in flight and all cached state. After a failure it makes the crew whole again."""

    def interrupt(self) -> None:
        """From another thread: stop waiting for the workers, for good."""

    def close(self) -> None: ...


class LocalCrew:
    def __init__(self, device_type: str) -> None:
        on_gpu = device_type == "cuda"
        self._device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        self._in_flight: deque[Launched] = deque()
        self._capped = False

    def gather(self) -> list[Hardware]:
        return [inspect_device(self._device)]

    def load(self, setup: Setup, progress: Progress) -> list[Loaded]:
        self._capped = self._device.type == "cuda" and setup.memory_cap is not None
        self.worker = Worker(setup, self._device, Collectives(), progress)
        return [self.worker.report()]

    def launch(self, step: Step) -> None:
        self._in_flight.append(self.worker.launch(step))

    def ready(self) -> bool:
        return self._in_flight[0].ready()

    def collect(self) -> Outcome:
        return self._in_flight.popleft().outcome()

    def check(self) -> None:
        """A thread cannot fail unnoticed."""

    def reset(self, order: Reset) -> None:
        self._in_flight.clear()
        self.worker.reset(order)

    def interrupt(self) -> None:
        """A step on this thread runs to its end."""

    def close(self) -> None:
        self._in_flight.clear()
        vars(self).pop("worker", None)
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        if self._capped:
            torch.cuda.set_per_process_memory_fraction(1.0, self._device)
