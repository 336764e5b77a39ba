"""The sampler as three kernels for a whole batch; `torch/sample.py` says what it computes.

The first adjusts the scores and draws from all of them. The second is for rows with top-k, top-p or min-p, and needs
no sort: a drawn token lies inside top-p exactly if the tokens above it weigh less than p. If it does not, nor does
any token below it, so the next draw is among those above, with the same noise. The third gives log-probabilities.
Weights are summed in float32, and again in integers, as PyTorch does it, only where the call is close.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from .. import sample_params as layout
from ..torch import sample as reference
from ..torch.sample import SamplerState
from .launch import await_inputs, overlapped, power_of_two
from .selection import SHORT_TILE, SHORTLIST, best_lane, keep_better, kth_largest, load_ids, load_tile, shortlist

SPAN = tl.constexpr(2048)  # scores that the first kernel gives a program
_TILE = 8192  # scores that the others take at a time
CLOSE_CALL = tl.constexpr(1e-4)  # of a row's weight. Sums in float32 are nearer than this to the exact ones

MIX_FIRST, MIX_SECOND, WEIGHT_SCALE = map(
    tl.constexpr, (reference.MIX_FIRST, reference.MIX_SECOND, reference.WEIGHT_SCALE)
)
NONE, NOT_FINITE, ROW_WORDS, RESULT_WORDS = map(
    tl.constexpr, (layout.NONE, layout.NOT_FINITE, layout.ROW_WORDS, layout.RESULT_WORDS)
)
LOGPROB, TOP_IDS, TOP_VALUES, ALLOWED_LOGPROB = map(
    tl.constexpr, (layout.LOGPROB, layout.TOP_IDS, layout.TOP_VALUES, layout.ALLOWED_LOGPROB)
)
SLOT, TEMPERATURE, TOP_P, TOP_K, MIN_GAP, REPETITION, PRESENCE, FREQUENCY, PENALIZED, BIASED, TOP_LOGPROBS = (
    tl.constexpr(layout.word_of(name)) for name in layout.SampleParams._fields
)
MASK_ROW, FORCED, KEY = (tl.constexpr(layout.word_of(name)) for name in ("mask_row", "forced", "key"))


@triton.jit
def _float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * MIX_FIRST
    bits = (bits ^ (bits >> 15)) * MIX_SECOND
    return bits ^ (bits >> 15)


@triton.jit
def _with_noise(scores: tl.tensor, tokens: tl.tensor, settings: tl.tensor) -> tl.tensor:
    first, second = tl.load(settings + KEY).to(tl.uint32), tl.load(settings + KEY + 1).to(tl.uint32)
    uniform = ((_mix(_mix(tokens.to(tl.uint32) ^ first) ^ second) >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)
    return tl.fma(-_float(settings + TEMPERATURE), tl.log(-tl.log(uniform)), scores)


@triton.jit
def _is_adjusted(settings: tl.tensor) -> tl.tensor:
    return (tl.load(settings + PENALIZED) + tl.load(settings + BIASED) > 0) | (tl.load(settings + MASK_ROW) != NONE)


@triton.jit
def _draw_from_span(
    logits: tl.tensor,
    scores: tl.tensor,
    settings: tl.tensor,
    counts: tl.tensor,
    biases: tl.tensor,
    masks: tl.tensor,
    spans: tl.tensor,
    VOCABULARY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Leaves three words in `spans`: the best score, the best with its noise, and that one's token."""
    row = tl.program_id(1).to(tl.int64)
    token = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    inside = token < VOCABULARY
    settings += row * ROW_WORDS
    await_inputs(OVERLAP)
    slot = tl.load(settings + SLOT).to(tl.int64)
    if slot == NONE:
        return
    x = tl.load(logits + row * VOCABULARY + token, inside, 0.0)
    finite = tl.min((tl.abs(x) < float("inf")).to(tl.int32)) == 1
    if _is_adjusted(settings):
        if tl.load(settings + BIASED) != 0:
            x += tl.load(biases + slot * VOCABULARY + token, inside, 0.0)
        if tl.load(settings + PENALIZED) != 0:
            count, repetition = tl.load(counts + slot * VOCABULARY + token, inside, 0), _float(settings + REPETITION)
            x = tl.where(count > 0, tl.where(x > 0, tl.div_rn(x, repetition), x * repetition), x)
            x = x - _float(settings + PRESENCE) * (count > 1).to(tl.float32)
            x = x - _float(settings + FREQUENCY) * (count >> 1).to(tl.float32)
        mask_row = tl.load(settings + MASK_ROW)
        if mask_row != NONE:
            words = tl.load(masks + mask_row * ((VOCABULARY + 31) // 32) + (token >> 5), inside, 0)
            x = tl.where((words >> (token & 31)) & 1 != 0, x, float("-inf"))
        tl.store(scores + row * VOCABULARY + token, x, inside)
    x = tl.where(inside, x, float("-inf"))
    here = spans + 3 * (row * tl.num_programs(0) + tl.program_id(0))
    if _float(settings + TEMPERATURE) > 0:
        tl.store(here, tl.max(x))
        x = _with_noise(x, token, settings)
    best, index = tl.max(x, 0, return_indices=True)
    tl.store(here + 1, tl.where(finite, best, float("inf")))  # a bad span wins, and so is reported
    tl.store(here + 2, tl.where(finite, tl.program_id(0) * SPAN + index, NOT_FINITE).to(tl.float32))


@triton.jit
def _weight(x: tl.tensor, peak: tl.tensor, temperature: tl.tensor, EXACT: tl.constexpr, GPU: tl.constexpr) -> tl.tensor:
    if not EXACT:
        return tl.exp((x - peak) * (1 / temperature))
    elif GPU:  # PyTorch's exp to the bit; Triton's own is coarser
        return (libdevice.exp(tl.div_rn(x - peak, temperature)) * WEIGHT_SCALE).to(tl.int64)
    else:
        return (tl.exp(tl.div_rn(x - peak, temperature)) * WEIGHT_SCALE).to(tl.int64)


@triton.jit
def _weigh(
    values: tl.tensor,
    count: int,
    settings: tl.tensor,
    peak: tl.tensor,
    floor: tl.tensor,
    score: tl.tensor,
    TILE: tl.constexpr,
    EXACT: tl.constexpr,
    GPU: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weight of the values above `score`, and of all from `floor` up."""
    temperature, top_k = _float(settings + TEMPERATURE), tl.load(settings + TOP_K)
    mass = tl.zeros((TILE,), tl.int64 if EXACT else tl.float32)
    kept, above = tl.zeros((TILE,), tl.int32), mass
    for start in tl.range(0, count, TILE, num_stages=1 if EXACT else 3):
        x = load_tile(values, start, count, TILE)
        weight = _weight(x, peak, temperature, EXACT, GPU)
        kept += ((x >= floor) & (x > float("-inf"))).to(tl.int32)
        mass += tl.where(x >= floor, weight, 0)
        above += tl.where(x > score, weight, 0)
    ties_past_k = tl.where(top_k > 0, tl.maximum(tl.sum(kept) - top_k, 0), 0)  # they may come, but do not weigh
    return tl.sum(above), tl.sum(mass) - ties_past_k * _weight(floor, peak, temperature, EXACT, GPU)


@triton.jit
def _draw_from_list(
    values: tl.tensor, ids: tl.tensor, count: int, settings: tl.tensor, floor: tl.tensor, outside: tl.tensor
) -> tl.tensor:
    """Among the scores from `floor` up and above `outside`."""
    best, best_ids = tl.full((SHORT_TILE,), float("-inf"), tl.float32), tl.zeros((SHORT_TILE,), tl.int32)
    for start in range(0, count, SHORT_TILE):
        x, tokens = load_tile(values, start, count, SHORT_TILE), load_ids(ids, start, count, SHORT_TILE)
        x = tl.where((x >= floor) & (x > outside), _with_noise(x, tokens, settings), float("-inf"))
        best, best_ids = keep_better(best, best_ids, x, tokens)
    return best_lane(best, best_ids)[1]


@triton.jit
def _draw_from_row(
    row: tl.tensor, winners: tl.tuple, count: int, settings: tl.tensor, floor: tl.tensor, outside: tl.tensor
) -> tl.tensor:
    """The same, from each span's draw. Only a span whose winner leads and is ruled out draws again."""
    bests, tokens = winners
    best, token = best_lane(bests, tokens)
    while ((tl.load(row + token) < floor) | (tl.load(row + token) <= outside)) & (best > float("-inf")):
        start, is_redrawn = token // SPAN * SPAN, tl.arange(0, tokens.shape[0]) == token // SPAN
        x, ids = load_tile(row, start, count, SPAN), start + tl.arange(0, SPAN)
        x = tl.where((x >= floor) & (x > outside), _with_noise(x, ids, settings), float("-inf"))
        best, token = best_lane(x, ids)
        bests, tokens = tl.where(is_redrawn, best, bests), tl.where(is_redrawn, token, tokens)
        best, token = best_lane(bests, tokens)
    return token


@triton.jit
def _truncated(
    row: tl.tensor,
    values: tl.tensor,
    ids: tl.tensor,
    count: int,
    settings: tl.tensor,
    peak: tl.tensor,
    winners: tl.tuple,
    TILE: tl.constexpr,
    GPU: tl.constexpr,
) -> tl.tensor:
    """Draws within top-k, min-p and top-p. `values` are the row, or with `ids` its shortlist."""
    top_k, top_p = tl.load(settings + TOP_K), tl.load((settings + TOP_P).to(tl.pointer_type(tl.float64)))
    floor = peak + _float(settings + MIN_GAP)
    if top_k > 0:
        floor = tl.maximum(floor, kth_largest(values, count, top_k, TILE))
    outside = tl.full((), float("-inf"), tl.float32)  # the best score known to lie outside top-p
    token, settled = tl.zeros((), tl.int32), tl.zeros((), tl.int1)
    while not settled:
        if ids is None:
            token = _draw_from_row(row, winners, count, settings, floor, outside)
        else:
            token = _draw_from_list(values, ids, count, settings, floor, outside)
        outside = tl.load(row + token)
        settled = outside == peak
        if not settled:
            above, total = _weigh(values, count, settings, peak, floor, outside, TILE, False, GPU)
            spare = top_p.to(tl.float32) - above / total
            settled = spare > 0
            if tl.abs(spare) < CLOSE_CALL:
                exact_above, exact_total = _weigh(values, count, settings, peak, floor, outside, TILE, True, GPU)
                settled = exact_above < (exact_total.to(tl.float64) * top_p).to(tl.int64)
    return token


@triton.jit
def _choose(
    logits: tl.tensor,
    scores: tl.tensor,
    settings: tl.tensor,
    spans: tl.tensor,
    listed_values: tl.tensor,
    listed_ids: tl.tensor,
    counts: tl.tensor,
    last_tokens: tl.tensor,
    result: tl.tensor,
    VOCABULARY: tl.constexpr,
    SPANS: tl.constexpr,
    SPAN_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    GPU: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    index, span = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN_BLOCK)
    settings += index * ROW_WORDS
    spans += 3 * SPANS * index
    await_inputs(OVERLAP)
    slot = tl.load(settings + SLOT).to(tl.int64)
    if slot == NONE:
        return
    bests = tl.load(spans + 3 * span + 1, span < SPANS, float("-inf"))
    tokens = tl.load(spans + 3 * span + 2, span < SPANS, 0.0).to(tl.int32)
    token = best_lane(bests, tokens)[1]
    top_k, top_p = tl.load(settings + TOP_K), tl.load((settings + TOP_P).to(tl.pointer_type(tl.float64)))
    cuts = (top_k > 0) | (top_p < 1) | (_float(settings + MIN_GAP) > float("-inf"))
    if (token != NOT_FINITE) & (_float(settings + TEMPERATURE) > 0) & cuts:
        peak = tl.max(tl.load(spans + 3 * span, span < SPANS, float("-inf")))
        row = (scores if _is_adjusted(settings) else logits) + index * VOCABULARY
        values, ids = listed_values + index * SHORTLIST, listed_ids + index * (SHORTLIST + 1)
        listed = tl.full((), SHORTLIST + 1, tl.int32)
        if (top_k > 0) & (top_k <= SHORTLIST):
            listed = shortlist(row, values, ids, top_k, VOCABULARY, TILE)
        if listed <= SHORTLIST:
            token = _truncated(row, values, ids, listed, settings, peak, (bests, tokens), SHORT_TILE, GPU)
        else:
            token = _truncated(row, row, None, VOCABULARY, settings, peak, (bests, tokens), TILE // 2, GPU)
    forced = tl.load(settings + FORCED)
    token = tl.where((forced != NONE) & (token != NOT_FINITE), forced, token)
    tl.store(result + index * RESULT_WORDS, token)
    token = tl.maximum(token, 0)  # a failed row rides along for one more step
    tl.store(last_tokens + slot, token)
    if tl.load(settings + PENALIZED) != 0:
        tl.atomic_add(counts + slot * VOCABULARY + token, 2, sem="relaxed")


@triton.jit
def _write_top(
    values: tl.tensor, ids: tl.tensor, count: int, top: int, peak: tl.tensor, log_mass: tl.tensor, out: tl.tensor
) -> None:
    last, last_id = tl.full((), float("inf"), tl.float32), tl.zeros((), tl.int32)
    for place in range(top):
        best, best_ids = tl.full((SHORT_TILE,), float("-inf"), tl.float32), tl.zeros((SHORT_TILE,), tl.int32)
        for start in range(0, count, SHORT_TILE):
            x, tokens = load_tile(values, start, count, SHORT_TILE), load_ids(ids, start, count, SHORT_TILE)
            x = tl.where((x < last) | ((x == last) & (tokens > last_id)), x, float("-inf"))
            best, best_ids = keep_better(best, best_ids, x, tokens)
        last, last_id = best_lane(best, best_ids)
        tl.store(out + TOP_IDS + place, last_id)
        tl.store(out + TOP_VALUES + place, (last - peak - log_mass).to(tl.int32, bitcast=True))


@triton.jit
def _log_sum(row: tl.tensor, scores: tl.tensor, COUNT: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The largest logit, and the log of the mass relative to it. With `scores`, only of those that are not masked."""
    peaks, masses = tl.full((TILE,), -1e30, tl.float32), tl.zeros((TILE,), tl.float32)
    for start in tl.range(0, COUNT, TILE, num_stages=3 if scores is None else 1):
        x = load_tile(row, start, COUNT, TILE)
        if scores is not None:
            x = tl.where(load_tile(scores, start, COUNT, TILE) > float("-inf"), x, float("-inf"))
        raised = tl.maximum(peaks, x)
        masses, peaks = masses * tl.exp(peaks - raised) + tl.exp(x - raised), raised
    peak = tl.max(peaks)
    return peak, tl.log(tl.sum(masses * tl.exp(peaks - peak)))


@triton.jit
def _logprobs(
    logits: tl.tensor,
    scores: tl.tensor,
    settings: tl.tensor,
    listed_values: tl.tensor,
    listed_ids: tl.tensor,
    result: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, out = logits + index * VOCABULARY, result + index * RESULT_WORDS
    settings += index * ROW_WORDS
    await_inputs(OVERLAP)
    top = tl.minimum(tl.load(settings + TOP_LOGPROBS), VOCABULARY)
    if (tl.load(settings + SLOT) == NONE) | (top == NONE) | (tl.load(out) == NOT_FINITE):
        return
    peak, log_mass = _log_sum(row, None, VOCABULARY, TILE)
    drawn = tl.load(row + tl.load(out))
    tl.store(out + LOGPROB, (drawn - peak - log_mass).to(tl.int32, bitcast=True))
    if tl.load(settings + MASK_ROW) != NONE:
        allowed_peak, allowed_mass = _log_sum(row, scores + index * VOCABULARY, VOCABULARY, TILE)
        tl.store(out + ALLOWED_LOGPROB, (drawn - allowed_peak - allowed_mass).to(tl.int32, bitcast=True))
    if top > 0:
        values, ids = listed_values + index * SHORTLIST, listed_ids + index * (SHORTLIST + 1)
        listed = shortlist(row, values, ids, top, VOCABULARY, TILE)
        if listed <= SHORTLIST:
            _write_top(values, ids, listed, top, peak, log_mass, out)
        else:
            _write_top(row, None, VOCABULARY, top, peak, log_mass, out)


def sample(logits: Tensor, params: Tensor, state: SamplerState) -> Tensor:
    logits, (rows, vocabulary), device = logits.contiguous(), logits.shape, logits.device
    span_count, tile = -(-vocabulary // SPAN.value), min(_TILE, max(2 * SHORT_TILE.value, power_of_two(vocabulary)))
    scores, spans = torch.empty_like(logits), logits.new_empty(rows, span_count, 3)
    listed = logits.new_empty(rows, SHORTLIST.value), params.new_empty(rows, SHORTLIST.value + 1)
    result = params.new_empty(rows, layout.RESULT_WORDS)
    launch = {"enable_fp_fusion": False, **overlapped(device)}  # penalties round as they do in PyTorch
    _draw_from_span[span_count, rows](
        logits, scores, params, state.counts, state.biases, state.masks, spans, vocabulary, **launch
    )
    _choose[(rows,)](
        *(logits, scores, params, spans, *listed, state.counts, state.last_tokens, result),
        *(vocabulary, span_count, power_of_two(span_count), tile, device.type == "cuda"),
        num_warps=16,
        **launch,
    )
    _logprobs[(rows,)](logits, scores, params, *listed, result, vocabulary, tile, num_warps=16, **launch)
    return result
