"""Guesses how a reply goes on from texts that are at hand, and learns which kinds of guess come true."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_LONGEST_MATCH = 6  # tokens; longer ones say no more
_NEAR = range(-4, 32)  # where a reply that has left a text is likely to come back to it
_SURE_MATCH = 3  # one so long moves the place in a text to wherever it is
_MEMORY = 24  # the tries after which the earlier ones fade
_PRIOR_TRIES = 2
# How often the next token is right, by the length of the match, before a reply has shown otherwise.
_EXPECTED = (0.4, 0.6, 0.75, 0.8, 0.85, 0.9, 0.9)
_UNEXPECTED = (0.0, 0.1, 0.2, 0.35, 0.45, 0.55, 0.7)


class HitRates:
    """For one kind of guess, by the length of its match."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._rates, self._tries = list(priors), [_PRIOR_TRIES] * len(priors)

    def chances(self, matched: int, count: int) -> list[float]:
        """For each of so many tokens, that it and all before it are right."""
        chance = 1.0
        return [chance := chance * self._rates[min(matched + at, _LONGEST_MATCH)] for at in range(count)]

    def note(self, matched: int, hit: bool) -> None:
        at = min(matched, _LONGEST_MATCH)
        self._tries[at] = min(self._tries[at] + 1, _MEMORY)
        self._rates[at] += (hit - self._rates[at]) / self._tries[at]


class Guess(NamedTuple):
    tokens: list[int]
    matched: int  # tokens before them that the reply has too
    rates: HitRates

    @property
    def chances(self) -> list[float]:
        return self.rates.chances(self.matched, len(self.tokens))

    def learn(self, written: list[int]) -> None:
        for at, (guessed, token) in enumerate(zip(self.tokens, written, strict=False)):
            self.rates.note(self.matched + at, guessed == token)
            if guessed != token:
                break


class FollowedText:
    """One that the reply is expected to follow from its start: a prediction, or the text layers of pages."""

    def __init__(self, ids: np.ndarray) -> None:
        self._ids = ids
        self._place, self._astray = 0, 0  # of the next token, and how many the reply has written since it left there
        self._leads: list[tuple[int, int]] = []  # where the last guesses start, and how many tokens would bear each out
        self._near, self._replaced, self._far = HitRates(_EXPECTED), HitRates(_EXPECTED), HitRates(_UNEXPECTED)

    def guesses(self, tail: list[int], written: list[int], most: int) -> Iterator[Guess]:
        """`tail` ends the reply, of which `written` is new."""
        ids = self._ids
        for place, needed in self._leads:  # one step may bring both the way back and the next error
            if needed <= 0 or (needed <= len(written) and ids[place : place + needed].tolist() == written[:needed]):
                self._place, self._astray = place, 0
                break
        self._leads = []
        for token in written:
            if not self._astray and self._place < len(ids) and ids[self._place] == token:
                self._place += 1
            else:
                self._astray += 1
        if not self._astray:
            yield _guess(ids, self._place, _matched(ids, self._place, tail), self._near, most)
            return
        places = np.flatnonzero(ids[:-1] == tail[-1]) + 1
        offsets = places - self._place
        near, matched = _longest(ids, places[(offsets >= _NEAR.start) & (offsets < _NEAR.stop)], tail)
        far, far_matched = _longest(ids, places, tail)
        if far_matched > matched:
            self._leads.append((place := self._closest(far), _SURE_MATCH - far_matched))
            yield _guess(ids, place, far_matched, self._far, most)
        if matched:
            self._leads.append((place := self._closest(near), _SURE_MATCH - matched))
            yield _guess(ids, place, matched, self._near, most)
        elif self._astray < _SURE_MATCH:
            self._leads.append((place := self._place + self._astray, 1))
            yield _guess(ids, place, 0, self._replaced, most)

    def _closest(self, places: np.ndarray) -> int:
        """The first that lies ahead, or else the last."""
        return int(places[min(int(places.searchsorted(self._place)), len(places) - 1)])


class OwnText:
    """The prompt and the reply so far."""

    def __init__(self, tokens: list[int]) -> None:
        self._ids, self._rates = np.array(tokens, np.int32), HitRates(_UNEXPECTED)

    def guesses(self, tail: list[int], written: list[int], most: int) -> Iterator[Guess]:
        ids = self._ids = np.concatenate((self._ids, np.array(written, np.int32)))
        places, matched = _longest(ids, np.flatnonzero(ids[:-1] == tail[-1]) + 1, tail)
        if matched:  # `resize` repeats what follows, as a reply does that has begun to loop
            yield Guess(np.resize(ids[places[-1] : places[-1] + most], most).tolist(), matched, self._rates)


class Lookup:
    """Every guess is scored against what the reply then says, so one need not be tried to be found wrong."""

    def __init__(self, prompt_length: int, texts: Sequence[FollowedText | OwnText]) -> None:
        self._texts, self._seen = texts, prompt_length
        self._guesses: list[Guess] = []

    def best(self, tokens: list[int], most: int) -> Guess | None:
        """`tokens` are the prompt's and the reply's."""
        if written := tokens[self._seen :]:
            for guess in self._guesses:
                guess.learn(written)
            tail, self._seen = tokens[-_LONGEST_MATCH:], len(tokens)
            self._guesses = [one for text in self._texts for one in text.guesses(tail, written, most) if one.tokens]
        return max(self._guesses, key=lambda guess: sum(guess.chances), default=None)


def _guess(ids: np.ndarray, place: int, matched: int, rates: HitRates, most: int) -> Guess:
    return Guess(ids[place : place + most].tolist(), matched, rates)


def _matched(ids: np.ndarray, place: int, tail: list[int]) -> int:
    pairs = enumerate(zip(reversed(ids[max(place - len(tail), 0) : place].tolist()), reversed(tail), strict=False))
    return next((count for count, (one, other) in pairs if one != other), len(tail))


def _longest(ids: np.ndarray, places: np.ndarray, tail: list[int]) -> tuple[np.ndarray, int]:
    """Of places that follow the last token of `tail`: those that follow most of it, and how much that is."""
    matched = min(len(places), 1)
    while 0 < matched < len(tail):
        longer = places[(ids.take(places - matched - 1, mode="clip") == tail[-matched - 1]) & (places > matched)]
        if not len(longer):
            break
        places, matched = longer, matched + 1
    return places, matched
