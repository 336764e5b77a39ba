"""Chooses the drafts that a step checks, and gives each of their rows all that a request holds.

A row runs as if the draft before it were true, with a request slot, a recurrent state and a grammar of its own. The
request then goes on from the last row for which that held, so there is nothing to undo.
"""

from collections import Counter
from typing import Any

from ..drafts.costs import StepCosts
from .cache_manager import CacheManager
from .request import Draft, Request

_PROMISING = 0.5  # the tokens that a proposal should gain, or its request rests while others are asked


class DraftPlanner:
    def __init__(self, most_rows: int, overlaps: bool) -> None:
        """`most_rows` are those of a step with drafts."""
        self._most_rows, self.costs = most_rows, StepCosts(overlaps)

    def applies_to(self, requests: int) -> bool:
        """A larger batch keeps the device busy as it is, and pays nothing for drafts, not even a look."""
        return 0 < 2 * requests <= self._most_rows

    def choose(self, decoding: list[Request], cache: CacheManager) -> dict[Request, list[int]]:
        if not self.applies_to(len(decoding)) or any(request.probe for request in decoding):
            return {}
        room = min(self._most_rows - len(decoding), cache.room_for_drafts)
        offers, candidates = {}, list[tuple[float, Request]]()
        for request in decoding if room else ():
            if (drafter := request.drafter) and len(request.tokens) >= drafter.rests_until:
                tokens, chances = drafter.propose(request.tokens, request.current_matcher())
                # With a step in flight, this only tells whether to wait for it.
                wanted = slice(request.in_flight, request.most_tokens - len(request.tokens) - 1)
                offers[request] = tokens[wanted]
                candidates += [(chance, request) for chance in chances[wanted]]
                if sum(chances) < _PROMISING:
                    drafter.rests_until = len(request.tokens) + len(decoding) // 2
        candidates.sort(key=lambda candidate: -candidate[0])
        count = self.costs.worth_checking(len(decoding), [chance for chance, _ in candidates[:room]])
        lengths = Counter(request for _, request in candidates[:count])
        return {request: offers[request][:length] for request, length in lengths.items()}


def attach(chosen: dict[Request, list[int]], cache: CacheManager) -> None:
    """Gives each request its `draft`, as far as its grammar allows it and the cache has room."""
    matchers = {request: _matchers_along(tokens, request.matcher) for request, tokens in chosen.items()}
    lengths = {request: len(own) - 1 for request, own in matchers.items()}
    for request, slots in cache.lend_for_drafts(lengths).items():
        request.draft = Draft(chosen[request][: len(slots) - 1], slots, matchers[request])


def _matchers_along(tokens: list[int], matcher: Any) -> list[Any]:
    """Before the first token, and after each that is allowed. A copy that a guess has broken harms no reply."""
    matchers = [matcher]
    for token in tokens:
        if matcher and not (matcher := matcher.deep_copy()).try_consume_tokens([token]):
            break
        matchers.append(matcher)
    return matchers
