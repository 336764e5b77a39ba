"""The `check` and `prepare` commands."""

import json
import logging
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ..progress import progress_bar

log = logging.getLogger("vergence")
Model = Annotated[str, Argument(help="A checkpoint's folder, or a hub id.")]
Revision = Annotated[str | None, Option(help="A hub model's branch, tag or commit.")]
ChatTemplate = Annotated[str | None, Option(metavar="FILE", help="A Jinja template in place of the checkpoint's.")]


def check(
    model: Model,
    tp: Annotated[int, Option("--tp", "--tensor-parallel-size", help="Ranks, for the memory that each needs.")] = 1,
    dtype: Annotated[str, Option(help="auto, float32, bfloat16 or float16, for the same.")] = "auto",
    deep: Annotated[bool, Option("--deep", help="Also read the weights: checksums, NaN and infinities.")] = False,
    revision: Revision = None,
    chat_template: ChatTemplate = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the list.")] = False,
) -> None:
    """List every fault of a checkpoint, each with its remedy. Exit status 1 for an error."""
    import vergence_ckpt

    with progress_bar(shown=deep) as progress:
        report = vergence_ckpt.check(
            model, tp=tp, dtype=dtype, deep=deep, revision=revision, chat_template=chat_template, progress=progress
        )
    print(json.dumps(report.to_json(), indent=2) if as_json else report)
    raise typer.Exit(int(not report.ok))


def prepare(
    model: Model,
    out: Annotated[Path, Argument(help="The folder to make. It must not exist yet.")],
    dtype: Annotated[str | None, Option(help="Convert to float32, bfloat16 or float16.")] = None,
    quantization: Annotated[str | None, Option(help="Round the language model to int8, int4 or fp8.")] = None,
    lora: Annotated[Path | None, Option(help="A PEFT adapter's folder, to merge.")] = None,
    overlay: Annotated[Path | None, Option(help="A folder whose files are laid on top.")] = None,
    shard_size: Annotated[
        str | None, Option("--shard-size", "--max-shard-size", help="The largest file of weights, such as 4GB.")
    ] = None,
    revision: Revision = None,
    chat_template: ChatTemplate = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, and write nothing.")] = False,
) -> None:
    """Write a repaired, self-contained copy of a checkpoint."""
    import vergence_ckpt

    plan = vergence_ckpt.plan(
        model,
        out,
        dtype=dtype,
        quantization=quantization,
        lora=lora,
        overlay=overlay,
        shard_size=shard_size,
        revision=revision,
        chat_template=chat_template,
    )
    print(plan, flush=True)
    if dry_run:
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the partial copy is cleared away
    with progress_bar() as progress:
        findings = vergence_ckpt.prepare(plan, progress=progress)
    for finding in findings:
        log.warning("Warning: %s", finding)
    print(f"Wrote {plan.target}")
