"""How decode attention cuts a batch's contexts into *parts*, a program for each, and merges their results.

Every program works the cut out for itself from the lengths on the device, so a CUDA graph can replay it with any.
The batch's tiles of keys, divided by `spread`, are one *share*. A context gets a part for each share that it begins,
so a long one does not hold up the rest, and a batch has fewer than `spread` parts besides one a sequence.

A part leaves one partial result. In the fixed order, where tiles are merged one by one from the left, only a
sequence's first part can: the others leave one for each tile. Where those would not fit, the first part takes more.
"""

import triton
import triton.language as tl

from ..torch import paged_attention as torch_attention
from .launch import await_inputs

FLOOR = tl.constexpr(torch_attention.FLOOR)
_AT_ONCE = tl.constexpr(256)  # sequences


@triton.jit
def _tiles(table: tl.tensor, sequence: tl.tensor, sequences: int, KEYS: tl.constexpr) -> tl.tensor:
    """Padding has no keys, but gets a tile so that its output is written."""
    length = tl.load(table + 4 * sequence + 2, sequence < sequences, 0)
    return tl.where(sequence < sequences, tl.maximum(tl.cdiv(length, KEYS), 1), 0)


@triton.jit
def share_of(table: tl.tensor, sequences: int, spread: int, KEYS: tl.constexpr) -> tl.tensor:
    total = 0
    for first in range(0, sequences, _AT_ONCE):
        total += tl.sum(_tiles(table, first + tl.arange(0, _AT_ONCE), sequences, KEYS))
    return tl.cdiv(total, spread)


@triton.jit
def pass_over(
    number: int, counts: tl.tensor, sequence: tl.tensor, first: tl.tensor, counted: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One turn of the search for the sequence that owns a piece of work, over sequences with `counts` pieces each."""
    before = counted + tl.cumsum(counts) <= number
    return sequence + tl.sum(before.to(tl.int32)), first + tl.sum(tl.where(before, counts, 0)), counted + tl.sum(counts)


@triton.jit
def locate(
    part: int, table: tl.tensor, sequences: int, share: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A part's sequence, and its index in that. Parts are numbered through the batch; a spare one lands past it."""
    sequence, first_part, counted = 0, 0, 0
    for first in range(0, sequences, _AT_ONCE):
        counts = tl.cdiv(_tiles(table, first + tl.arange(0, _AT_ONCE), sequences, KEYS), share)
        sequence, first_part, counted = pass_over(part, counts, sequence, first_part, counted)
    return sequence, part - first_part


@triton.jit
def keys_of(
    index: int, length: int, share: int, results: int, KEYS: tl.constexpr, FIXED_ORDER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a sequence's part starts and stops. Each part has room for so many `results`."""
    tiles = tl.maximum(tl.cdiv(length, KEYS), 1)
    parts = tl.cdiv(tiles, share)
    if FIXED_ORDER:
        stop = tiles - (parts - 1 - index) * results
        start = tl.where(index == 0, 0, stop - results)
    else:
        start, stop = index * tiles // parts, (index + 1) * tiles // parts
    return start * KEYS, tl.minimum(stop * KEYS, length)


@triton.jit
def store_result(
    partial: tl.tensor,
    stats: tl.tensor,
    place: tl.tensor,
    real: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    mixed: tl.tensor,
) -> None:
    tl.store(stats + 2 * place, peak, real)
    tl.store(stats + 2 * place + 1, mass, real)
    tl.store(partial + place[:, None] * mixed.shape[1] + tl.arange(0, mixed.shape[1])[None, :], mixed, real[:, None])


@triton.jit
def common_peak(peak: tl.tensor, new_peak: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """That of two softmaxes, and the factor that brings each to it."""
    raised = tl.maximum(peak, new_peak)
    return raised, tl.exp2(peak - raised), tl.exp2(new_peak - raised)


@triton.jit(do_not_specialize=["spread", "room"])
def merge_parts(
    partial: tl.tensor,
    stats: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    spread: int,
    room: int,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
    FIXED_ORDER: tl.constexpr,
    RESULTS: tl.constexpr,
    RUN_AHEAD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head, heads, sequence, sequences = tl.program_id(0), tl.num_programs(0), tl.program_id(1), tl.num_programs(1)
    share = share_of(table, sequences, spread, KEYS)
    parts = tl.cdiv(_tiles(table, sequence, sequences, KEYS), share)
    if parts == 1:  # its result is in `out` already
        if sequence + head == 0:  # the next kernel waits for this one alone
            await_inputs(OVERLAP, RUN_AHEAD)
        return
    first_part = 0
    for first in range(0, sequence, _AT_ONCE):
        first_part += tl.sum(tl.cdiv(_tiles(table, first + tl.arange(0, _AT_ONCE), sequence, KEYS), share))
    # A first part's one result lies at the end of its room, so a sequence's results are contiguous.
    results = tl.minimum(share, room)
    start, stop = (first_part + 1) * results - 1, (first_part + parts) * results
    column = tl.arange(0, COLUMNS)
    peak, mass, mixed = tl.full((), FLOOR, tl.float32), 0.0, tl.zeros((COLUMNS,), tl.float32)
    await_inputs(OVERLAP, RUN_AHEAD)
    for at in range(start, stop, RESULTS):
        if FIXED_ORDER:
            for step in tl.static_range(RESULTS):  # unrolled, so that the loads do not wait for one another
                place, real = (at + step) * heads + head, at + step < stop
                peak, old, new = common_peak(peak, tl.load(stats + 2 * place, real, FLOOR))
                mass = tl.fma(mass, old, tl.load(stats + 2 * place + 1, real, 0.0) * new)
                mixed = tl.fma(mixed, old, tl.load(partial + place * COLUMNS + column, real, 0.0) * new)
        else:
            result = at + tl.arange(0, RESULTS)
            place, real = result * heads + head, result < stop
            peaks, masses = tl.load(stats + 2 * place, real, FLOOR), tl.load(stats + 2 * place + 1, real, 0.0)
            mixes = tl.load(partial + place[:, None] * COLUMNS + column[None, :], real[:, None], 0.0)
            peak, old, _ = common_peak(peak, tl.max(peaks))
            new = tl.exp2(peaks - peak)
            mass = mass * old + tl.sum(masses * new)
            mixed = mixed * old + tl.sum(mixes * new[:, None], 0)
    tl.store(out + (sequence * heads + head) * SIZE + column, mixed / mass, column < SIZE)
