"""Runs a batch job for each setting, scores the answers, and picks the cheapest setting that keeps the score."""

import hashlib
import itertools
import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from ..batch.job import Batch
from ..batch.listing import Inputs, Listing, PathName
from ..batch.records import BatchProgress, Record
from ..engine import Engine
from ..errors import RequestError
from ..options import Options
from . import scoring
from .expected import Values, plain_id, read_expected
from .report import VERSION, Setting, Tuning

log = logging.getLogger("vergence")

TRIABLE = ("max_pixels", "dtype", "vision_dtype", "quantization", "model")
MOST_SETTINGS = 64
_AS_FAST = 1.1  # times this close differ by noise, and then pixels and memory decide
_REPLY_ROOM = 1024  # tokens beside a picture's, in the figure for memory

Borrow = Callable[[Options], AbstractContextManager[Engine]]


@dataclass(frozen=True)
class _Run:
    options: dict[str, Any]
    records: dict[str, Record]
    seconds: float
    memory: int


def tune(
    options: Options,
    inputs: Inputs,
    *,
    prompt: str,
    tries: Mapping[str, Sequence[Any]],
    schema: Mapping[str, Any] | type | None = None,
    expected: PathName | None = None,
    keep: float = 0.98,
    runs: PathName | None = None,
    start: Callable[[Options], Engine] = Engine.from_options,
    borrow: Borrow | None = None,
    watch: Callable[[BatchProgress], None] = lambda progress: None,
    **settings: Any,
) -> Tuning:
    """`options` are the baseline. It is set against every combination of `tries`, whose keys are `Options`' names.

    The answers are kept in the folder `runs`, from which a later call goes on. `settings` are `Batch`'s.
    Each setting gets a new engine from `start`; or, with `borrow`, a running one that has its options but `max_pixels`.
    """
    if not (isinstance(keep, int | float) and 0 < keep <= 1):
        raise RequestError(f"keep is a share of the baseline's score, above 0 and up to 1, not {keep!r}.", "keep")
    combinations = _combinations(options, tries)
    values = read_expected(Path(expected).expanduser()) if expected else None
    notes = _unmatched(values, set(map(plain_id, Listing(inputs, settings.get("pages")).items))) if values else []
    with TemporaryDirectory(prefix="vergence-") as scratch:
        folder, asked = Path(runs or scratch).expanduser(), settings | {"prompt": prompt, "schema": schema}
        runs_in_turn = (_run(options, one, inputs, asked, folder, start, borrow, watch) for one in combinations)
        baseline = next(runs_in_turn)
        judge = _Judge(baseline, values, schema is not None)  # which refuses values that fit no field
        others = list(map(judge.row, runs_in_turn))
    answers = {name: _answer(baseline.records[name]) for one in others for name in one.changed}
    first = replace(judge.row(baseline), answers=answers)
    cheapest = _cheapest([one for one in (first, *others) if one.score >= keep * first.score]) if first.score else first
    return Tuning(first, others, cheapest, notes + judge.notes(first, others))


def _cheapest(settings: list[Setting]) -> Setting:
    """On one engine fewer image tokens are cheaper, whatever a busy machine or a cache did to the clock."""
    by_engine: dict[str, Setting] = {}
    for one in sorted(settings, key=lambda one: one.image_tokens):
        by_engine.setdefault(repr(one.options | {"max_pixels": None}), one)
    slowest = _AS_FAST * min(one.seconds for one in by_engine.values())
    fast = (one for one in by_engine.values() if one.seconds <= slowest)
    return min(fast, key=lambda one: (one.image_tokens, one.memory))


def _answer(record: Record) -> str:
    return f"Failed: {record.error}" if record.error else record.text or ""


def _combinations(options: Options, tries: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """The baseline's comes first."""
    if unknown := [name for name in tries if name not in TRIABLE]:
        raise RequestError(f"{unknown[0]!r} cannot be tried. These can: {', '.join(TRIABLE)}.", "tries")
    choices = {
        name: dict.fromkeys([getattr(options, name), *(getattr(Options.parse(**{name: one}), name) for one in values)])
        for name, values in tries.items()
    }
    if not 1 < (count := math.prod(map(len, choices.values()))) <= MOST_SETTINGS:
        raise RequestError(f"That makes {count - 1} settings to try. It takes 1 to {MOST_SETTINGS - 1}.", "tries")
    combinations = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
    for changes in combinations:
        Options.parse(**vars(options) | changes)
    return combinations


def _unmatched(values: dict[str, Values], ids: set[str]) -> list[str]:
    if not ids & values.keys():
        examples = f"It has {next(iter(values))!r}, and they are named like {min(ids)!r}."
        raise RequestError(f"No id in the expected file is an item's. {examples}", "expected")
    lacking = {"items have no expected value, and are not scored": ids - values.keys()}
    lacking["ids in the expected file are no item's"] = values.keys() - ids
    return [f"{len(some):,} {words}, such as {min(some)!r}." for words, some in lacking.items() if some]


def _run(
    baseline: Options,
    changes: dict[str, Any],
    inputs: Inputs,
    asked: dict[str, Any],
    folder: Path,
    start: Callable[[Options], Engine],
    borrow: Borrow | None,
    watch: Callable[[BatchProgress], None],
) -> _Run:
    """What a run cost is kept beside its records, for when none is left to do."""
    options, engines = replace(baseline, **changes), list[Engine]()
    if options.model != baseline.model:  # these were meant for the baseline's
        options = replace(options, revision=None, chat_template=None)
    name = hashlib.sha256(repr([getattr(options, name) for name in TRIABLE]).encode()).hexdigest()[:12]
    log.info("Trying %s...", ", ".join(f"{name} = {value}" for name, value in changes.items()))

    def started(options: Options) -> Engine:
        engines.append(engine := start(options))
        engine.warm_up()
        return engine

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RequestError(f"{folder} cannot be made: {error.strerror}.", "runs") from error
    out, noted, records = folder / f"{name}.jsonl", folder / f"{name}.cost.json", dict[str, Record]()
    cost = {"version": VERSION, "rate": 0.0, "timed": 0, "memory": 0}
    with suppress(OSError, ValueError, TypeError):
        cost |= json.loads(noted.read_bytes())
    with ExitStack() as held:
        if borrow:
            engines.append(held.enter_context(borrow(options)))
            asked = asked | {"max_pixels": options.max_pixels}
        job = Batch(engines[0] if borrow else options, inputs, out=out, start=started, top_logprobs=2, **asked)
        held.enter_context(job)
        for record in job:
            records[record.id] = record
            watch(progress := job.progress)
            if progress.rate:
                largest = record.image_tokens
                memory = max(int(cost["memory"]), engines[0].estimate.memory(largest, largest + _REPLY_ROOM))
                if (timed := progress.done - progress.resumed) >= cost["timed"]:  # the longer run measures better
                    cost |= {"rate": progress.rate, "timed": timed}
                (draft := noted.with_suffix(".draft")).write_text(json.dumps(cost := cost | {"memory": memory}))
                draft.replace(noted)
    if not cost["rate"] and not all(record.error for record in records.values()):
        raise RequestError(
            f"{noted}, which says what these answers cost, is lost. Delete {out} to run them again.", "runs"
        )
    return _Run(changes, records, len(records) / cost["rate"] if cost["rate"] else 0.0, int(cost["memory"]))


class _Judge:
    def __init__(self, baseline: _Run, values: dict[str, Values] | None, by_field: bool) -> None:
        self._baseline, self._values, self._by_field = baseline.records, values, by_field
        self._failed = [record for record in baseline.records.values() if record.error]
        self._ids = [name for name, one in baseline.records.items() if not one.error]
        self._ids = [name for name in self._ids if values is None or plain_id(name) in values]
        if not self._ids:
            cause = f" {self._failed[0].id!r}: {self._failed[0].error}" if self._failed else ""
            raise RequestError(f"The baseline answered no item that can be scored.{cause}", "inputs")
        answered = {name for record in baseline.records.values() for name in scoring.fields_of(record)}
        if values and by_field:  # a column's heading may be in another case
            spelt = {name.casefold(): name for name in answered} | {name: name for name in answered}
            self._values = values = {
                id: {spelt.get(name) or spelt.get(name.casefold(), name): value for name, value in own.items()}
                for id, own in values.items()
            }
        self._columns = sorted({name for own in (values or {}).values() for name in own})
        wanted = set(self._columns) if by_field and answered else set()
        if strange := sorted(name for name in wanted - answered if not any(map(str.isdigit, name.split(".")))):
            fields = ", ".join(sorted(answered)[:12])
            raise RequestError(
                f"The expected {strange[0]!r} is no field of the answers. These are: {fields}.", "expected"
            )

    def row(self, run: _Run) -> Setting:
        records, usual = run.records, self._baseline
        scores, usual_scores = self._scores(records), self._scores(usual)
        both = sorted(usual.keys() & records.keys())
        changed = [name for name in both if scoring.against_answer(records[name], usual[name]) < 1]
        verdict = "worse" if sum(scores) < sum(usual_scores) else "better"
        if scoring.odds_of_chance(scores, usual_scores) > scoring.CHANCE:
            verdict = "same" if scores == usual_scores else "within chance"
        tokens = sum(record.image_tokens for record in records.values())
        ties = [name for name in changed if scoring.is_near_tie(records[name], usual[name])]
        answers = {name: _answer(records[name]) for name in changed}
        return Setting(run.options, fmean(scores), changed, run.seconds, tokens, run.memory, verdict, ties, answers)

    def notes(self, baseline: Setting, others: list[Setting]) -> list[str]:
        notes = [f"The baseline failed on {len(self._failed):,} items, which are not scored."] * bool(self._failed)
        if self._values is None:
            notes.append("With no expected values, the score is the agreement with the baseline, which may be wrong.")
            notes += ["With no schema either, any rewording counts as a change."] * (not self._by_field)
        elif len(self._columns) > 1 and not self._by_field:
            notes.append(f"A reply is to hold the values of all these columns: {', '.join(self._columns[:12])}.")
        notes += ["The baseline got nothing right, so there is no score to keep."] * (not baseline.score)
        if any(one.verdict == "within chance" for one in others):
            notes.append(f'"Within chance": {len(self._ids):,} items are too few to tell that from the baseline.')
        return notes

    def _scores(self, records: dict[str, Record]) -> list[float]:
        own = {name: records.get(name) or Record(name, error="It is gone.") for name in self._ids}
        if self._values is None:
            return [scoring.against_answer(record, self._baseline[name]) for name, record in own.items()]
        return [scoring.against_values(one, self._values[plain_id(name)], self._by_field) for name, one in own.items()]
