"""One request's source of drafts: what its grammar forces, and else the likeliest guess from its texts."""

from typing import Any, NamedTuple

from ..inputs.prompt import Prompt
from .lookup import FollowedText, Lookup, OwnText

LONGEST_DRAFT = 15


class Proposal(NamedTuple):
    tokens: list[int]
    chances: list[float]  # for each token, that it and all before it are right


class Drafter:
    def __init__(self, prompt: Prompt, only_prediction: bool) -> None:
        self._prompt, self._only_prediction = prompt, only_prediction
        self._lookup: Lookup | None = None  # a busy engine never asks, so it is made when first needed
        self.rests_until = 0  # the length of the sequence before which it is not asked again

    def propose(self, tokens: list[int], matcher: Any) -> Proposal:
        """`tokens` are the prompt's and the reply's, all of which `matcher` has taken."""
        self._lookup = self._lookup or self._new_lookup(tokens)
        guess = self._lookup.best(tokens, LONGEST_DRAFT)
        guessed, chances = (guess.tokens, guess.chances) if guess else ([], [])
        forced = matcher.compute_ff_tokens()[:LONGEST_DRAFT] if matcher and not self._only_prediction else []
        if not forced:
            return Proposal(guessed, chances)
        if not (guess and guessed[: len(forced)] == forced):
            return Proposal(forced, [1.0] * len(forced))
        later = guess.rates.chances(guess.matched + len(forced), len(guessed) - len(forced))
        return Proposal(guessed, [1.0] * len(forced) + later)

    def _new_lookup(self, tokens: list[int]) -> Lookup:
        prompt, length = self._prompt, len(self._prompt.token_ids)
        followed = [prompt.prediction] + [prompt.text_layers] * (not self._only_prediction)
        own = [] if self._only_prediction else [OwnText(tokens[:length])]
        return Lookup(length, [*(FollowedText(ids) for ids in followed if ids is not None), *own])
