"""The scheduler's account of which encoded items the workers hold. `worker.encoder` has the rows."""

import math
from collections import OrderedDict

from ..inputs.prompt import Item
from .protocol import EncoderWork


class EncoderCache:
    """A large item is encoded in slices, one a step, so that other replies flow meanwhile."""

    def __init__(self, capacity: int, tokens_a_step: int, slice_tokens: int) -> None:
        self.capacity, self.tokens_a_step, self.slice_tokens = capacity, tokens_a_step, slice_tokens
        self.rows = 0
        self._held: OrderedDict[str, int] = OrderedDict()  # least recently used first
        self._dropped: list[str] = []
        self._unfinished: str | None = None  # a held item that has slices to go
        self._slices_done = 0
        self.begin_step()

    def begin_step(self) -> EncoderWork:
        self._in_use: dict[str, int] = {}
        self._spent, self._passing = 0, False
        return EncoderWork()

    def let_short_ones_pass(self) -> None:
        """Those that pass a long prompt get an allowance of their own, but may not take the slices over."""
        self._spent, self._passing = 0, True

    def provide(self, item: Item, work: EncoderWork) -> bool:
        """Sees to it that the step can read `item`. False if it must wait for a later step."""
        if item.key not in self._held and not self._start(item, work):
            return False
        self._in_use[item.key] = item.tokens
        self._held.move_to_end(item.key)
        if item.key == self._unfinished and not work.slice_until:
            self._slices_done += 1
            self._spent += self.tokens_a_step
            work.slice_until = min(1.0, self._slices_done / self._slices(item))
            if work.slice_until == 1:
                self._unfinished = None
        return item.key != self._unfinished

    def drop(self, key: str) -> None:
        """The workers learn of it when they next need room."""
        if key in self._held:
            self.rows -= self._held.pop(key)
            self._dropped.append(key)
        if key == self._unfinished:
            self._unfinished = None

    def _start(self, item: Item, work: EncoderWork) -> bool:
        sliced = self._slices(item) > 1
        busy = self._spent and (sliced or self._spent + item.tokens > self.tokens_a_step)
        if busy or (sliced and self._passing) or sum(self._in_use.values()) + item.tokens > self.capacity:
            return False
        if sliced and self._unfinished:  # its request was first in line, so it has ended or been preempted
            self.drop(self._unfinished)
        while self.rows + item.tokens > self.capacity:
            self.drop(next(iter(self._held)))
        work.forget += self._dropped
        self._dropped.clear()
        self._held[item.key] = item.tokens
        self.rows += item.tokens
        if sliced:
            work.sliced, self._unfinished, self._slices_done = item, item.key, 0
        else:
            work.items.append(item)
            self._spent += item.tokens
        return True

    def _slices(self, item: Item) -> int:
        """Attention's time grows with the square of the tokens. A recording of stages lasts for one step."""
        return 1 if item.record else math.ceil((item.tokens / self.slice_tokens) ** 2)
