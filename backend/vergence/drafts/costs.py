"""What checking drafts costs on this machine and model, learnt from the steps' own times."""

from collections.abc import Sequence
from typing import NamedTuple

_LEAST_GAIN = 1.05
_USUAL_DRAFT = 8  # tokens, at which an error is laid to both parts of the cost alike
_LEARNING, _FORGETTING = 0.15, 0.002  # without the second, one slow spell would end drafting for good


class _Extra(NamedTuple):
    """What a step with drafts costs more, in units of a step without."""

    fixed: float
    row: float  # for each drafted token


class StepCosts:
    def __init__(self, overlaps: bool) -> None:
        """A step with drafts cannot be queued behind another, so a device that `overlaps` idles before it."""
        self._usual = _Extra(0.45, 0.008) if overlaps else _Extra(0.03, 0.06)
        self._seconds: dict[int, float] = {}  # this and the next by the number of requests
        self._extras: dict[int, _Extra] = {}

    def note(self, requests: int, drafted: int, seconds: float) -> None:
        """One step that only decoded. An outlier counts as twice the estimate, or as half."""
        plain, (fixed, row) = self._seconds.get(requests), self._extras.get(requests, self._usual)
        if not drafted:
            self._seconds[requests] = plain + _LEARNING * (min(seconds, 2 * plain) - plain) if plain else seconds
            fixed, row = (
                own + _FORGETTING * (usual - own) for own, usual in zip((fixed, row), self._usual, strict=True)
            )
        elif plain:
            estimate = fixed + row * drafted
            error, weight = min(max(seconds / plain - 1 - estimate, -estimate / 2), estimate), drafted / _USUAL_DRAFT
            change = _LEARNING * error / (1 + weight**2)  # normalised least mean squares
            fixed = max(fixed + change, self._usual.fixed / 4)
            row = max(row + change * weight / _USUAL_DRAFT, self._usual.row / 4)
        self._extras[requests] = _Extra(fixed, row)

    def worth_checking(self, requests: int, chances: Sequence[float]) -> int:
        """How many of these tokens, likeliest first, give the most tokens a second."""
        (fixed, row), tokens = self._extras.get(requests, self._usual), float(requests)
        best, best_gain = 0, _LEAST_GAIN
        for count, chance in enumerate(chances, 1):
            tokens += chance
            if (gain := tokens / requests / (1 + fixed + row * count)) > best_gain:
                best, best_gain = count, gain
        return best
