"""One way to get one figure, and the rule by which every side repeats it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

WARM_UP_TOKENS = 8  # of each reply, where a whole run would be long
_MOST_RUNS = 9


@dataclass(frozen=True)
class Trial:
    run: Callable[[], float]
    warm_up: Callable[[], object] | None = None  # by default, a whole run
    exact: bool = False  # not a time, so one run tells all

    def figures(self, repeats: int | None, seconds: float) -> Iterator[float]:
        """Without `repeats`, runs follow each other until they have taken `seconds`."""
        if self.exact:
            yield self.run()
            return
        (self.warm_up or self.run)()
        for _ in range(repeats or _MOST_RUNS):
            began = time.monotonic()
            figure = self.run()
            seconds -= time.monotonic() - began
            yield figure
            if not repeats and seconds <= 0:
                return
