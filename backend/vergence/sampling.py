"""A request's generation settings, checked, with the checkpoint's defaults filled in."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from . import limits
from .checkpoint import CORRECT, Fields
from .errors import RequestError, SetupError
from .generation_config import GenerationRules

_GREEDY_BELOW = 1e-5
_NUMBERS = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
_WHOLE_NUMBERS = {
    "max_tokens": (1, None),
    "min_tokens": (0, None),
    "top_k": (-1, None),
    "seed": (-(2**63), 2**64 - 1),
    "top_logprobs": (0, limits.TOP_LOGPROBS),
    "prompt_logprobs": (0, limits.TOP_LOGPROBS),
}
_SWITCHES = ("ignore_eos", "logprobs", "skip_special_tokens", "include_stop_str_in_output", "confidence")
_MOST_BIAS = 100
_DRAFTS = ("auto", "prediction", "off")
_NOT_SETTINGS = ("penalises_prompt", "rules", "is_seeded")


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0  # 0 and -1 keep every token
    top_p: float = 1.0
    repetition_penalty: float = 1.0  # on the reply, and on the prompt if `penalises_prompt`
    presence_penalty: float = 0.0  # this and the next on the reply alone, as in OpenAI's API
    frequency_penalty: float = 0.0
    seed: int = 0
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    skip_special_tokens: bool | None = None  # None skips the control tokens alone
    min_p: float = 0.0
    min_tokens: int = 0  # before which no stop token is drawn, and no stop string counts
    logit_bias: tuple[tuple[int, float], ...] = ()  # (token id, what is added to its logit)
    include_stop_str_in_output: bool = False
    prompt_logprobs: int | None = None  # how many of the likeliest tokens come with each of the prompt's
    confidence: bool | None = None  # None: if the answer is JSON
    draft: str = field(default="auto", kw_only=True)  # "prediction" drafts from that alone
    is_seeded: bool = field(default=True, kw_only=True)  # false if `seed` was drawn at random
    # The checkpoint's ways, not a request's choices:
    penalises_prompt: bool = True
    rules: GenerationRules = field(default_factory=GenerationRules)

    @classmethod
    def parse(cls, given: Mapping[str, Any], defaults: Mapping[str, Any], vocabulary: int) -> "Sampling":
        settings = {"seed": secrets.randbits(63), "is_seeded": given.get("seed") is not None, **defaults}
        settings |= {name: _checked(name, value) for name, value in given.items() if value is not None}
        named = {
            "stop_token_ids": settings.get("stop_token_ids", ()),
            "logit_bias": dict(settings.get("logit_bias", ())),
        }
        for name, ids in named.items():
            if any(not 0 <= token < vocabulary for token in ids):
                raise RequestError(f"The ids in {name} must be between 0 and {vocabulary - 1}.", name)
        if (least := settings.get("min_tokens", 0)) > (most := settings.get("max_tokens", least)):
            raise RequestError(f"min_tokens is {least}, above the max_tokens of {most}.", "min_tokens")
        if settings.get("top_logprobs") and not settings.setdefault("logprobs", True):
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return cls(**settings)

    @property
    def greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW or self.top_k == 1

    @property
    def stop_strings(self) -> tuple[str, ...]:
        """The request's, and the checkpoint's, which count among its ends."""
        return self.stop + (() if self.ignore_eos else self.rules.stop_strings)

    @property
    def penalised(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


def checkpoint_defaults(generation: Fields) -> dict[str, Any]:
    """The sampling settings of a generation config. Without `do_sample` a checkpoint is greedy, as in transformers."""
    values = {"temperature": 1.0} | {key: value for key, value in generation.values.items() if value is not None}
    if not generation.get("do_sample", bool, False):
        values["temperature"] = 0.0
    values["max_tokens"] = values.get("max_new_tokens")
    try:
        names = (*_NUMBERS, "top_k", "max_tokens")
        return {name: _checked(name, values[name]) for name in names if values.get(name) is not None}
    except RequestError as error:
        raise SetupError(f"{generation.file}: {error}", CORRECT) from error


def _checked(name: str, value: Any) -> Any:
    def refuse(wanted: str) -> RequestError:
        return RequestError(f"{name} must be {wanted}, not {value!r:.60}.", name)

    if bounds := _NUMBERS.get(name) or _WHOLE_NUMBERS.get(name):
        (low, high), whole = bounds, name in _WHOLE_NUMBERS
        is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
        if not (is_number and low <= value and (high is None or value <= high)):
            span = f"of at least {low}" if high is None else f"from {low} to {high}"
            raise refuse(f"a {'whole ' if whole else ''}number {span}")
        return int(value) if whole else float(value)
    if name in _SWITCHES:
        if not isinstance(value, bool):
            raise refuse("true or false")
        return value
    if name == "draft":
        if not isinstance(value, str) or value not in _DRAFTS:
            raise refuse(f"one of {', '.join(_DRAFTS)}")
        return value
    if name == "stop":
        stops = [value] if isinstance(value, str) else value
        if not _all_of(stops, str) or not all(0 < len(stop) <= limits.STOP_LENGTH for stop in stops):
            raise refuse(f"up to {limits.STOP_STRINGS} strings of 1 to {limits.STOP_LENGTH} characters")
        return tuple(stops)
    if name == "stop_token_ids":
        if not _all_of(value, int):
            raise refuse(f"a list of up to {limits.STOP_STRINGS} token ids")
        return tuple(value)
    if name == "logit_bias":
        if not (isinstance(value, Mapping) and len(value) <= limits.LOGIT_BIASES and all(map(_is_bias, value.items()))):
            raise refuse(
                f"a map of up to {limits.LOGIT_BIASES} token ids to numbers from -{_MOST_BIAS} to {_MOST_BIAS}"
            )
        return tuple({int(token): float(bias) for token, bias in value.items()}.items())
    known = ", ".join(one.name for one in fields(Sampling) if one.name not in _NOT_SETTINGS)
    others = "Those such as schema, tools and max_pixels belong to prepare, chat and stream."
    raise RequestError(f"{name!r} is not a supported setting. These are: {known}. {others}", name)


def _is_bias(entry: tuple[Any, Any]) -> bool:
    token, bias = entry  # JSON's keys are strings
    is_number = isinstance(bias, Real) and not isinstance(bias, bool)
    is_id = isinstance(token, Integral | str) and re.fullmatch("-?[0-9]{1,18}", str(token)) is not None
    return is_id and is_number and abs(bias) <= _MOST_BIAS


def _all_of(values: Any, kind: type) -> bool:
    is_short_list = isinstance(values, list | tuple) and len(values) <= limits.STOP_STRINGS
    return is_short_list and all(type(value) is kind for value in values)
