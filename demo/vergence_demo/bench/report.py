"""The benchmark's figures: kept as JSON, told as they come, and printed as a table."""

import json
import logging
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

FORMAT = 1
log = logging.getLogger("vergence")
Json = dict[str, Any]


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
    "files": Row("{batch} requests from files, in process", "tok/s"),
    "http": Row("{batch} streaming clients through HTTP", "tok/s"),
    "ready": Row("from the command to ready", "s"),
}


def share(figure: float | None, limit: float | None, unit: str) -> float | None:
    if not (figure and limit):
        return None
    return figure / limit if unit == "tok/s" else limit / figure


class Report:
    """Every change reaches `file` at once, so a run that is cut short leaves all that it measured."""

    def __init__(self, file: Path | None) -> None:
        self.facts: Json = {}
        self.limits: dict[str, float] = {}
        self.runs: dict[str, list[float]] = {}
        self.failed = False  # one of our own rows did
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

    def note(self, text: str) -> None:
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
        title, unit = ROWS[name]
        figure, tried, limit = statistics.median(self.runs[name]), self._tried.get(name, {}), self.limits.get(name)
        best = (max if unit == "tok/s" else min)(tried, key=tried.__getitem__, default="")
        theirs = tried.get(best)
        return {
            **{"name": name, "title": title.format_map(self.facts["workload"]), "unit": unit},
            **{"figure": figure, "runs": self.runs[name]},
            **{"transformers": theirs, "transformers_best": best or None, "transformers_tried": tried},
            **{"ratio": theirs and figure / theirs, "limit_ratio": theirs and limit and limit / theirs},
            **{"limit": limit, "share": share(figure, limit, unit)},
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
        "limit": [number(row["limit"]) for row in rows],
        "limit's ratio": [number(row["limit_ratio"]) for row in rows],
        "share of limit": [f"{row['share']:.0%}" if row["share"] else "" for row in rows],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    table = Table("row", title=Text(f"{report['model']} on {report['device']}"))
    for heading in columns:
        table.add_column(heading, justify="right")
    for row, *cells in zip(rows, *columns.values(), strict=True):
        table.add_row(Text(f"{row['title']}, {row['unit']}"), *map(Text, cells))
    console = Console(width=None if Console().is_terminal else 160, markup=False, highlight=False)
    console.print(table)
    for line in (*_captions(report), *report["notes"]):
        console.print(line)


def _captions(report: Json) -> list[str]:
    lines, request = [], report["request"]
    if request["tokens"]:
        image = f", {request['image_tokens']:,} of them for the image" if request.get("image_tokens") else ""
        lines.append(f"The usual request has {request['tokens']:,} tokens{image}.")
    if ceilings := report.get("ceilings"):
        speeds = f"{ceilings['bytes_a_second'] / 1e9:,.0f} GB/s and {number(ceilings['flop_a_second'] / 1e12)} TFLOP/s"
        lines.append(f"Limits are from a measured {speeds}.")
    if any(row["name"] == "http" and row["limit"] for row in report["rows"]):
        lines.append("The limit of the HTTP row is the row in process.")
    if reference := report.get("reference"):
        lines.append(f"Ratios are to transformers {reference['version']} in {reference['dtype']}.")
    return lines
