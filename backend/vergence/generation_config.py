"""What a checkpoint's generation config asks for besides sampling: what we obey, and what we only name."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .checkpoint import Fields

# Settings that change transformers' reply and not ours, each with the value at which it does nothing.
_UNHEEDED: dict[str, object] = {
    **{"num_beams": 1, "penalty_alpha": 0, "dola_layers": None, "guidance_scale": 1, "token_healing": False},
    **{"sequence_bias": None, "force_words_ids": None, "constraints": None, "watermarking_config": None},
    **{"forced_bos_token_id": None, "forced_eos_token_id": None, "exponential_decay_length_penalty": None},
    **{"encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "max_time": None},
}
_UNHEEDED_IN_SAMPLING: dict[str, object] = {
    **{"top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0},
}
_OLD_MAX_LENGTH = 20  # a default that old releases of transformers wrote into every file

RULE_KEYS = (
    *("stop_strings", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "no_repeat_ngram_size"),
    *("min_new_tokens", "min_length"),
)
GENERATION_KEYS = (
    *RULE_KEYS,
    *_UNHEEDED,
    *_UNHEEDED_IN_SAMPLING,
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens", "max_length"),
)


@dataclass(frozen=True)
class GenerationRules:
    """The fields mean what they do in transformers' `GenerationConfig`."""

    stop_strings: tuple[str, ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    no_repeat_ngram_size: int = 0
    min_new_tokens: int = 0
    min_length: int = 0
    vocabulary: int = 0
    sees_prompt: bool = True  # code that generates from embeddings applies the rules to the reply alone

    @classmethod
    def read(cls, config: Fields, vocabulary: int, sees_prompt: bool = True) -> "GenerationRules":
        def is_ids(value: Any) -> bool:
            return isinstance(value, list) and all(type(token) is int and token >= 0 for token in value)

        def in_range(key: str) -> tuple[int, ...]:
            return tuple(token for token in config.checked(key, is_ids, "token ids") or () if token < vocabulary)

        def is_words(value: Any) -> bool:
            return isinstance(value, list) and all(is_ids(word) and word and max(word) < vocabulary for word in value)

        def is_strings(value: Any) -> bool:
            return all(isinstance(stop, str) and stop for stop in (value if isinstance(value, list) else [value]))

        stops = config.checked("stop_strings", is_strings, "a string or a list of strings") or ()
        words = config.checked("bad_words_ids", is_words, f"lists of token ids below {vocabulary}") or ()
        return cls(
            stop_strings=(stops,) if isinstance(stops, str) else tuple(stops),
            suppress_tokens=in_range("suppress_tokens"),
            begin_suppress_tokens=in_range("begin_suppress_tokens"),
            bad_words_ids=tuple(map(tuple, words)),
            no_repeat_ngram_size=max(0, config.get("no_repeat_ngram_size", int, 0)),
            min_new_tokens=max(0, config.get("min_new_tokens", int, 0)),
            min_length=0 if config.values.get("min_new_tokens") else max(0, config.get("min_length", int, 0)),
            vocabulary=vocabulary,
            sees_prompt=sees_prompt,
        )

    @property
    def bans_tokens(self) -> bool:
        return any(getattr(self, key) for key in RULE_KEYS if key != "stop_strings")

    def banned(self, tokens: Sequence[int], prompt_length: int, stop_ids: Collection[int]) -> list[int]:
        """The ids that may not follow `tokens`, which are the prompt's and then the reply's. Never all of them."""
        history, written = tokens if self.sees_prompt else tokens[prompt_length:], len(tokens) - prompt_length
        banned = {*self.suppress_tokens, *(() if written else self.begin_suppress_tokens)}
        for *start, last in self.bad_words_ids:
            if list(history[-len(start) :]) == start if start else last not in stop_ids:
                banned.add(last)
        if 0 < self.no_repeat_ngram_size <= len(history):
            ids = np.asarray(history)
            ngrams = np.lib.stride_tricks.sliding_window_view(ids, self.no_repeat_ngram_size)
            repeating = (ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1)
            banned.update(ngrams[repeating, -1].tolist())
        if written < self.min_new_tokens or len(history) < self.min_length:
            banned.update(stop_ids)
        banned = {token for token in banned if 0 <= token < self.vocabulary}
        if len(banned) == self.vocabulary:  # nothing is left to say, so the reply may end
            banned -= banned.intersection(stop_ids) or {0}
        return sorted(banned)


def unheeded_settings(config: Fields) -> list[str]:
    """A sentence for each setting with which transformers would answer otherwise."""
    neutral = _UNHEEDED | (_UNHEEDED_IN_SAMPLING if config.values.get("do_sample") else {})
    if config.values.get("max_new_tokens") is None:
        neutral["max_length"] = _OLD_MAX_LENGTH
    return [
        f"{config.file} sets {key} = {value!r:.60}, which transformers obeys and Vergence does not."
        for key, idle in neutral.items()
        if (value := config.values.get(key)) not in (None, idle, [], {})
    ]
