"""Waiting for a lock in a way that a request's cancellation ends."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from .host_memory import Lease

_POLL_SECONDS = 0.1


@contextmanager
def taking_turn(turns: threading.Semaphore, lease: Lease) -> Iterator[None]:
    while not turns.acquire(timeout=_POLL_SECONDS):
        lease.check()
    try:
        yield
    finally:
        turns.release()
