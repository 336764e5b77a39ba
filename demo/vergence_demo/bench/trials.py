"""One way to get one figure, and the rule by which every side repeats it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

_MOST_RUNS = 9


@dataclass(frozen=True)
class Trial:
    run: Callable[[], float]
    warm_up: Callable[[], object] | None = None  # by default, a whole run
    exact: bool = False  # not a time, so one run tells all

    def figures(self, repeats: int | None, seconds: float) -> list[float]:
        """Without `repeats`, runs follow each other until `seconds` have passed."""
        if self.exact:
            return [self.run()]
        (self.warm_up or self.run)()
        if repeats:
            return [self.run() for _ in range(repeats)]
        deadline, figures = time.monotonic() + seconds, [self.run()]
        while len(figures) < _MOST_RUNS and time.monotonic() < deadline:
            figures.append(self.run())
        return figures
