"""Makes an engine on a CPU take the ways that it takes on a GPU."""

import random

import pytest
import torch

from support.accuracy import ON_GPU
from vergence.worker.graphs import StepGraphs


class Late:
    """An executor whose steps are ready only now and then. It counts those that were launched behind another."""

    def __init__(self, executor, readiness):
        self._executor, self._readiness, self._chance = executor, readiness, random.Random(0)
        self._in_flight = self.overlapped = 0

    def __getattr__(self, name):
        return getattr(self._executor, name)

    def launch(self, step):
        self.overlapped += self._in_flight > 0
        self._in_flight += 1
        self._executor.launch(step)

    @property
    def overlaps(self):
        return self._chance.random() >= self._readiness

    def collect(self):
        self._in_flight -= 1
        return self._executor.collect()


def _capture(work):
    work()  # as a real capture does, on a step that is all padding
    return work


def with_graphs(engine):
    worker = engine._loop.executor.worker
    if not ON_GPU:
        if not worker.setup.c_kernels:
            pytest.skip("PyTorch's attention reads its lengths on the host")
        with torch.inference_mode():
            worker.graphs = StepGraphs(worker.decoder, worker.cache, worker.sampler, worker.setup, _capture)
    return engine
