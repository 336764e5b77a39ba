"""The Chat tab's layout and routes. conversations.js holds the conversations themselves."""

from typing import Any, Literal

import gradio as gr
from starlette.requests import Request

from vergence import Lease

from ..changes import Changes
from ..controls import RESOLUTION, SAMPLING
from ..files import JSON_BYTES, name_for
from ..shared import Shared
from ..turns import Answer, Conversation
from ..visitors import Caller, Visitor
from ..widgets import elements, number_controls
from .answering import Answering
from .engine_panel import EnginePanel
from .exporting import Titled, to_markdown, to_request
from .importing import Importer
from .preview.panel import Preview
from .view import render

_TALK = """
<div id="conversation"><chat-list></chat-list><chat-transcript role="log" aria-label="Conversation" tabindex="0">
</chat-transcript></div><chat-state></chat-state><page-note place="chat" id="chat-note"></page-note>
<chat-box id="message" class="message-box" label="Message"></chat-box><chat-tools class="tools"></chat-tools>
""".replace("\n", "")


class ChatTab:
    def __init__(self, shared: Shared, changes: Changes) -> None:
        self._shared = shared
        _lay_out(EnginePanel(shared, changes))
        preview = Preview(shared)
        shared.topics["reply"] = self._news
        routes = {
            "/replies/{name}": self._answer,
            "/markdown": self._render,
            "/export/{form}": self._export,
            "/import": self._import,
            "/preview/picture": preview.picture,
            "/preview/request": preview.request,
        }
        for path, handler in routes.items():
            shared.routes.add_api_route(path, handler, methods=["POST"], response_model=None)  # type: ignore[arg-type]

    async def _answer(self, visitor: Caller, name: str, conversation: Conversation) -> None:
        self._shared.jobs.start(visitor.id, name, Answering(self._shared, visitor, conversation))

    def _news(self, visitor: Visitor, name: str) -> dict[str, Any] | None:
        job = self._shared.jobs.follow(visitor.id, name, Answering)
        return job.news() if job else None

    def _render(self, visitor: Caller, replies: list[Answer]) -> dict[str, list[str]]:
        return {"html": [render(reply, self._shared.files, visitor) for reply in replies]}

    async def _export(
        self, visitor: Caller, request: Request, form: Literal["markdown", "json"], conversation: Titled
    ) -> dict[str, Any]:
        def write(lease: Lease) -> dict[str, Any]:
            if form == "markdown":
                file = files.add(visitor, name_for(conversation.title, ".md"), [to_markdown(conversation)])
                return {"file": file, "warnings": []}
            pieces, warnings = to_request(conversation, self._shared.host.engine, files, visitor, lease)
            return {"file": files.add(visitor, name_for(conversation.title, ".json"), pieces), "warnings": warnings}

        files = self._shared.files
        return await self._shared.within_budget(request, write)

    async def _import(self, visitor: Caller, request: Request, name: str) -> dict[str, Any]:
        shared = self._shared
        file = await shared.files.receive(visitor, name, request, JSON_BYTES)
        return await shared.within_budget(
            request, lambda lease: Importer(shared.files, visitor, lease).read(file, shared.host.engine)
        )


def _lay_out(engine: EnginePanel) -> None:
    with gr.Row(elem_id="chat"):
        with gr.Column(scale=5, min_width=320, elem_id="talk"):
            elements(_TALK)
        with gr.Column(scale=2, min_width=350, elem_id="side"):
            engine.lay_out_dtypes()
            with gr.Accordion("What the model sees"):  # the sliders come first, so that the preview cannot move them
                elements(number_controls("chat", *RESOLUTION) + '<model-view id="preview"></model-view>')
            with gr.Accordion("System prompt and sampling", open=False):
                elements("<system-prompt></system-prompt>" + number_controls("chat", *SAMPLING))
            with gr.Accordion("Model and attention", elem_id="engine"):
                engine.lay_out_rest()
