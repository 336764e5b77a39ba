"""Draws saved benchmarks as an SVG: python tools/plot_bench.py 2B=small.json 7B=large.json > bench.svg

A bar is a share of the hardware's limit or, further down, of the row that it is held against.
"""

import json
import sys
from html import escape
from pathlib import Path
from typing import Any

LEFT, BAR, LINE = 400, 420, 17
SIDES = {"figure": ("Vergence", "#2563eb"), "transformers": ("transformers", "#9ca3af")}


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="15" fill="{colour}"/>'


def has_baseline(row: dict[str, Any]) -> bool:
    return bool(row.get("baseline")) or row["name"] == "http"  # older files do not name that row's


def panel(rows: list[tuple[str, dict[str, Any]]], top: int, caption: str) -> tuple[list[str], int]:
    """The shapes of some labelled rows under one dashed line, and where they end."""
    shapes, y = [], top
    for label, row in rows:
        sides = [side for side in SIDES if row[side]]
        shapes.append(text(LEFT - 10, y + 12 + LINE * (len(sides) - 1) / 2, f"{label}: {row['title']}", "end"))
        for side in sides:
            share = row["share"] * (row[side] / row["figure"]) ** (1 if row["unit"] == "tok/s" else -1)
            width = min(share, 1) * BAR
            shapes += [bar(LEFT, y, width, SIDES[side][1]), text(LEFT + width + 6, y + 12, f"{share:.0%}")]
            y += LINE
        y += 10
    shapes.append(f'<path d="M{LEFT + BAR} {top - 8}V{y - 4}" stroke="#111827" stroke-dasharray="4"/>')
    return [*shapes, text(LEFT + BAR, y + 12, caption, "end")], y + 40


def main(arguments: list[str]) -> None:
    if not arguments or not all("=" in argument for argument in arguments):
        sys.exit(__doc__)
    reports = {label: json.loads(Path(file).read_bytes()) for label, file in (a.split("=", 1) for a in arguments)}
    rows = [(label, row) for label, report in reports.items() for row in report["rows"] if row["share"]]
    shapes, y = [], 50
    for index, (name, colour) in enumerate(SIDES.values()):
        shapes += [bar(LEFT + 110 * index, 12, 15, colour), text(LEFT + 110 * index + 20, 24, name)]
    for relative, caption in ((False, "the hardware's limit"), (True, "the same requests, greedy or in process")):
        if chosen := [(label, row) for label, row in rows if has_baseline(row) == relative]:
            drawn, y = panel(chosen, y, caption)
            shapes += drawn
    size = f'width="{LEFT + BAR + 50}" height="{y - 16}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">')
    print(f'<rect {size} fill="white"/>', *shapes, "</svg>", sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
