"""The `bench` command."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from vergence import Options, RequestError

from ..bench.report import Report, print_table
from ..bench.rows import ROWS
from .flags import with_engine_flags

_COMPILED_ROWS = {"none": (), "decode": ("decode",), "all": ("decode", "batch")}


@with_engine_flags
def bench(
    options: Options,
    rows: Annotated[str | None, Option(help=f"Only these, with commas between: {', '.join(ROWS)}.")] = None,
    reference: Annotated[bool, Option(help="Also measure transformers.")] = True,
    reference_rows: Annotated[str | None, Option(help="Measure transformers in only these of the rows.")] = None,
    compiled: Annotated[
        str, Option("--compile", help="The rows for which transformers is also compiled on a GPU: none, decode or all.")
    ] = "decode",
    repeats: Annotated[
        int | None, Option(min=1, help="Runs for each median. Default: what fits in a few seconds, nine at most.")
    ] = None,
    endpoint: Annotated[str | None, Option(help="An OpenAI-compatible server, in the engine's place.")] = None,
    endpoint_model: Annotated[str | None, Option(help="The model's name there. Default: the first it lists.")] = None,
    endpoint_key: Annotated[str | None, Option(help="Its API key. Default: $VERGENCE_ENDPOINT_KEY.")] = None,
    save: Annotated[Path | None, Option(help="Write the JSON to this new file, again after each figure.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Measure speed and memory, beside transformers and the hardware's limit. Exit status 1 if a row failed."""
    only, theirs = _named(rows), _named(reference_rows)
    if theirs and (endpoint or not reference):
        raise RequestError("--reference-rows needs transformers' side.")
    if compiled not in _COMPILED_ROWS:
        raise RequestError(f"Unknown --compile {compiled!r}. Choose one of: {', '.join(_COMPILED_ROWS)}.")
    if compiled == "all" and (endpoint or not reference or options.device == "cpu"):
        raise RequestError("--compile all needs transformers' side on a GPU.")
    if save and (save.exists() or not save.parent.is_dir()):
        raise RequestError(f"--save {save} must be a new file in an existing folder.")
    if endpoint is None and (endpoint_model or endpoint_key):
        raise RequestError("--endpoint-model and --endpoint-key need --endpoint.")
    for_requests = Options(model=options.model, revision=options.revision, device=options.device)
    if endpoint is not None and options != for_requests:
        raise RequestError("--endpoint takes only --model and --device, with --revision, to choose the requests.")

    from ..bench.endpoint_side import KEY_VARIABLE
    from ..bench.run import OF_TRANSFORMERS, Run

    measured = [row for row in OF_TRANSFORMERS if row in (only or ROWS)]
    if lacking := [row for row in theirs if row not in measured]:
        raise RequestError(f"transformers has no row {lacking[0]!r} here. It has: {', '.join(measured) or 'none'}.")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that our server is cleared away
    run = Run(report := Report(save), only, repeats)
    if endpoint is None:
        run.of_engine(options, (theirs or measured) if reference else [], _COMPILED_ROWS[compiled])
    else:
        run.of_endpoint(options, endpoint, endpoint_key or os.environ.get(KEY_VARIABLE), endpoint_model)
    report.save()
    if as_json:
        print(json.dumps(report.to_json(), indent=2))
    else:
        print_table(report.to_json())
    raise typer.Exit(int(report.failed))


def _named(rows: str | None) -> list[str]:
    names = [] if rows is None else [name.strip() for name in rows.split(",")]
    if unknown := [name for name in names if name not in ROWS]:
        raise RequestError(f"There is no row {unknown[0]!r}. The rows are: {', '.join(ROWS)}.")
    return names
