"""Draws a comparison, whether it is running, has just run or was read from a file."""

import base64
import re
from contextlib import suppress
from pathlib import PurePath

from vergence import Comparison, Lease

from ..files import File, Files, name_for
from ..markup import banner, escaped, hint, in_page_words, listed
from ..visitors import Visitor
from .plot import stage_plot

_COLOURS = {"identical": "good", "rounding": "warning", "mismatch": "bad"}
_FIRST_ROWS = ("first token", "speed", "memory")
_LEADING_MEDIA = re.compile(r"^(\[image\])+")


def card(heading: str, *parts: str) -> str:
    return f'<section class="comparison">{heading}{"".join(parts)}</section>'


def heading(words: str, shown: list[File], files: Files, *remarks: str) -> str:
    pictures = [
        f'<img src="{files.thumbnail_url(file)}" alt="{escaped(file.name)}">'
        if file.kind == "image"
        else hint(file.name)
        for file in shown
    ]
    return f'<header>{"".join(pictures)}<div><h3 dir="auto">{escaped(words)}</h3>{hint(*remarks)}</div></header>'


def replies(sides: list[tuple[str, list[str]]], comparison: Comparison | None = None) -> str:
    """Once there is a comparison, each token is a button that shows its candidates."""

    def token(side: int, index: int, piece: str) -> str:
        piece = escaped(piece or "·")  # one without text of its own still needs something to click
        if not comparison:
            return f'<span class="token">{piece}</span>'
        parting = comparison.parting
        is_known = index < len(comparison.positions) and (side or parting is None or index <= parting)
        look = 'class="token parting" title="The first difference"' if index == parting else 'class="token"'
        return f'<span role="button" tabindex="-1" data-value="{index if is_known else "none"}" {look}>{piece}</span>'

    boxes = [
        f'<div class="reply reply-{side}"><h4>{escaped(name)}</h4><p dir="auto" tabindex="0">'
        + "".join(token(side, index, piece) for index, piece in enumerate(pieces))
        + "</p></div>"
        for side, (name, pieces) in enumerate(sides)
    ]
    return f'<div class="pair">{"".join(boxes)}</div>'


def result(comparison: Comparison, source: str, files: Files, visitor: Visitor, lease: Lease) -> str:
    """`source` names the files that it was read from, if any."""

    def pictures(contents: list[str]) -> list[File]:
        kept = []
        for number, content in enumerate(contents, 1):
            with suppress(ValueError):  # a file from elsewhere may hold anything here
                file = files.add(visitor, f"picture-{number}.png", [base64.b64decode(content)])
                kept.append(files.as_media(visitor, file, lease))
        return kept

    sides, turns = (comparison.engine, comparison.reference), comparison.inputs.turns
    question = _LEADING_MEDIA.sub("", turns[-1].get("text", "")) if turns else ""
    remarks = [f"After {len(turns) - 1} earlier message{'s' * (len(turns) > 2)}."] * (len(turns) > 1)
    remarks += [f"From {source}."] * bool(source)
    place = f" at {comparison.first_stage}" if comparison.first_stage else ""
    title = f"{comparison.verdict.capitalize()}{place}"
    fed = [
        f'<figure><img src="{files.url(file)}" alt="">'
        f"<figcaption>What {escaped(side.name)} was fed</figcaption></figure>"
        for side, file in zip(sides, pictures(comparison.pixels[:2]), strict=False)
    ]
    rows = sorted(comparison.side_by_side(), key=lambda row: row[0] not in _FIRST_ROWS)
    facts = _table(["", *(side.name for side in sides)], rows)
    facts += listed("The question", [f"{turn.get('role', '')}: {turn.get('text', '')}" for turn in turns])
    facts += listed("Defaults that differ", comparison.defaults) + listed("Notes", comparison.notes)
    settings = comparison.engine.settings
    stem = f"comparison {PurePath(settings.get('model', '')).name} {settings.get('dtype', '')} {question}"
    saved = files.add(visitor, name_for(stem, ".json"), [comparison.to_bytes()])
    return card(
        heading(question, pictures(comparison.inputs.images), files, *remarks),
        banner(_COLOURS.get(comparison.verdict, ""), in_page_words(comparison.summary), title),
        replies([(side.name, side.pieces) for side in sides], comparison),
        f'<div class="facts candidates">{_all_candidates(comparison)}</div>',
        f'<div class="stage-plot">{stage_plot(comparison.stages, comparison.first_stage)}</div>',
        f'<div class="pair fed">{"".join(fed)}</div>' if len(fed) == 2 else "",
        f'<details><summary>What each side used</summary><div class="facts">{facts}</div></details>',
        "<details><summary>As Markdown, for a bug report</summary>"
        f'<textarea readonly rows="14" aria-label="Markdown">{escaped(comparison.to_markdown())}</textarea></details>',
        f'<a class="plain" role="button" href="{files.url(saved)}" download="{escaped(saved.name)}">'
        "Save this comparison</a>",
    )


def _all_candidates(comparison: Comparison) -> str:
    if not comparison.positions:
        return ""
    parts = {str(index): _candidates(comparison, index) for index in range(len(comparison.positions))}
    parts["none"] = "<p>From here on, only transformers' reply was run through both sides. Click a token there.</p>"
    first = str(comparison.parting or 0) if (comparison.parting or 0) < len(comparison.positions) else "none"
    return "".join(
        f'<div data-position="{key}"{" hidden" * (key != first)}>{part}</div>' for key, part in parts.items()
    )


def _candidates(comparison: Comparison, index: int) -> str:
    position, sides = comparison.positions[index], (comparison.engine, comparison.reference)
    # The verdict's figure is another: that of the two tokens which were picked, in the wider run.
    facts = [f"the two best of the last column are {position.margin:.2g} apart"]
    facts.append(f"rounding moves logits by {position.rounding:.2g}")
    facts += [] if position.kl is None else [f"KL divergence {position.kl:.2g}"]
    rows = [
        [repr(one.text), *("-" if value is None else f"{value:.4f}" for value in (one.engine, one.reference))]
        for one in position.candidates
    ]
    table = _table(["candidate", *(f"log-probability in {side.name}" for side in sides)], rows)
    return f"<p><strong>Token {index + 1}:</strong> {', '.join(facts)}. Click any token for its own.</p>{table}"


def _table(headings: list[str], rows: list[list[str]]) -> str:
    def line(tag: str, cells: list[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escaped(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{line('th', headings)}{''.join(line('td', row) for row in rows)}</table>"
