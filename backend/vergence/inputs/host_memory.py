"""The one budget for the host's memory, on which every stage of a request draws before it allocates.

A request holds a `Lease`. What it *keeps* (its body, its prepared pixels) it may still hold when it next has to wait.
*Scratch* (a decoder's buffers) is never held while waiting. Three rules decide whose turn it is:

1. A request leaves as much free as it holds, up to an eighth of the budget. So smaller ones always find room.
2. Requests are served in order, but a later one may pass the first in line, within what that one will not need.
3. Requests that may wait again keep a quarter of the budget between them, not counting the one that keeps most.
   So the rest is there for them to finish with.

If those that wait block each other all the same, the one that keeps most is refused.
"""

import asyncio
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..errors import Cancelled, HostMemoryExceeded, Overloaded, VergenceError
from ..limits import MIB, in_units
from . import allocator

_HEADROOM_SHARE, _UNSETTLED_SHARE = 1 / 8, 1 / 4
_CACHE_SHARE, _MOST_CACHE_BYTES = 1 / 16, 192 * MIB
_LARGE, _BUSY = 32 * MIB, 128 * MIB  # for one request, and for all: from here on, freed memory goes back at once


class StartAgain(Exception):
    """A file is not as its header said. Its reader has adjusted, and may need more memory for the next attempt."""


@dataclass(eq=False)
class _Claim:
    lease: "Lease"
    kept: int
    scratch: int
    granted: Future[None] = field(default_factory=Future)
    passed_by: set["Lease"] = field(default_factory=set)

    @property
    def size(self) -> int:
        return self.kept + self.scratch


class HostMemory:
    """`size` bytes of RAM for all requests together, of which `used` are taken. Safe from several threads."""

    def __init__(self, size: int) -> None:
        self.size, self.used = size, 0
        self.cache_bytes = min(int(_CACHE_SHARE * size), _MOST_CACHE_BYTES)  # set aside for recently prepared media
        self._room = size - self.cache_bytes
        self._most_headroom = int(_HEADROOM_SHARE * self._room)
        self._most_unsettled = int(_UNSETTLED_SHARE * self._room)
        self.most_for_one = self._room - self._most_headroom
        self._unsettled: set[Lease] = set()
        self._queue: list[_Claim] = []
        self._lock = threading.Lock()
        self._served_large = False  # since it was last idle

    @property
    def waiting(self) -> int:
        """How many requests wait for memory."""
        return len(self._queue)

    def lease(self) -> "Lease":
        return Lease(self)

    def _take_at_once(self, lease: "Lease", kept: int, scratch: int) -> bool:
        """Only if nobody waits. Like all below, it needs the lock."""
        idle = 2 * (self.used + kept + scratch) <= self._most_unsettled  # then no rule can object
        if self._queue or not (idle or self._fits(_Claim(lease, kept, scratch), self.used, self._unsettled)):
            return False
        self._grant(lease, kept, scratch)
        return True

    def _serve(self) -> None:
        """Grants what the rules allow, after any change."""
        while self._queue:
            waiters = {claim.lease for claim in self._queue}
            stuck = sum(lease.kept for lease in waiters)  # all else comes back without a further grant
            first, spare = None, 0
            for claim in list(self._queue):
                if first and self._cost_of_passing(claim, first) > spare:
                    continue
                if self._fits(claim, self.used, self._unsettled):
                    if first:
                        first.passed_by.add(claim.lease)
                    self._grant(claim.lease, claim.kept, claim.scratch)
                    self._answer(claim)
                    break
                if not first and self._fits(claim, stuck, waiters):
                    claim.passed_by = {lease for lease in claim.passed_by if lease.held}
                    first, spare = claim, self._room - stuck - claim.size - sum(one.held for one in claim.passed_by)
            else:
                if first or any(lease.held > lease.kept for lease in waiters):
                    return
                largest = max(reversed(self._queue), key=lambda claim: claim.lease.kept)
                self._answer(largest, Overloaded("Large requests have filled --host-memory. Try again shortly."))

    def _fits(self, claim: _Claim, used: int, unsettled: Collection["Lease"]) -> bool:
        lease = claim.lease
        # Those that passed it took the headroom that it would have left for them.
        headroom = self._headroom(lease.held + claim.size) - sum(one.held for one in claim.passed_by)
        if used + claim.size + max(headroom, 0) > self._room:
            return False
        others, own = [other.kept for other in unsettled if other is not lease], lease.kept + claim.kept
        if not claim.kept or lease.kept >= (largest := max(others, default=0)):
            return True
        return sum(others) + own - max(largest, own) + min(own, self._most_unsettled // 4) <= self._most_unsettled

    def _cost_of_passing(self, claim: _Claim, first: _Claim) -> int:
        total = claim.lease.held + claim.size
        return (claim.size if claim.lease in first.passed_by else total) + self._headroom(total)

    def _headroom(self, held: int) -> int:
        return min(held, self._most_headroom)

    def _grant(self, lease: "Lease", kept: int, scratch: int) -> None:
        self._count(lease, kept, scratch)
        self._unsettled.add(lease)
        if self._is_large(lease):
            allocator.return_eagerly(lease)

    def _is_large(self, lease: "Lease") -> bool:
        return lease.held >= _LARGE or self.used >= _BUSY

    def _count(self, lease: "Lease", kept: int, scratch: int) -> None:
        lease.kept += kept
        lease.held += kept + scratch
        self.used += kept + scratch
        self._served_large |= self._is_large(lease)

    def _tidy_if_idle(self) -> None:
        """The model's steps and a long reply leave holes too, well after the request was prepared."""
        if self._served_large and not self.used:
            self._served_large = False
            allocator.return_eagerly(self)
            allocator.relax(self)

    def _answer(self, claim: _Claim, error: VergenceError | None = None) -> None:
        self._queue.remove(claim)
        if error:
            claim.granted.set_exception(error)
        else:
            claim.granted.set_result(None)


class Lease:
    """One request's part of the budget, and its means of cancellation. Closing it gives everything back.

    Waiting raises `Cancelled` after `cancel`, `HostMemoryExceeded` if the request could not fit even alone, and
    `Overloaded` if the wait could never end. One thread waits on a lease at a time.
    """

    def __init__(self, memory: HostMemory) -> None:
        self.memory = memory
        self.kept = self.held = 0  # `held` includes scratch
        self._ended: tuple[type[VergenceError], str] | None = None
        self._closed = False

    def reserve(self, size: int) -> None:
        """Waits until `size` more bytes may be allocated, and keeps them until `release` or `close`."""
        self._wait(size, 0)

    async def areserve(self, size: int) -> None:
        """`reserve` for a coroutine. If its task is cancelled while it waits, so is the lease."""
        if granted := self._claim(size, 0):
            try:
                await asyncio.wrap_future(granted)
            except asyncio.CancelledError:
                self.cancel()
                raise

    @contextmanager
    def scratch(self, size: int, keep: int = 0) -> Iterator[None]:
        """Waits for `size` bytes for a job that reserves nothing itself, and for `keep` more, which stay reserved."""
        self._wait(keep, size)
        try:
            yield
        finally:
            self._return_scratch(size)

    @contextmanager
    def scratch_if_free(self, size: int, keep: int = 0) -> Iterator[bool]:
        """`scratch` for a further thread of the request. It does not wait, but yields whether it got the bytes."""
        with self.memory._lock:
            taken = not self._ended and self.memory._take_at_once(self, keep, size)
        try:
            yield taken
        finally:
            if taken:
                self._return_scratch(size)

    def charge(self, size: int) -> None:
        """Counts bytes that exist already, such as an unread reply's. It never waits; other requests then do."""
        with self.memory._lock:
            if not self._closed:
                self.memory._count(self, size, 0)

    def release(self, size: int) -> None:
        with self.memory._lock:
            self.memory._count(self, -min(size, self.kept), 0)
            self.memory._serve()

    def settle(self, kept: int | None = None) -> None:
        """Says that the request will not wait again, which lets others start; and perhaps all that it really keeps."""
        with self.memory._lock:
            if kept is not None:
                self.memory._count(self, (0 if self._closed else kept) - self.kept, 0)
            self.memory._unsettled.discard(self)
            self.memory._serve()
        allocator.relax(self)

    def cancel(self, error: type[VergenceError] = Cancelled, message: str = "The request was cancelled.") -> None:
        """Ends the request's waiting at once, and its preparation within one item. Safe from any thread."""
        with self.memory._lock:
            self._ended = self._ended or (error, message)
            for claim in [claim for claim in self.memory._queue if claim.lease is self]:
                self.memory._answer(claim, error(message))
            self.memory._serve()

    def check(self) -> None:
        """Raises if the request was cancelled."""
        if self._ended:
            raise self._ended[0](self._ended[1])

    def close(self) -> None:
        self._closed = True
        self.cancel()
        self.settle(0)
        with self.memory._lock:
            self.memory._tidy_if_idle()

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait(self, kept: int, scratch: int) -> None:
        if granted := self._claim(kept, scratch):
            try:
                granted.result()
            except KeyboardInterrupt:
                self.cancel()
                if not granted.exception():
                    self._return_scratch(scratch)
                raise

    def _claim(self, kept: int, scratch: int) -> Future[None] | None:
        """None if it was granted at once."""
        memory = self.memory
        with memory._lock:
            self.check()
            if (needed := self.kept + kept + scratch) > memory.most_for_one:
                raise HostMemoryExceeded(
                    f"The request needs {in_units(needed)} of the host's memory, and --host-memory "
                    f"{in_units(memory.size)} lets one have {in_units(memory.most_for_one)}. "
                    "Send less, or raise --host-memory.",
                    needed=needed,
                    limit=memory.most_for_one,
                )
            if memory._take_at_once(self, kept, scratch):
                return None
            claim = _Claim(self, kept, scratch)
            claim.granted.set_running_or_notify_cancel()  # so that only the queue can end it
            memory._queue.append(claim)
            memory._serve()
        return claim.granted

    def _return_scratch(self, size: int) -> None:
        if size >= _LARGE:
            allocator.trim()  # before the next request is told that this memory is free
        with self.memory._lock:
            self.memory._count(self, 0, -size)
            self.memory._serve()


def unlimited() -> Lease:
    """For work that belongs to no request."""
    return HostMemory(2**62).lease()
