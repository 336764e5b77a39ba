"""What the Chat tab does."""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from vergence import Engine, Stream, VergenceError, limits

from . import export
from .answering import Answering
from .attachments import Attachment, Pictures, encoded, kind_of
from .bubbles import bubbles
from .chat_layout import ChatLayout
from .conversation import Conversation, Exchange, fitted_prompt
from .examples import examples_for
from .markup import refusal
from .shared import QUIET, Shared, Update, Values, visitor_of
from .voice import Recital

# Tokens that arrive within this time are drawn together. A browser redraws every turn, so a long chat gets longer.
_UPDATE_SECONDS, _UPDATE_SECONDS_PER_TURN = 0.05, 0.01
Updates = AsyncIterator[Update]


class ChatTab:
    def __init__(self, shared: Shared) -> None:
        self._host, self._files, self._pictures = shared.host, shared.files, Pictures()
        self._running: dict[str | None, Answering] = {}  # by browser tab
        self.ui = ui = ChatLayout(shared, self._pictures)
        inputs = {ui.conversation, *ui.controls}
        outputs = [ui.chatbot, ui.box, ui.preview.cue, ui.voice.playlist]
        replying: dict[str, Any] = {"outputs": outputs, "show_progress": "minimal", "show_progress_on": ui.chatbot}
        ui.box.submit(self._ask, {*inputs, ui.box}, **replying)
        ui.chatbot.example_select(self._try_example, inputs, **replying)
        ui.actions.retry(self._retry, inputs, **replying)
        ui.actions.edit(self._edit, ui.conversation, outputs, **QUIET)
        ui.actions.undo(self._undo, ui.conversation, outputs, **QUIET)
        ui.chatbot.clear(self._clear, ui.conversation, outputs, **QUIET)
        ui.box.stop(self._stop, **QUIET)
        ui.as_markdown.click(self._export_markdown, inputs, ui.download, **QUIET)
        ui.as_json.click(self._export_json, inputs, ui.download, **QUIET)
        shared.page.unload(self._stop)

    async def _ask(self, request: gr.Request, values: Values) -> Updates:
        message = values[self.ui.box]
        if not (message["text"].strip() or message["files"]):
            raise refusal("Write a message or add a file first.")
        if len(message["files"]) > limits.IMAGES:
            raise refusal(f"A message takes at most {limits.IMAGES} files.")
        exchange = Exchange(message["text"], await self._attach(request, list(map(Path, message["files"]))))
        async for update in self._answer(request, values, values[self.ui.conversation].kept(), exchange, value=None):
            yield update

    async def _try_example(self, request: gr.Request, values: Values, click: gr.SelectData) -> Updates:
        if not (example := dict(enumerate(examples_for(self._host.engine))).get(click.index)):
            raise refusal("That example was for an earlier model.")
        copies = [self._files.copy(visitor_of(request), example.picture)] if example.picture else []
        exchange = Exchange(example.text, await self._attach(request, copies))
        async for update in self._answer(request, values, [], exchange):
            yield update

    async def _retry(self, request: gr.Request, values: Values) -> Updates:
        if exchanges := values[self.ui.conversation].exchanges:
            again = Exchange(exchanges[-1].question, exchanges[-1].files)
            async for update in self._answer(request, values, exchanges[:-1], again):
                yield update

    async def _attach(self, request: gr.Request, paths: list[Path]) -> list[Attachment]:
        def attach(path: Path) -> Attachment:
            kind, shown = kind_of(path), path
            if kind == "image":
                shown = self._files.result(
                    visitor_of(request), "picture", ".jpg", encoded(self._pictures.open(path).small)
                )
            return Attachment(path, kind, self._files.url(shown))

        try:
            return [await asyncio.to_thread(attach, path) for path in paths]
        except VergenceError as error:
            raise refusal(str(error)) from error

    async def _answer(
        self, request: gr.Request, values: Values, earlier: list[Exchange], exchange: Exchange, **box: Any
    ) -> Updates:
        """`box`: what becomes of the message box."""
        ui, tab, exchanges = self.ui, request.session_hash, [*earlier, exchange]
        if tab in self._running:
            raise refusal("Wait for the reply, or stop it.")
        if self._host.paused:
            gr.Info("The model is being reloaded. Your message is sent as soon as it is back.", title="Waiting")

        def submit(engine: Engine) -> Stream:
            sampling = engine.sampling(ui.settings.sampling(values))
            pixels = ui.preview.resolution.pixels(engine, values)
            prompt = fitted_prompt(engine, exchanges, values[ui.settings.system] or "", pixels)
            return engine.submit(prompt, sampling, speak=ui.voice.is_wanted(engine, values))

        def progress() -> Update:
            return {ui.chatbot: bubbles(conversation), ui.voice.playlist: recital.playlist()}

        conversation, recital = values[ui.conversation], Recital(self._files, visitor_of(request))
        answering = self._running[tab] = Answering(self._host, exchange, recital, submit)
        try:
            try:  # nothing on the page changes until the request is accepted, so a refused message is not lost
                await asyncio.shield(answering.accepted)
            except VergenceError as error:
                raise refusal(str(error)) from error
            conversation.exchanges, conversation.editing = exchanges, None
            yield self._showing(conversation, submit_btn=False, stop_btn=True, **box)
            shown, pause = ("", ""), _UPDATE_SECONDS + _UPDATE_SECONDS_PER_TURN * len(earlier)
            while not (await asyncio.wait([answering.task], timeout=pause))[0]:
                if (now := (exchange.answer, recital.playlist())) != shown:
                    shown = now
                    yield progress()
        finally:
            self._running.pop(tab).stop()
        yield progress() | {ui.box: gr.update(submit_btn=True, stop_btn=False)}

    async def _stop(self, request: gr.Request) -> None:
        if answering := self._running.get(request.session_hash):
            answering.stop()

    async def _edit(self, conversation: Conversation, click: gr.EventData) -> Update:
        """Without a turn, it cancels the edit. Nothing is dropped until the new message is sent."""
        exchange = dict(enumerate(conversation.exchanges)).get(click.turn)
        conversation.editing = click.turn if exchange else None
        return self._showing(conversation, value=_as_message(exchange))

    async def _undo(self, request: gr.Request, conversation: Conversation) -> Update:
        await self._stop(request)
        last, conversation.editing = conversation.exchanges.pop() if conversation.exchanges else None, None
        return self._showing(conversation, value=_as_message(last))

    async def _clear(self, request: gr.Request, conversation: Conversation) -> Update:
        await self._stop(request)
        conversation.exchanges, conversation.editing = [], None
        return self._showing(conversation)

    def _export_markdown(self, request: gr.Request, values: Values) -> str:
        return self._export(request, values, ".md", export.to_markdown)

    def _export_json(self, request: gr.Request, values: Values) -> str:
        least, most = self.ui.preview.resolution.pixels(self._host.engine, values)
        settings = self.ui.settings.sampling(values)
        settings |= {"mm_processor_kwargs": {"min_pixels": least, "max_pixels": most}} if most else {}
        return self._export(request, values, ".json", partial(export.to_request, settings=settings))

    def _export(self, request: gr.Request, values: Values, suffix: str, write: Callable[..., bytes]) -> str:
        if not (exchanges := values[self.ui.conversation].exchanges):
            raise refusal("There is no conversation yet.", "Not exported")
        try:
            content = write(exchanges, values[self.ui.settings.system] or "")
        except VergenceError as error:
            raise refusal(str(error), "Not exported") from error
        return self._files.url(self._files.result(visitor_of(request), "conversation", suffix, content))

    def _showing(self, conversation: Conversation, **box: Any) -> Update:
        ui = self.ui
        return {ui.chatbot: bubbles(conversation), ui.box: gr.update(**box), ui.preview.cue: ui.preview.new_cue()}


def _as_message(exchange: Exchange | None) -> dict[str, Any] | None:
    return {"text": exchange.question, "files": [str(file.path) for file in exchange.files]} if exchange else None
