"""The `check` and `prepare` commands."""

import json
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

log = logging.getLogger("vergence")
Model = Annotated[str, Argument(help="A checkpoint's folder, or a hub id.")]


def check(
    model: Model,
    tp: Annotated[int, Option("--tp", "--tensor-parallel-size", help="Ranks, for the memory that each needs.")] = 1,
    dtype: Annotated[str, Option(help="auto, float32, bfloat16 or float16, for the same.")] = "auto",
    deep: Annotated[bool, Option("--deep", help="Also read the weights: checksums, NaN and infinities.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the list.")] = False,
) -> None:
    """List every fault of a checkpoint, each with its remedy. Exit status 1 for an error."""
    import vergence_ckpt

    with _progress_bar(shown=deep) as progress:
        report = vergence_ckpt.check(model, tp=tp, dtype=dtype, deep=deep, progress=progress)
    print(json.dumps(report.to_json(), indent=2) if as_json else report)
    raise typer.Exit(int(not report.ok))


def prepare(
    model: Model,
    out: Annotated[Path, Argument(help="The folder to make. It must not exist yet.")],
    dtype: Annotated[str | None, Option(help="Convert to float32, bfloat16 or float16.")] = None,
    lora: Annotated[Path | None, Option(help="A PEFT adapter's folder, to merge.")] = None,
    overlay: Annotated[Path | None, Option(help="A folder whose files are laid on top.")] = None,
    shard_size: Annotated[
        str | None, Option("--shard-size", "--max-shard-size", help="The largest file of weights, such as 4GB.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, and write nothing.")] = False,
) -> None:
    """Write a repaired, self-contained copy of a checkpoint."""
    import vergence_ckpt

    plan = vergence_ckpt.plan(model, out, dtype=dtype, lora=lora, overlay=overlay, shard_size=shard_size)
    print(plan, flush=True)
    if dry_run:
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the partial copy is cleared away
    with _progress_bar(shown=True) as progress:
        findings = vergence_ckpt.prepare(plan, progress=progress)
    for finding in findings:
        log.warning("Warning: %s", finding)
    print(f"Wrote {plan.target}")


@contextmanager
def _progress_bar(shown: bool) -> Iterator[Callable[[str, float], None]]:
    """Where standard error is no terminal, a line for each tenth of the work."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console, tenths = Console(stderr=True), set()
    columns = (BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True, disable=not (shown and console.is_terminal)) as bar:
        task = bar.add_task("", total=1)

        def report(activity: str, share: float) -> None:
            bar.update(task, description=activity, completed=share)
            if shown and not console.is_terminal and int(10 * share) not in tenths:
                tenths.add(int(10 * share))
                log.info("%3d%% %s", 100 * share, activity)

        yield report
