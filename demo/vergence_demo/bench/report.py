"""The benchmark's figures: kept as JSON, told as they come, and printed as a table."""

import json
import logging
import statistics
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from .rows import ROWS, share

FORMAT = 1
log = logging.getLogger("vergence")
Json = dict[str, Any]


class Report:
    """Every change reaches `file` at once, so a run that is cut short leaves all that it measured."""

    def __init__(self, file: Path | None) -> None:
        self.facts: Json = {}
        self.runs: dict[str, list[float]] = {}
        self.failed = False  # one of our own rows did
        self._limits: dict[str, float] = {}
        self._tried: dict[str, dict[str, float]] = {}
        self._notes: list[str] = []
        self._file = file

    def add(self, row: str, figures: list[float], variant: str | None = None) -> None:
        """A `variant` is one of transformers' configurations."""
        median = statistics.median(figures)
        if variant:
            self._tried.setdefault(row, {})[variant] = median
        else:
            self.runs[row] = figures
        whose = f" in transformers ({variant})" if variant else ""
        log.info("%s%s: %s %s (%s)", row, whose, number(median), ROWS[row].unit, " ".join(map(number, figures)))
        self.save()

    def set_limits(self, ceilings: dict[str, float], limits: dict[str, float]) -> None:
        """A limit that one of its row's runs has passed is no limit, and is left out."""
        self.facts["ceilings"] = ceilings
        log.info("Limits: %s", ", ".join(f"{row} {number(limit)}" for row, limit in limits.items()) or "none")
        for row, limit in limits.items():
            if all(share(figure, limit, ROWS[row].unit) <= 1 for figure in self.runs.get(row, ())):
                self._limits[row] = limit
            else:
                self.note(f"{row} has no limit: it outran the measured ceilings. Was the machine busy meanwhile?")
        self.save()

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)
            log.warning("%s", text)
            self.save()

    def save(self) -> None:
        if self._file:
            self._file.write_text(json.dumps(self.to_json(), indent=2) + "\n")

    def to_json(self) -> Json:
        rows = [self._row(name) for name in ROWS if name in self.runs]
        return {"format": FORMAT, **self.facts, "rows": rows, "notes": self._notes}

    def _row(self, name: str) -> Json:
        title, unit, baseline = ROWS[name]
        figure, tried, limit = statistics.median(self.runs[name]), self._tried.get(name, {}), self._limits.get(name)
        part = limit and share(figure, limit, unit)
        if baseline in self.runs:
            limit = statistics.median(self.runs[baseline])
            part = share(figure, limit, unit)
            limit = limit if part <= 1 else None  # unlike the hardware, a baseline can be passed
        best = (max if unit == "tok/s" else min)(tried, key=tried.__getitem__, default="")
        theirs = tried.get(best)
        return {
            **{"name": name, "title": title.format_map(self.facts["workload"]), "unit": unit},
            **{"figure": figure, "runs": self.runs[name]},
            **{"transformers": theirs, "transformers_best": best or None, "transformers_tried": tried},
            **{"ratio": theirs and figure / theirs, "limit_ratio": theirs and limit and limit / theirs},
            **{"limit": limit, "share": part, "baseline": baseline if baseline in self.runs else None},
        }


def number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_table(report: Json) -> None:
    rows = report["rows"]
    columns = {
        "the server" if "endpoint" in report else "Vergence": [number(row["figure"]) for row in rows],
        "transformers' best": [
            f"{number(row['transformers'])} ({row['transformers_best']})" if row["transformers"] else "" for row in rows
        ],
        "ratio": [number(row["ratio"]) for row in rows],
        "limit": ["" if row["baseline"] else number(row["limit"]) for row in rows],
        "limit's ratio": [number(row["limit_ratio"]) for row in rows],
        "share": [f"{row['share']:.0%} of {row['baseline'] or 'limit'}" if row["share"] else "" for row in rows],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    table = Table("name", "row", title=Text(f"{report['model']} on {report['device']}"))
    for heading in columns:
        table.add_column(heading, justify="right")
    for row, *cells in zip(rows, *columns.values(), strict=True):
        table.add_row(row["name"], Text(f"{row['title']}, {row['unit']}"), *map(Text, cells))
    console = Console(width=None if Console().is_terminal else 160, markup=False, highlight=False)
    console.print(table)
    for line in (*_captions(report), *report["notes"]):
        console.print(line)


def _captions(report: Json) -> list[str]:
    lines, request = [], report["request"]
    if request["tokens"]:
        image = f", {request['image_tokens']:,} of them for the image" if request.get("image_tokens") else ""
        lines.append(f"The usual request has {request['tokens']:,} tokens{image}.")
    if tokens := request.get("text_tokens"):
        lines.append(f"A text request has {tokens} tokens, and its reply {report['workload']['text_reply_tokens']}.")
    if ceilings := report.get("ceilings"):
        speeds = f"{ceilings['bytes_a_second'] / 1e9:,.0f} GB/s and {number(ceilings['flop_a_second'] / 1e12)} TFLOP/s"
        lines.append(f"Limits are from a measured {speeds}.")
    if reference := report.get("reference"):
        lines.append(f"Ratios are to transformers {reference['version']} in {reference['dtype']}.")
    return lines
