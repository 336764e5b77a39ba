"""Prepares items a little ahead of the engine, on as few threads as keep it fed.

Files that are decoded in a burst take the GIL and the kernel's page tables from the engine's thread, which leaves the
GPU idle. And chat would wait behind them all.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from .. import machine
from ..engine import Engine
from ..inputs.host_memory import Lease

T = TypeVar("T")

_STAGGER_SECONDS = 0.005


class ReadAhead:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._most = engine, max(2, machine.cpus() - 2)
        self._threads = ThreadPoolExecutor(self._most, "vergence-read-ahead")
        self._under_way: set[Future[Any]] = set()
        self._turn = threading.Lock()

    def run(self, prepare: Callable[[], T], lease: Lease) -> T:
        """Waits until the engine's queue is short. Only slow files are thus prepared many at once."""
        with self._turn:
            while self._engine.stats().waiting + len(self._under_way) >= self._most:
                lease.check()
                time.sleep(_STAGGER_SECONDS)
            lease.check()
            wait(list(self._under_way), _STAGGER_SECONDS)
            self._under_way.add(prepared := self._threads.submit(prepare))
            prepared.add_done_callback(self._under_way.discard)
        return prepared.result()
