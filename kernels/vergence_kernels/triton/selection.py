"""Finds a row's largest values without sorting it. One program takes one row.

The k-th largest of the maxima of a few thousand lanes is a floor for the k largest values, and hardly more than k
lie above it. One pass copies those to a *shortlist*, on which the exact work is cheap.
"""

import triton
import triton.language as tl

SHORTLIST = tl.constexpr(4096)  # entries. With more, which takes a large k or many ties, the whole row serves
SHORT_TILE = tl.constexpr(512)
_SIGN, _KEY_OF_LOWEST = tl.constexpr(0x80000000), tl.constexpr(0x00800000)


@triton.jit
def load_tile(values: tl.tensor, start: int, count: int, TILE: tl.constexpr) -> tl.tensor:
    index = start + tl.arange(0, TILE)
    return tl.load(values + index, index < count, float("-inf"))


@triton.jit
def load_ids(ids: tl.tensor, start: int, count: int, TILE: tl.constexpr) -> tl.tensor:
    """Without `ids`, the values are a whole row."""
    index = start + tl.arange(0, TILE)
    if ids is not None:
        index = tl.load(ids + index, index < count, 0)
    return index


@triton.jit
def _key(x: tl.tensor) -> tl.tensor:
    """An unsigned integer that is ordered as the float is."""
    bits = x.to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 | -_SIGN)).to(tl.uint32, bitcast=True)


@triton.jit
def _value(key: tl.tensor) -> tl.tensor:
    """The float of a key, but never below the lowest finite one."""
    bits = tl.where(key < _KEY_OF_LOWEST, _KEY_OF_LOWEST, key).to(tl.uint32).to(tl.int32, bitcast=True)
    return (bits ^ (~bits >> 31 | -_SIGN)).to(tl.float32, bitcast=True)


@triton.jit
def kth_largest(values: tl.tensor, count: int, k: int, TILE: tl.constexpr) -> tl.tensor:
    """Settles its key bit by bit, from the top."""
    key, bit = tl.zeros((), tl.uint32), tl.full((), _SIGN, tl.uint32)
    for _ in range(32):
        reaching = tl.zeros((TILE,), tl.int32)
        for start in range(0, count, TILE):
            reaching += (_key(load_tile(values, start, count, TILE)) >= key | bit).to(tl.int32)
        key = tl.where(tl.sum(reaching) >= k, key | bit, key)
        bit = bit >> 1
    return _value(key)


@triton.jit
def shortlist(
    row: tl.tensor, values: tl.tensor, ids: tl.tensor, k: int, SIZE: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Copies the row's `k` largest finite values, and maybe some more, in any order. Returns how many it found.

    `ids` has one word more than `SHORTLIST`, for the counter.
    """
    counter = ids + SHORTLIST
    tl.store(counter, 0)
    maxima = tl.full((TILE,), float("-inf"), tl.float32)
    for start in tl.range(0, SIZE, TILE, num_stages=3):
        maxima = tl.maximum(maxima, load_tile(row, start, SIZE, TILE))
    keys, key, bit = _key(maxima), tl.zeros((), tl.uint32), tl.full((), _SIGN, tl.uint32)
    for _ in range(22):  # the lowest bits would hardly shorten the list
        key = tl.where(tl.sum((keys >= key | bit).to(tl.int32)) >= k, key | bit, key)
        bit = bit >> 1
    floor, found = _value(key), tl.zeros((TILE,), tl.int32)
    tl.debug_barrier()
    for start in tl.range(0, SIZE, TILE, num_stages=3):
        x = load_tile(row, start, SIZE, TILE)
        listed = x >= floor
        place = tl.atomic_add(counter + tl.zeros((TILE,), tl.int32), 1, listed, sem="relaxed", scope="cta")
        tl.store(values + place, x, listed & (place < SHORTLIST))
        tl.store(ids + place, start + tl.arange(0, TILE), listed & (place < SHORTLIST))
        found += listed.to(tl.int32)
    tl.debug_barrier()
    return tl.sum(found)


@triton.jit
def keep_better(best: tl.tensor, best_ids: tl.tensor, x: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Lane by lane. Among equals the lower id wins, so the order of a shortlist does not matter."""
    better = (x > best) | ((x == best) & (ids < best_ids))
    return tl.where(better, x, best), tl.where(better, ids, best_ids)


@triton.jit
def best_lane(best: tl.tensor, best_ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    peak = tl.max(best)
    return peak, tl.min(tl.where(best == peak, best_ids, 0x7FFFFFFF))
