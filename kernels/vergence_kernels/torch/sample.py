"""From logits to tokens. A row's result depends on that row alone.

Adding Gumbel noise and taking the largest samples from the softmax. The noise is a hash of a row's key and the token
id, so a seeded request draws the same token whatever shares its batch, on every rank.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..sample_params import (
    ALLOWED_LOGPROB,
    LOGPROB,
    NONE,
    NOT_FINITE,
    RESULT_WORDS,
    ROW,
    TOKEN,
    TOP_IDS,
    TOP_VALUES,
    mask_words,
)

MIX_FIRST, MIX_SECOND = 0x21F0AAAD, 0x735A2D97  # odd multipliers that spread every input bit over 32 output bits
WEIGHT_SCALE = 2.0**40  # probabilities become integers, whose sum is the same in any order
_LOW_32 = 0xFFFFFFFF


class SamplerState(NamedTuple):
    """What the sampler keeps on the device. Only the slots that need a row of `counts` or `biases` fill it."""

    last_tokens: Tensor  # int32 [slots]
    counts: Tensor  # int32 [slots, vocabulary]: twice a token's count in the reply, plus one if the prompt has it
    biases: Tensor  # float32 [slots, vocabulary]
    masks: Tensor  # int32 [slots, mask words], for this step

    @classmethod
    def empty(cls, slots: int, vocabulary: int, device: torch.device) -> "SamplerState":
        return cls(
            torch.zeros(slots, dtype=torch.int32, device=device),
            torch.empty(slots, vocabulary, dtype=torch.int32, device=device),
            torch.empty(slots, vocabulary, dtype=torch.float32, device=device),
            torch.empty(slots, mask_words(vocabulary), dtype=torch.int32, device=device),
        )


def sample(logits: Tensor, params: Tensor, state: SamplerState) -> Tensor:
    """Draws a token for each row of float32 `logits`. `sample_params.py` describes `params` and the result.

    Biases, penalties and the mask make the *scores*. min-p, top-k and top-p then cut those in turn, keeping ties.
    Log-probabilities are those of the logits. Each token is noted in `state`, as 0 if its row is not finite.
    """
    result = torch.zeros(len(logits), RESULT_WORDS, dtype=torch.int32, device=logits.device)
    for raw, row, out in zip(logits, params.cpu().numpy().view(ROW)[:, 0], result, strict=True):
        if (slot := int(row["request_slot"])) == NONE:
            continue
        finite, token = bool(raw.isfinite().all()), 0
        if finite:
            token = int(row["forced"]) if row["forced"] != NONE else _draw(_scores(raw, row, state), row)
        out[TOKEN], state.last_tokens[slot] = token if finite else NOT_FINITE, token
        if row["penalized"]:
            state.counts[slot, token] += 2
        if (top := min(int(row["top_logprobs"]), len(raw))) != NONE:
            logprobs, numbers = raw.clone().log_softmax(0), out.view(torch.float32)  # a copy is always aligned
            numbers[LOGPROB] = logprobs[token]
            numbers[TOP_VALUES : TOP_VALUES + top], out[TOP_IDS : TOP_IDS + top] = logprobs.topk(top)
            if row["mask_row"] != NONE:
                numbers[ALLOWED_LOGPROB] = raw[token] - _masked(raw, row, state).logsumexp(0)
    return result


def _scores(x: Tensor, row: np.void, state: SamplerState) -> Tensor:
    if row["biased"]:
        x = x + state.biases[row["request_slot"]]
    if row["penalized"]:
        counts = state.counts[row["request_slot"]]
        names = ("repetition_penalty", "presence_penalty", "frequency_penalty")
        repetition, presence, frequency = x.new_tensor([row[name] for name in names])[:, None]
        x = torch.where(counts > 0, torch.where(x > 0, x / repetition, x * repetition), x)
        x = x - presence * (counts > 1) - frequency * (counts >> 1)
    return x if row["mask_row"] == NONE else _masked(x, row, state)


def _masked(x: Tensor, row: np.void, state: SamplerState) -> Tensor:
    bits = state.masks[row["mask_row"]][:, None] >> torch.arange(32, device=x.device)
    return x.masked_fill(bits.flatten()[: len(x)] & 1 == 0, -torch.inf)


def _draw(scores: Tensor, row: np.void) -> int:
    if not row["temperature"]:
        return int(scores.argmax())
    temperature, (first, second) = scores.new_tensor([row["temperature"]]), row["key"].tolist()
    if row["min_gap"] > -np.inf:
        scores = scores.masked_fill(scores < scores.max() + float(row["min_gap"]), -torch.inf)
    if row["top_k"] or row["top_p"] < 1:
        ordered = scores.topk(min(int(row["top_k"]) or len(scores), len(scores))).values
        running = (torch.exp((ordered - ordered[0]) / temperature) * WEIGHT_SCALE).long().cumsum(0)
        last = min(int(torch.searchsorted(running, int(int(running[-1]) * row["top_p"]))), len(ordered) - 1)
        scores = scores.masked_fill(scores < ordered[last], -torch.inf)
    bits = _mix(_mix(torch.arange(len(scores), device=scores.device) ^ first) ^ second)
    uniform = ((bits >> 9).float() + 0.5) / 2**23
    return int((scores - temperature * torch.log(-torch.log(uniform))).argmax())


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ (bits >> 16)) * MIX_FIRST & _LOW_32
    bits = (bits ^ (bits >> 15)) * MIX_SECOND & _LOW_32
    return bits ^ (bits >> 15)
