"""Scores one answer, and tells a difference between two settings from chance."""

import math
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from ..batch.records import Record
from ..batch.tables import heading
from .expected import Values

CHANCE = 0.05
_NEAR_TIE = 0.1  # between two log-probabilities: about what 16 or 8 bits move them by
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?(e[-+]\d{1,3})?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([ ',.])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")  # or three decimals: nobody can tell


def fields_of(record: Record) -> Values:
    return {heading(pointer): value for pointer, value in record.fields().items()}


def against_values(record: Record, expected: Values, by_field: bool) -> float:
    """The share of them that it has. Without a schema, a reply that holds a value anywhere has it."""
    if by_field:
        own = fields_of(record)
        return sum(name in own and _same(own[name], value) for name, value in expected.items()) / len(expected)
    return sum(_holds(record.text or "", value) for value in expected.values()) / len(expected)


def against_answer(record: Record, other: Record) -> float:
    """The share of fields that the two have alike; or, without a schema, whether their words are."""
    if record.error or other.error:
        return float(bool(record.error and other.error))
    ours, theirs = record.fields(), other.fields()
    if not (ours or theirs):
        return float((record.text or "").split() == (other.text or "").split())
    return sum(name in theirs and theirs[name] == value for name, value in ours.items()) / len(ours | theirs)


def odds_of_chance(scores: Sequence[float], baseline: Sequence[float]) -> float:
    """A sign test: how often a coin would split the items that differ at least so unevenly."""
    worse, better = (sum(sign * (a - b) > 0 for a, b in zip(scores, baseline, strict=True)) for sign in (-1, 1))
    return sum(math.comb(worse + better, count) for count in range(min(worse, better) + 1)) / 2 ** (worse + better)


def is_near_tie(record: Record, baseline: Record) -> bool:
    """Whether, where the two part, the baseline nearly chose the other's token."""
    for ours, theirs in zip(record.logprobs or (), baseline.logprobs or (), strict=False):
        if ours["token"] != theirs["token"]:
            rivals = (one["logprob"] for one in theirs["top_logprobs"] if one["token"] == ours["token"])
            return theirs["logprob"] - next(rivals, -math.inf) < _NEAR_TIE
    return False


def _same(value: Any, expected: Any) -> bool:
    ours, theirs = _plain(value), _plain(expected)
    return ours == theirs or ((number := _number(ours)) is not None and number == _number(theirs))


def _number(words: str) -> Decimal | None:
    """A spreadsheet drops a number's outer zeros, and may mark its thousands or write its point as a comma."""
    if not _NUMBER.fullmatch(words) and (grouped := _GROUPED.fullmatch(words)):
        words = words.replace(grouped[1], "")
    return Decimal(words.replace(",", ".")) if _NUMBER.fullmatch(words) and not _THOUSANDS.fullmatch(words) else None


def _holds(text: str, expected: Any) -> bool:
    if _NUMBER.fullmatch(words := _plain(expected)) or _GROUPED.fullmatch(words):
        return any(_same(number, words) for number in re.findall(r"(?<![\w.,])-?\d+(?:[.,]\d+)*", _plain(text)))
    # Only scripts that put spaces between words have a word's edge.
    return bool(re.search(rf"(?<![a-z0-9]){re.escape(words)}(?![a-z0-9])", _plain(text)))


def _plain(value: Any) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split())
