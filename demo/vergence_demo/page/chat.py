"""The Chat tab."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import gradio as gr

from vergence import Stream, VergenceError, limits
from vergence.core import Core

from .conversation import Exchange, fitted_prompt, summary, thumbnail
from .files import COOKIE, Files
from .markup import refusal
from .resolution import Resolution

_UPDATE_SECONDS = 0.05  # tokens that arrive within this are drawn together
Updates = AsyncIterator[dict[Any, Any]]


class ChatTab:
    def __init__(self, core: Core, files: Files, page: gr.Blocks) -> None:
        self._core, self._files = core, files
        self._streams: dict[str | None, Stream | None] = {}  # by browser tab; None while the prompt is prepared
        self._lay_out()
        settings = [self.history, *self.resolution.sliders, self.system, self.temperature, self.length]
        outputs = [self.history, self.chatbot, self.box]
        shared: dict[str, Any] = {"outputs": outputs, "show_progress": "minimal", "show_progress_on": self.chatbot}
        self.box.submit(self._ask, [self.box, *settings], **shared)
        self.chatbot.retry(self._retry, settings, **shared)
        self.chatbot.undo(self._undo, self.history, outputs, show_progress="hidden")
        self.chatbot.clear(self._clear, self.history, outputs, show_progress="hidden")
        self.box.stop(self._stop, show_progress="hidden")
        page.unload(self._stop)

    def _lay_out(self) -> None:
        core, sees = self._core, self._core.family.sight is not None
        self.history = gr.State([])
        with gr.Row():
            with gr.Column(scale=3, min_width=320):
                self.chatbot = gr.Chatbot(
                    label="Conversation",
                    show_label=False,
                    height="68vh",
                    placeholder="Add a picture below, and ask about it." if sees else "Write the start of a text.",
                    buttons=["copy"],
                    allow_tags=False,
                    elem_id="conversation",
                )
                self.box = gr.MultimodalTextbox(
                    label="Message",
                    show_label=False,
                    placeholder="Ask about a picture" if sees else "The model continues what you write",
                    sources=["upload"] if sees else [],
                    file_count="multiple",
                    max_plain_text_length=10**9,  # or a long paste turns into a file
                    autofocus=True,
                    elem_id="message",
                )
            with gr.Column(scale=1, min_width=280):
                self.resolution = Resolution(core)
                temperature = core.sampling({}).temperature
                self.temperature = gr.Slider(0, max(2, temperature), temperature, step=0.01, label="Temperature")
                longest = max(2, min(core.max_length, core.options.max_new_tokens or core.max_length))
                self.length = gr.Slider(
                    1, longest, min(1024, longest // 2 + 1), step=1, label="Longest reply, in tokens"
                )
                self.system = gr.Textbox(label="System prompt", lines=2)

    async def _ask(
        self, request: gr.Request, message: dict[str, Any], history: list[Exchange], *settings: Any
    ) -> Updates:
        pictures = list(map(Path, message["files"]))
        if not (message["text"].strip() or pictures):
            raise refusal("Write a message or add a picture first.")
        if len(pictures) > limits.IMAGES:
            raise refusal(f"A message takes at most {limits.IMAGES} pictures.")
        try:
            small = [await asyncio.to_thread(thumbnail, picture) for picture in pictures]
        except VergenceError as error:
            raise refusal(str(error)) from error
        visitor = request.cookies.get(COOKIE, "")
        thumbnails = [self._files.result(visitor, "picture", ".jpg", content) for content in small]
        exchanges = [*history, Exchange(message["text"], pictures, thumbnails)]
        async for update in self._answer(request.session_hash, exchanges, True, *settings):
            yield update

    async def _retry(self, request: gr.Request, history: list[Exchange], *settings: Any) -> Updates:
        if history:
            again = Exchange(history[-1].question, history[-1].pictures, history[-1].thumbnails)
            async for update in self._answer(request.session_hash, [*history[:-1], again], False, *settings):
                yield update

    async def _answer(
        self,
        tab: str | None,
        exchanges: list[Exchange],
        clear_box: bool,
        least: float,
        most: float,
        system: str,
        temperature: float,
        length: float,
    ) -> Updates:
        if tab in self._streams:
            raise refusal("Wait for the reply, or stop it.")
        core, self._streams[tab] = self._core, None
        try:
            try:  # nothing on the page changes until the request is accepted, so a refused message is not lost
                pixels = self.resolution.pixels(least, most)
                prompt = await asyncio.to_thread(fitted_prompt, core, exchanges, system, pixels)
                stream = core.submit(prompt, core.sampling({"temperature": temperature, "max_tokens": int(length)}))
            except VergenceError as error:
                raise refusal(str(error)) from error
            self._streams[tab] = stream
            reading = asyncio.create_task(_read(stream, exchanges[-1]))
            busy = gr.update(submit_btn=False, stop_btn=True, **({"value": None} if clear_box else {}))
            yield self._showing(exchanges) | {self.box: busy}
            shown = ""
            while not (await asyncio.wait([reading], timeout=_UPDATE_SECONDS))[0]:
                if exchanges and exchanges[-1].answer != shown:
                    shown = exchanges[-1].answer
                    yield self._showing(exchanges)
            yield self._showing(exchanges) | {self.box: gr.update(submit_btn=True, stop_btn=False)}
        finally:
            if running := self._streams.pop(tab):
                running.close()

    async def _stop(self, request: gr.Request) -> None:
        if stream := self._streams.get(request.session_hash):
            stream.close()

    async def _undo(self, request: gr.Request, history: list[Exchange]) -> dict[Any, Any]:
        await self._stop(request)
        last = history.pop() if history else Exchange("", [], [])
        return self._showing(history) | {self.box: {"text": last.question, "files": list(map(str, last.pictures))}}

    async def _clear(self, request: gr.Request, history: list[Exchange]) -> dict[Any, Any]:
        await self._stop(request)
        history.clear()  # in place: a reply that is still ending shows this same list
        return self._showing(history)

    def _showing(self, exchanges: list[Exchange]) -> dict[Any, Any]:
        return {self.history: exchanges, self.chatbot: [bubble for e in exchanges for bubble in e.bubbles()]}


async def _read(stream: Stream, exchange: Exchange) -> None:
    try:
        async for piece in stream:
            exchange.answer += piece.text
            if piece.reply:
                exchange.footnotes = [summary(piece.reply), *piece.reply.notices]
    except VergenceError as error:
        exchange.footnotes = [f"The reply failed. {error}"]
