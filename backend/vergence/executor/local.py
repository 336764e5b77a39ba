"""The executor for one rank, whose worker runs on the engine's own thread."""

import gc
from collections import deque

import torch

from ..hardware import fit_threads, inspect_device, use_device
from ..models.collectives import Collectives
from ..runtime.protocol import Hardware, Loaded, Masks, Progress, Reset, Setup, Step, StepOutput
from ..worker.worker import Launched, Worker


class LocalExecutor:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._in_flight: deque[Launched] = deque()
        self._capped = False

    def gather(self) -> list[Hardware]:
        use_device(self._device)
        fit_threads()
        return [inspect_device(self._device)]

    def load(self, setup: Setup, progress: Progress) -> list[Loaded]:
        self._capped = self._device.type == "cuda" and setup.memory_cap is not None
        self.worker = Worker(setup, self._device, Collectives(), progress)
        return [self.worker.report()]

    def launch(self, step: Step) -> None:
        self.worker.forward(step)

    def sample(self, masks: Masks) -> None:
        self._in_flight.append(self.worker.sample(masks))

    @property
    def overlaps(self) -> bool:
        return self._device.type != "cpu"

    def collect(self) -> StepOutput:
        return self._in_flight.popleft().output()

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
