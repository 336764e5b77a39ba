"""Shows a comparison, whether it has just run or was read from a file."""

import base64
import html
from contextlib import suppress

import gradio as gr

from vergence import Comparison
from vergence.comparison.markdown import number, side_by_side
from vergence.inputs.media.images import open_image

from .files import Files
from .markup import banner, listed
from .plot import stage_plot
from .shared import Update

_MARK = "first difference"
_COLOURS = {"identical": "good", "rounding": "warning", "mismatch": "bad"}
_FIRST_ROWS = ("first token", "speed", "memory")
_INVITATION = (
    "Ask a question, or try the example. Vergence and transformers both answer greedily, "
    "and if they part, you see at which stage."
)


class ComparisonView:
    def __init__(self, files: Files) -> None:
        self._files = files
        self.shown = gr.State(None)
        self.verdict = gr.HTML(banner("", _INVITATION), elem_id="verdict")
        with gr.Row():
            self.replies = [
                gr.HighlightedText(
                    label=name,
                    color_map={_MARK: "red"},
                    show_inline_category=False,
                    show_whitespaces=True,
                    interactive=False,
                    elem_classes="reply",
                    elem_id=f"reply-{index}",
                    min_width=280,
                )
                for index, name in enumerate(("Vergence", "transformers"))
            ]
        with gr.Column(visible=False) as self.details:
            self.candidates = gr.HTML(elem_classes="facts", elem_id="candidates")
            self.plot = gr.HTML(elem_id="stage-plot")
            with gr.Row(visible=False) as self.pixels_row:
                self.pixels = [
                    gr.Image(
                        label=f"What {name} was fed", interactive=False, height=320, buttons=[], elem_classes="fed"
                    )
                    for name in ("Vergence", "transformers")
                ]
            self.facts = gr.HTML(elem_classes="facts")
            self.download = gr.DownloadButton("Save this comparison")
            with gr.Accordion("As Markdown, for a bug report", open=False):
                self.markdown = gr.Textbox(label="Markdown", max_lines=14, interactive=False, buttons=["copy"])
        self.outputs = [self.shown, self.verdict, *self.replies, self.details, self.candidates, self.plot]
        self.outputs += [self.pixels_row, *self.pixels, self.facts, self.download, self.markdown]
        for reply, handler in zip(self.replies, (self._engine_token, self._reference_token), strict=True):
            reply.select(handler, self.shown, self.candidates, show_progress="hidden")

    def in_progress(self, kind: str, status: str, pieces: list[list[str]]) -> Update:
        names = ("Vergence", "transformers")
        replies = zip(self.replies, names, pieces, strict=True)
        return {self.shown: None, self.verdict: banner(kind, status), self.details: gr.update(visible=False)} | {
            reply: gr.update(label=name, value=_tokens(side, None)) for reply, name, side in replies
        }

    def show(self, comparison: Comparison, visitor: str) -> Update:
        place = f" at {comparison.first_stage}" if comparison.first_stage else ""
        sides, pictures = (comparison.engine, comparison.reference), self._pictures(comparison, visitor)
        question = [[turn.get("role", ""), turn.get("text", "")] for turn in comparison.inputs.turns]
        rows = sorted(side_by_side(comparison), key=lambda row: row[0] not in _FIRST_ROWS)
        facts = _table(["", *(side.name for side in sides)], rows)
        facts += listed("The question", [": ".join(turn) for turn in question])
        facts += listed("Defaults that differ", comparison.defaults) + listed("Notes", comparison.notes)
        return {
            self.shown: comparison,
            self.verdict: banner(
                _COLOURS.get(comparison.verdict, ""), comparison.summary, f"{comparison.verdict.capitalize()}{place}"
            ),
            self.details: gr.update(visible=True),
            self.candidates: _candidates(comparison, comparison.parting or 0, of_engine=False),
            self.plot: stage_plot(comparison.stages, comparison.first_stage),
            self.pixels_row: gr.update(visible=len(pictures) == 2),
            self.facts: facts,
            self.download: str(self._files.result(visitor, "comparison", ".json", comparison.to_bytes())),
            self.markdown: comparison.to_markdown(),
            **dict(zip(self.pixels, pictures if len(pictures) == 2 else [None, None], strict=True)),
        } | {
            reply: gr.update(label=side.name, value=_tokens(side.pieces, comparison.parting))
            for reply, side in zip(self.replies, sides, strict=True)
        }

    def _pictures(self, comparison: Comparison, visitor: str) -> list[str]:
        paths = []
        with suppress(ValueError):  # a file from elsewhere may hold anything here
            for encoded in comparison.pixels[:2]:
                open_image(content := base64.b64decode(encoded))
                paths.append(str(self._files.result(visitor, "view", ".png", content)))
        return paths

    @staticmethod
    def _engine_token(comparison: Comparison | None, click: gr.SelectData) -> str:
        return _candidates(comparison, click.index, of_engine=True) if comparison else ""

    @staticmethod
    def _reference_token(comparison: Comparison | None, click: gr.SelectData) -> str:
        return _candidates(comparison, click.index, of_engine=False) if comparison else ""


def _tokens(pieces: list[str], parting: int | None) -> list[tuple[str, str | None]]:
    """One span for each token. One without text of its own still needs something to click."""
    return [(piece or "·", _MARK if index == parting else None) for index, piece in enumerate(pieces)]


def _candidates(comparison: Comparison, index: int, of_engine: bool) -> str:
    if not comparison.positions:
        return ""
    if not 0 <= index < len(comparison.positions) or (
        of_engine and comparison.parting is not None and index > comparison.parting
    ):
        return "<p>From here on, only transformers' reply was run through both sides. Click a token there.</p>"
    position = comparison.positions[index]
    facts = [f"the two best are {position.margin:.2g} apart", f"rounding moves logits by {position.rounding:.2g}"]
    facts.append(f"KL divergence {number(position.kl)}")
    rows = [
        [repr(one.text), *("-" if value is None else f"{value:.4f}" for value in (one.engine, one.reference))]
        for one in position.candidates
    ]
    headings = ["candidate", *(f"log-probability in {side.name}" for side in (comparison.engine, comparison.reference))]
    return f"<p><strong>Token {index + 1}:</strong> {', '.join(facts)}. Click any token for its own.</p>" + _table(
        headings, rows
    )


def _table(headings: list[str], rows: list[list[str]]) -> str:
    def line(tag: str, cells: list[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{line('th', headings)}{''.join(line('td', row) for row in rows)}</table>"
