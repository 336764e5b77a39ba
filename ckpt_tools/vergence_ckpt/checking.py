"""`check`: every fault of a checkpoint, from its small files and its headers."""

import logging
import threading

from vergence import Options, SetupError
from vergence.inspection import (
    Family,
    Planner,
    checkpoint_defaults,
    family_of,
    in_units,
    select_device,
    shard,
    unheeded_settings,
)

from . import manifest
from .checksums import scan
from .draft import Draft
from .findings import LEVELS, Memory, Report, listing, some_of
from .processor_files import supply_processor_files
from .progress import Meter, Progress
from .prompts import check_prompts
from .side_files import check_side_files
from .small_files import check_small_files
from .tensors import check_dtype, check_weights
from .weight_files import take_inventory

log = logging.getLogger("vergence")
_ANY_BUDGET = 2**60


def check(
    model: str,
    *,
    tp: int = 1,
    dtype: str = "auto",
    deep: bool = False,
    revision: str | None = None,
    chat_template: str | None = None,
    progress: Progress | None = None,
    cancel: threading.Event | None = None,
) -> Report:
    """Only `deep` reads the weights, and nothing downloads them. Raises only if there is no such folder or model."""
    options = Options.parse(model=model, tp=tp, dtype=dtype, revision=revision, chat_template=chat_template)
    draft, meter, memory = (
        Draft(str(options.model), options.revision, options.chat_template),
        Meter(progress, cancel),
        None,
    )
    meter.advance("Reading the small files and the headers")
    family = examine(draft, may_read=deep)
    known = manifest.known_checksums(draft)
    manifest.verify_small_files(draft, known, "error" if deep else "warning")
    if family:
        check_dtype(draft)
        with draft.reporting():
            memory = _memory(draft, family, options)
    if deep:
        _read_weights(draft, family, known, memory.dtype if memory else options.dtype, meter)
    findings = sorted(draft.findings, key=lambda finding: LEVELS.index(finding.level))
    return Report(draft.name, family.title if family else None, findings, memory)


def refuse_faults(options: Options) -> None:
    """Raises one `SetupError` that lists every error, or else logs the warnings. The engine adds its own notes."""
    model = options.model or Options.DEFAULT_MODELS[select_device(options).type]
    draft = Draft(model, options.revision, options.chat_template, options.model_impl)
    if family := examine(draft, may_read=False, with_weights=not options.random_weights):
        with draft.reporting():
            shard(family.decoder, 0, options.tp, options.deterministic)
    manifest.verify_small_files(draft, manifest.known_checksums(draft), "warning")
    if draft.errors:
        raise SetupError(listing(draft.errors))
    for finding in draft.findings:
        if finding.level == "warning" and not (family and finding.message in family.notes):
            log.warning("Warning: %s", finding)


def examine(draft: Draft, may_read: bool, with_weights: bool = True) -> Family | None:
    """Makes the checks that `check`, `serve` and `prepare` share, and mends the draft on the way."""
    try:
        check_small_files(draft)
        if with_weights:
            take_inventory(draft, may_read)
        family = _describe(draft)
        if family:
            check_side_files(draft, family)
        if family and with_weights:
            family = check_weights(draft, family, may_read)
        with draft.reporting():
            checkpoint_defaults(draft.generation_config)
        check_prompts(draft, family)
    except OSError as error:
        raise SetupError(f"{error.filename or draft.name} cannot be read: {error.strerror}.") from error
    return family


def _describe(draft: Draft) -> Family | None:
    """None if config.json is too faulty to set anything against it."""
    family = None
    if draft.has("config.json"):
        with draft.reporting():
            supply_processor_files(draft)
            family = family_of(draft)
    if "config.json" in draft.faulty:
        family = None
    if family is None and draft.weights:
        draft.add("note", "The tensors were not set against config.json.", "Check again once the errors are mended.")
    unheeded = unheeded_settings(draft.generation_config)
    for setting in unheeded:
        draft.add("warning", setting, "Remove the setting if the model does not need it.")
    for note in family.notes if family else ():
        if note not in unheeded:
            draft.add("note", note)
    return family


def _memory(draft: Draft, family: Family, options: Options) -> Memory:
    dtype = options.dtype if options.dtype != "auto" else draft.auto_dtype()
    parts = [shard(family.decoder, rank, options.tp, False) for rank in range(options.tp)]
    planner = Planner(options, family, parts, (dtype, dtype), on_gpu=True, fused=True)
    plan = planner.plan(_ANY_BUDGET, family.vision.own_range.most if family.vision else 0)
    cache = plan.request_bytes(plan.max_length) - plan.state_bytes
    ranks = f"each of {options.tp} ranks" if options.tp > 1 else "one rank"
    state = f" Each request's recurrent state takes {in_units(plan.state_bytes)}." if plan.state_bytes else ""
    draft.add(
        "note",
        f"In {dtype}, {ranks} holds {in_units(plan.weights)} of weights. A full context of {plan.max_length:,} tokens "
        f"takes {in_units(cache)} more, and working space on a GPU up to {in_units(plan.working)}.{state}",
    )
    return Memory(dtype, options.tp, plan.weights, plan.working, plan.max_length, cache)


def _read_weights(
    draft: Draft, family: Family | None, known: dict[str, manifest.Entry], dtype: str, meter: Meter
) -> None:
    if remote := draft.inventory.remote:
        message = f"The values in {some_of(remote)} were not read, since a check downloads no weights."
        draft.add("warning", message, f"Run `hf download {draft.name}` first.")
    files = [file for file in draft.inventory.files if file not in remote and file not in draft.inventory.damaged]
    weights = [weight for weight in draft.weights.values() if weight.file in files]
    meter.total = sum(weight.size for weight in weights) + sum(manifest.large_files(draft, known).values())
    scans = {}
    for file in files:
        tensors = [weight.stored for weight in weights if weight.file == file]
        scans[file] = scan(tensors, family.buffers if family else "(?!)", meter, f"Reading {file}")
        draft.findings += scans[file].faults(file)
        if dtype == "float16" and (large := scans[file].beyond_float16):
            message = f"{file} has values too large for float16 in {some_of(large)}."
            draft.add("error", message, "Choose bfloat16 or float32.")
    manifest.verify_weights(draft, known, meter, scans)
