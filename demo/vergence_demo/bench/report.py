"""Runs the benchmark's rows, and prints them."""

import logging
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from rich.console import Console
from rich.table import Table

from vergence import SetupError
from vergence.core import Core
from vergence.errors import one_line
from vergence.options import Options

from .ceilings import limits, measure_ceilings
from .engine_side import EngineSide
from .transformers_side import TransformersSide, Variants
from .workload import Workload

log = logging.getLogger("vergence")


class Row(NamedTuple):
    title: str
    unit: str


ROWS = {
    "decode": Row("decode, one request", "tok/s"),
    "first_token": Row("first token", "ms"),
    "batch": Row("{batch} requests at once, {reply_tokens} tokens each", "s"),
    "follow_up": Row("first token of a follow-up", "ms"),
    "prepare": Row("decoding and resizing the file", "ms"),
    "large_first_token": Row("first token, 16,384-token image", "ms"),
    "large_memory": Row("its working memory and own caches", "GiB"),
    "large_pause": Row("longest pause that it causes another reply", "ms"),
}


def measure(options: Options, only: list[str], with_reference: bool, repeats: int) -> dict[str, Any]:
    if unknown := [name for name in only if name not in ROWS]:
        raise SetupError(f"There is no row {unknown[0]!r}. The rows are: {', '.join(ROWS)}.")

    def median(run: Callable[[], float]) -> float:
        run()  # to warm up
        return statistics.median(run() for _ in range(repeats))

    core = Core(options)
    try:
        workload = Workload.suited_to(core)
        ours = EngineSide(core, workload)
        runs = ours.rows()
        if lacking := [name for name in only if name not in runs]:
            raise SetupError(f"The row {lacking[0]!r} does not apply to this model, device and pixel limit.")
        prompts = {"first_token": ours.usual()} | (
            {"large_first_token": ours.large()} if workload.large_picture else {}
        )
        figures = {}
        for name in only or [name for name in ROWS if name in runs]:
            log.info("Measuring %s...", name)
            figures[name] = median(runs[name])
    finally:
        core.close()

    ceilings = measure_ceilings(core.device_type, core.decisions.setup.dtype)
    bounds = limits(core, workload, prompts, ceilings) if options.tp == 1 else {}
    theirs = TransformersSide(core, workload).rows() if with_reference else {}
    rows = []
    for name, figure in figures.items():
        title, unit = ROWS[name]
        tried, limit = _each_variant(name, theirs.get(name, {}), median), bounds.get(name)
        best = (max if unit == "tok/s" else min)(tried, key=tried.__getitem__, default="")
        rows.append(
            {
                **{"name": name, "title": title.format_map(vars(workload)), "unit": unit, "vergence": figure},
                **{"transformers": tried.get(best), "transformers_best": best, "transformers_tried": tried},
                **{"limit": limit, "share": limit and (figure / limit if unit == "tok/s" else limit / figure)},
            }
        )
    usual = prompts["first_token"]
    return {
        "engine": core.describe(),
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "request": {"image_tokens": usual.image_tokens, "text_tokens": len(usual.token_ids) - usual.image_tokens},
        "repeats": repeats,
        "ceilings": ceilings,
        "rows": rows,
    }


def _each_variant(row: str, variants: Variants, median: Callable[[Callable[[], float]], float]) -> dict[str, float]:
    figures = {}
    for name, run in variants.items():
        log.info("Measuring %s in transformers (%s)...", row, name)
        try:
            figures[name] = median(run)
        except Exception as error:  # its compiler or its memory may give out; the other figures still stand
            log.warning("That failed, and is left out: %s", one_line(error))
    return figures


def print_table(report: dict[str, Any]) -> None:
    def number(value: float | None) -> str:
        return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    request, ceilings = report["request"], report["ceilings"]
    table = Table(
        title=f"{request['image_tokens']:,} image tokens and {request['text_tokens']} of text; "
        f"median of {report['repeats']}",
        caption=f"Limits are from a measured {ceilings['bytes_a_second'] / 1e9:,.0f} GB/s "
        f"and {number(ceilings['flop_a_second'] / 1e12)} TFLOP/s.",
    )
    table.add_column("row")
    for heading in ("Vergence", "transformers' best", "limit", "share of limit"):
        table.add_column(heading, justify="right")
    for row in report["rows"]:
        theirs = f"{number(row['transformers'])} ({row['transformers_best']})" if row["transformers"] else ""
        share = f"{row['share']:.0%}" if row["share"] else ""
        table.add_row(f"{row['title']}, {row['unit']}", number(row["vergence"]), theirs, number(row["limit"]), share)
    Console(width=None if Console().is_terminal else 140).print(table)
