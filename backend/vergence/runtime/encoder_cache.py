"""The scheduler's account of which encoded views the workers hold. `worker.encoder` has the rows."""

from collections import OrderedDict

from .protocol import Item, Step


class EncoderCache:
    def __init__(self, capacity: int, tokens_a_step: int) -> None:
        self.capacity, self.tokens_a_step = capacity, tokens_a_step
        self.rows = 0
        self._held: OrderedDict[str, int] = OrderedDict()  # least recently used first
        self._in_use: dict[str, int] = {}  # by the step being planned
        self._dropped: list[str] = []

    def begin(self) -> None:
        self._in_use.clear()

    def provide(self, view: Item, step: Step) -> bool:
        """Sees to it that `step` can read `view`. False if the view must wait for a later step."""
        if view.key not in self._held:
            busy = step.encode and sum(other.tokens for other in step.encode) + view.tokens > self.tokens_a_step
            if busy or sum(self._in_use.values()) + view.tokens > self.capacity:
                return False
            while self.rows + view.tokens > self.capacity:
                self.drop(next(iter(self._held)))
            step.forget += self._dropped
            self._dropped.clear()
            step.encode.append(view)
            self.rows += view.tokens
        self._held[view.key] = self._in_use[view.key] = view.tokens
        self._held.move_to_end(view.key)
        return True

    def drop(self, key: str) -> None:
        """The workers learn of it when they next need room."""
        if key in self._held:
            self.rows -= self._held.pop(key)
            self._dropped.append(key)
