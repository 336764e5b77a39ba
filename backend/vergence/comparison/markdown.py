"""A comparison as Markdown. Whatever a user, a model or a file wrote goes inside code, where nothing renders."""

import re

from ..limits import in_units
from .report import Comparison, Side


def figures(side: Side) -> dict[str, str]:
    """What a side used and how it fared, for a table."""
    rows = dict(side.settings)
    if side.prompt_tokens is not None:
        rows["prompt tokens"] = str(side.prompt_tokens)
    if side.first_token_seconds is not None:
        rows["first token"] = f"{side.first_token_seconds:.3g} s"
        if side.seconds and side.seconds > side.first_token_seconds and len(side.pieces) > 1:
            rows["speed"] = f"{(len(side.pieces) - 1) / (side.seconds - side.first_token_seconds):.3g} tokens/s"
    if side.memory_bytes:
        rows["memory"] = f"{in_units(side.memory_bytes)} ({side.memory_measure})"
    return rows


def side_by_side(comparison: Comparison) -> list[list[str]]:
    ours, theirs = figures(comparison.engine), figures(comparison.reference)
    return [[name, ours.get(name, ""), theirs.get(name, "")] for name in ours | theirs]


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2g}"


def to_markdown(comparison: Comparison) -> str:
    sides, inputs = (comparison.engine, comparison.reference), comparison.inputs
    place = f" at {comparison.first_stage}" if comparison.first_stage else ""
    prompt = "\n".join(f"{turn.get('role')}: {turn.get('text')}" for turn in inputs.turns)
    stages = [[stage.name, number(stage.error), number(stage.noise)] for stage in comparison.stages]
    sections = {
        "Verdict": f"{comparison.verdict}{place}\n{comparison.summary}",
        f"Prompt (greedy, at most {inputs.max_tokens} tokens)": prompt,
        "Replies": "\n\n".join(f"{side.name}: {side.text}" for side in sides),
        "What each side used": _columns([["", *(side.name for side in sides)], *side_by_side(comparison)]),
        "Stages": _columns([["stage", "error", "noise"], *stages]),
        "The forced reply": _forced(comparison),
        "Defaults that differ": "\n".join(comparison.defaults),
        "Notes": "\n".join(comparison.notes),
    }
    return "\n\n".join(f"### {title}\n\n{_fenced(text)}" for title, text in sections.items() if text) + "\n"


def _forced(comparison: Comparison) -> str:
    if not (positions := comparison.positions):
        return ""
    words = (
        f"The likeliest token agrees at {sum(position.agree for position in positions)} of {len(positions)} positions."
    )
    divergences = [position.kl for position in positions if position.kl is not None]
    return words + (f" The largest KL divergence is {max(divergences):.2g}." if divergences else "")


def _columns(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    printable = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)
    return f"{fence}text\n{printable}\n{fence}"
