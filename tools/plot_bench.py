"""Draws saved benchmarks as an SVG: python tools/plot_bench.py 2B=small.json 7B=large.json > docs/performance.svg

Each bar is a share of the hardware's limit. For decode, the highest bandwidth that any file measured counts for all.
"""

import json
import sys
from html import escape
from pathlib import Path

LEFT, BAR, ROW = 330, 420, 46
SIDES = {"figure": ("Vergence", "#2563eb"), "transformers": ("transformers", "#9ca3af")}


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="15" fill="{colour}"/>'


def main(arguments: list[str]) -> None:
    if not arguments or not all("=" in argument for argument in arguments):
        sys.exit(__doc__)
    reports = {label: json.loads(Path(file).read_bytes()) for label, file in (a.split("=", 1) for a in arguments)}
    bandwidth = max(report["ceilings"]["bytes_a_second"] for report in reports.values())
    shapes, y = [], 50
    for index, (name, colour) in enumerate(SIDES.values()):
        shapes += [bar(LEFT + 110 * index, 12, 15, colour), text(LEFT + 110 * index + 20, 24, name)]
    for label, report in reports.items():
        for row in (row for row in report["rows"] if row["limit"] and row["transformers"]):
            shapes.append(text(LEFT - 10, y + 21, f"{label}: {row['title']}", "end"))
            for index, (side, (_, colour)) in enumerate(SIDES.items()):
                share = row["limit"] / row[side]
                if row["name"] == "decode":
                    share = report["ceilings"]["bytes_a_second"] / bandwidth / share
                shapes.append(bar(LEFT, y + 17 * index, share * BAR, colour))
                shapes.append(text(LEFT + share * BAR + 6, y + 17 * index + 12, f"{share:.0%}"))
            y += ROW
    shapes.append(f'<path d="M{LEFT + BAR} 42V{y - 6}" stroke="#111827" stroke-dasharray="4"/>')
    shapes.append(text(LEFT + BAR, y + 10, "the hardware's limit", "end"))
    size = f'width="{LEFT + BAR + 30}" height="{y + 24}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">')
    print(f'<rect {size} fill="white"/>', *shapes, "</svg>", sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
