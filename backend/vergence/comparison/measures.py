"""The arithmetic of a comparison. docs/compare.md gives the reasoning."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from .report import Candidate, Comparison, Position

BAND = Comparison.BAND
EPSILON = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
FLIP_SHARE = 0.5  # of what reversing all near ties of experts does, counts as noise: a run reverses only some
_CANDIDATES = 5
_ROWS_AN_OUTLIER = 256


def distance(rows: np.ndarray, exact: np.ndarray) -> float:
    """The root mean square, over the rows that both have, of each row's relative error; infinite if not finite.

    Row by row, because a few tokens carry activations a thousand times the others', and would drown them out.
    Without the worst row in every 256, because a trained tower amplifies rounding a hundredfold in a patch or two.
    """
    count = min(len(rows), len(exact))
    if not np.isfinite(rows).all():
        return math.inf
    if not count:
        return 0.0
    lengths = np.linalg.norm(exact[:count], axis=1)
    errors = np.linalg.norm(rows[:count] - exact[:count], axis=1) / np.maximum(lengths, 1e-30)
    return float(np.sqrt(np.mean(np.sort(errors)[: count - count // _ROWS_AN_OUTLIER] ** 2)))


def first_difference(ours: Sequence[object], theirs: Sequence[object]) -> int | None:
    differing = (index for index, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1])
    return next(differing, None if len(ours) == len(theirs) else min(len(ours), len(theirs)))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def best(scores: np.ndarray, count: int) -> np.ndarray:
    top = np.argpartition(-scores, count - 1)[:count]
    return top[np.lexsort((top, -scores[top]))]


def penalised(logits: np.ndarray, earlier: list[int], penalty: float) -> np.ndarray:
    scores = logits.copy()
    scores[earlier] = np.where(scores[earlier] > 0, scores[earlier] / penalty, scores[earlier] * penalty)
    return scores


def rounding_shift(exact: np.ndarray, *rounded: np.ndarray) -> float:
    """How far rounding moved the likeliest tokens' logits against one another."""
    top = best(exact, 2 * _CANDIDATES)
    shifts = (row[top] - exact[top] for row in rounded if np.isfinite(row).all())
    return max((float(np.ptp(shift)) for shift in shifts), default=0.0)


def position(token: int, ours: np.ndarray, theirs: np.ndarray, shift: float, spell: Callable[[int], str]) -> Position:
    """Both sides' logits after the same tokens."""
    ours, theirs = log_softmax(ours), log_softmax(theirs)
    our_top, their_top = best(ours, _CANDIDATES), best(theirs, _CANDIDATES)
    return Position(
        token_id=token,
        kl=max(0.0, float(np.exp(theirs) @ (theirs - ours))),
        agree=bool(our_top[0] == their_top[0]),
        margin=float(theirs[their_top[0]] - theirs[their_top[1]]),
        rounding=shift,
        candidates=[
            Candidate(token, spell(token), float(ours[token]), float(theirs[token]))
            for token in dict.fromkeys([*their_top.tolist(), *our_top.tolist()])
        ],
    )
