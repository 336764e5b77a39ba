"""The scheduler's account of which encoded views the workers hold. `worker.encoder` has the rows."""

import math
from collections import OrderedDict

from ..inputs.prompt import Item, View
from .protocol import Step

_MOST_SLICES = 32  # a slice is whole blocks, and no tower has more


class EncoderCache:
    """A large view is encoded in slices, one a step, so that other replies flow meanwhile."""

    def __init__(self, capacity: int, tokens_a_step: int, slice_tokens: int) -> None:
        self.capacity, self.tokens_a_step, self.slice_tokens = capacity, tokens_a_step, slice_tokens
        self.rows = 0
        self._held: OrderedDict[str, int] = OrderedDict()  # least recently used first
        self._in_use: dict[str, int] = {}  # by the step being planned
        self._dropped: list[str] = []
        self._unfinished: str | None = None  # a held view that has slices to go
        self._slices_done = 0

    def begin(self) -> None:
        self._in_use.clear()

    def provide(self, view: Item, step: Step) -> bool:
        """Sees to it that `step` can read `view`. False if the view must wait for a later step."""
        if view.key not in self._held and not self._start(view, step):
            return False
        if view.key == self._unfinished:
            self._slices_done += 1
            step.encode_share = min(1.0, self._slices_done / self._slices(view))
            if step.encode_share < 1:
                return False
            self._unfinished = None
        self._in_use[view.key] = view.tokens
        self._held.move_to_end(view.key)
        return True

    def drop(self, key: str) -> None:
        """The workers learn of it when they next need room."""
        if key in self._held:
            self.rows -= self._held.pop(key)
            self._dropped.append(key)
        if key == self._unfinished:
            self._unfinished = None

    def _start(self, view: Item, step: Step) -> bool:
        sliced, sharing = self._slices(view) > 1, sum(other.tokens for other in step.encode)
        busy = step.encode_share and (sliced or not sharing or sharing + view.tokens > self.tokens_a_step)
        if busy or sum(self._in_use.values()) + view.tokens > self.capacity:
            return False
        if self._unfinished:  # no request overtakes one that waits for a view, so its own has ended
            self.drop(self._unfinished)
        while self.rows + view.tokens > self.capacity:
            self.drop(next(iter(self._held)))
        step.forget += self._dropped
        self._dropped.clear()
        step.encode.append(view)
        step.encode_share = 1.0
        self._held[view.key] = view.tokens
        self.rows += view.tokens
        if sliced:
            self._unfinished, self._slices_done = view.key, 0
        return True

    def _slices(self, view: Item) -> int:
        """Attention's time grows with the square of the tokens. A recording of stages lasts for one step."""
        if view.record or not isinstance(view, View):
            return 1
        return min(_MOST_SLICES, math.ceil((view.tokens / self.slice_tokens) ** 2))
