"""A reply as HTML: its thinking, folded away; its text or its fields; its doubtful words; and its boxes."""

from contextlib import suppress

from vergence import DOUBTFUL

from ..files import Files
from ..findings import Fields, percent
from ..markup import escaped, hint
from ..turns import Answer
from ..visitors import Visitor
from .markdown import to_html


def render(answer: Answer, files: Files, visitor: Visitor) -> str:
    parts = [_thinking(answer), f'<div class="written">{_written(answer)}</div>', _doubts(answer)]
    for one in answer.boxes:
        parts += [one.figure(files.thumbnail_url(one.file, one.page, large=True))] * files.has(visitor, one.file)
    return "".join(parts)


def _thinking(answer: Answer) -> str:
    if not answer.reasoning.strip():
        return ""
    title = "Thinking" if answer.text or answer.facts else '<span class="waiting">Thinking…</span>'
    words = f'<p class="raw">{escaped(answer.reasoning.strip())}</p>'
    return f'<details class="thinking"><summary>{title}</summary>{words}</details>'


def _written(answer: Answer) -> str:
    if answer.confidence is not None:
        with suppress(ValueError, RecursionError):  # it comes from the browser's store
            is_shaded = any(value < DOUBTFUL for value in answer.confidence.values())
            key = hint(f"Shaded: a confidence under {DOUBTFUL:.0%}." * is_shaded)
            return Fields(answer.text, answer.confidence).table() + key
    return f'<pre class="json">{escaped(answer.text)}</pre>' if answer.is_json and answer.text else to_html(answer.text)


def _doubts(answer: Answer) -> str:
    """transcript.js shows it on request, in place of the Markdown."""
    if not (answer.facts and answer.doubts):
        return ""
    text, parts, at = answer.text, [], 0
    for start, stop, chance in answer.doubts:
        look = f'style="--doubt:{1 - chance / DOUBTFUL:.2f}" title="Probability {percent(chance)}"'
        parts += [escaped(text[at:start]), f"<mark {look}>{escaped(text[start:stop])}</mark>"]
        at = stop
    key = hint(f"Shaded: a probability under {DOUBTFUL:.0%}. The model may only have had another wording in mind.")
    return f'<div class="doubts"><p class="raw">{"".join(parts)}{escaped(text[at:])}</p>{key}</div>'
