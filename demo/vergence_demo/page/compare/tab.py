"""The Compare tab. The reference's checkpoint and interpreter are the operator's flags; no visitor can name them."""

import asyncio
import secrets
from typing import Annotated

import gradio as gr
from fastapi import Body
from starlette.requests import Request

from vergence import Comparison, ComparisonError, Options

from ..controls import RESOLUTION
from ..files import JSON_BYTES, File
from ..markup import banner
from ..shared import Shared
from ..visitors import Caller, Visitor
from ..widgets import elements, live_view, number_controls, remember
from .comparing import Card, Comparing, Opening, Question

_MOST_CARDS = 6
_INVITATION = (
    "Ask a question, or try the example. Vergence and transformers both answer greedily, "
    "and if they part, you see at which stage."
)
_FORM = """
<compare-box id="question" class="message-box" label="Question"></compare-box><compare-buttons></compare-buttons>
<page-note place="compare" id="compare-note"></page-note>
""".replace("\n", "")


class CompareTab:
    def __init__(self, shared: Shared) -> None:
        self._shared, self._jobs = shared, shared.jobs
        self._turn = asyncio.Lock()  # one at a time for all visitors, since each loads a second model
        self._lay_out()
        shared.topics.update(comparisons=self._cards, comparison=self._card)
        shared.routes.add_api_route("/comparisons", self._compare, methods=["POST"])
        shared.routes.add_api_route("/comparisons/files", self._receive, methods=["POST"])
        shared.routes.add_api_route("/comparisons/open", self._open, methods=["POST"])

    def _lay_out(self) -> None:
        with gr.Row(elem_id="compare"):
            with gr.Column(scale=2, min_width=300):
                elements(_FORM, elem_classes="stack")
                with gr.Accordion("Settings", open=False, elem_classes="flush"):
                    elements(number_controls("compare", *RESOLUTION, "compared_tokens"))
                    choices = [("the engine's", "auto"), *Options.DTYPES]
                    dtype = gr.Dropdown(choices, value="auto", label="transformers' dtype")
                    attention = gr.Dropdown(list(Comparison.ATTENTIONS), value="auto", label="transformers' attention")
                elements('<saved-comparisons id="saved"></saved-comparisons>')
            with gr.Column(scale=5, min_width=320):
                elements(f'<compare-results id="verdict">{live_view("comparisons")}</compare-results>')
        remember(self._shared.blocks, {"reference_dtype": dtype, "reference_attention": attention})

    async def _compare(self, visitor: Caller, question: Question) -> None:
        others = self._jobs.of(visitor.id, Comparing).values()
        if not any(job.question == question and not (job.has_ended or job.stopped.is_set()) for job in others):
            self._add(
                visitor, Comparing(self._shared, visitor, question, self._turn)
            )  # but not twice, for a double click

    async def _receive(self, visitor: Caller, request: Request, name: str) -> File:
        return await self._shared.files.receive(visitor, name, request, JSON_BYTES)

    async def _open(self, visitor: Caller, saved: Annotated[list[File], Body(min_length=1, max_length=2)]) -> None:
        self._add(visitor, Opening(self._shared, visitor, saved))

    def _add(self, visitor: Visitor, card: Card) -> None:
        cards = self._jobs.of(visitor.id, Card)  # type: ignore[type-abstract]
        if len(cards) >= _MOST_CARDS:
            if not (oldest := next((name for name, job in cards.items() if job.has_ended), None)):
                raise ComparisonError(f"{_MOST_CARDS} of yours are waiting. Let one end, or stop it.")
            self._jobs.forget(visitor.id, oldest)
        self._jobs.start(visitor.id, secrets.token_hex(8), card)

    def _cards(self, visitor: Visitor, _: str) -> str:
        names = reversed(self._jobs.of(visitor.id, Card))  # type: ignore[type-abstract]
        return "".join(live_view(f"comparison/{name}") for name in names) or banner("", _INVITATION)

    def _card(self, visitor: Visitor, name: str) -> str:
        job = self._jobs.follow(visitor.id, name, Card)  # type: ignore[type-abstract]
        return job.html(name) if job else ""
