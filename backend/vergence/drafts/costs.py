"""What checking drafts costs on this machine and model, learnt from the steps' own times."""

from collections.abc import Sequence

_LEAST_GAIN = 1.05
_LEARNING, _FORGETTING = 0.15, 0.002  # without the second, one slow spell would end drafting for good


class StepCosts:
    """In units of a step without drafts: one with drafts costs a fixed part more, and a part for each drafted row."""

    def __init__(self, overlaps: bool) -> None:
        """A step with drafts cannot be queued behind another, so a device that `overlaps` idles before it."""
        self._fixed, self._usual_row = (0.25, 0.02) if overlaps else (0.03, 0.06)
        self._seconds: dict[int, float] = {}  # this and the next by the number of requests
        self._row: dict[int, float] = {}

    def note(self, requests: int, drafted: int, seconds: float) -> None:
        """One step that only decoded. An outlier counts as twice the estimate."""
        plain, row = self._seconds.get(requests), self._row.get(requests, self._usual_row)
        if not drafted:
            self._seconds[requests] = plain + _LEARNING * (min(seconds, 2 * plain) - plain) if plain else seconds
            self._row[requests] = row + _FORGETTING * (self._usual_row - row)
        elif plain:
            measured = (seconds / plain - 1 - self._fixed) / drafted
            self._row[requests] = row + _LEARNING * (min(max(measured, self._usual_row / 2), 2 * row) - row)

    def worth_checking(self, requests: int, chances: Sequence[float]) -> int:
        """How many of these tokens, likeliest first, give the most tokens a second."""
        row, tokens = self._row.get(requests, self._usual_row), float(requests)
        best, best_gain = 0, _LEAST_GAIN
        for count, chance in enumerate(chances, 1):
            tokens += chance
            if (gain := tokens / requests / (1 + self._fixed + row * count)) > best_gain:
                best, best_gain = count, gain
        return best
