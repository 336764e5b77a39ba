"""Picks one token from each row of logits without a trip to the host; `pick.py` explains the noise."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..torch import pick
from .launch import await_inputs, overlapped, power_of_two

MIX_FIRST, MIX_SECOND, NOT_FINITE = map(tl.constexpr, (pick.MIX_FIRST, pick.MIX_SECOND, pick.NOT_FINITE))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * MIX_FIRST
    bits = (bits ^ (bits >> 15)) * MIX_SECOND
    return bits ^ (bits >> 15)


@triton.jit(do_not_specialize=["stride"])
def _best_of_span(
    logits: tl.tensor,
    temperatures: tl.tensor,
    floors: tl.tensor,
    keys: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    stride: int,
    vocabulary: int,
    SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(1)
    token = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    await_inputs(OVERLAP)
    raw = tl.load(logits + row.to(tl.int64) * stride + token, token < vocabulary, 0.0)
    finite = tl.min((tl.abs(raw) < float("inf")).to(tl.int32)) == 1
    scores = raw
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        first, second = tl.load(keys + 2 * row).to(tl.uint32), tl.load(keys + 2 * row + 1).to(tl.uint32)
        bits = _mix(_mix(token.to(tl.uint32) ^ first) ^ second)
        uniform = ((bits >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)
        scores = tl.where(raw < tl.load(floors + row), float("-inf"), raw - temperature * tl.log(-tl.log(uniform)))
    score, index = tl.max(tl.where(token < vocabulary, scores, float("-inf")), 0, return_indices=True)
    here = row * tl.num_programs(0) + tl.program_id(0)
    tl.store(best_scores + here, tl.where(finite, score, float("inf")))  # a bad span wins, and so is reported
    tl.store(best_tokens + here, tl.where(finite, tl.program_id(0) * SPAN + index, NOT_FINITE))


@triton.jit
def _best_of_row(
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    out: tl.tensor,
    spans: int,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    first, span = tl.program_id(0) * spans, tl.arange(0, BLOCK)
    await_inputs(OVERLAP)
    winner = tl.argmax(tl.load(best_scores + first + span, span < spans, float("-inf")), 0)
    tl.store(out + tl.program_id(0), tl.load(best_tokens + first + winner))


def pick_tokens(logits: Tensor, temperatures: Tensor, floors: Tensor, keys: Tensor) -> Tensor:
    (rows, vocabulary), span = logits.shape, 2048
    spans = -(-vocabulary // span)
    best_scores = logits.new_empty(rows, spans)
    best_tokens = logits.new_empty(rows, spans, dtype=torch.int32)
    out = best_tokens.new_empty(rows)
    launch = overlapped(logits.device)
    _best_of_span[spans, rows](
        logits, temperatures, floors, keys, best_scores, best_tokens, logits.stride(0), vocabulary, span, **launch
    )
    _best_of_row[(rows,)](best_scores, best_tokens, out, spans, power_of_two(spans), num_warps=1, **launch)
    return out
