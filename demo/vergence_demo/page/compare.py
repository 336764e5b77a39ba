"""The Compare tab. The reference's checkpoint and interpreter are the operator's flags; no visitor can name them."""

import asyncio
import threading
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import gradio as gr

from vergence import ComparisonError, Engine, VergenceError
from vergence.comparison.question import MOST_TOKENS, USUAL_TOKENS
from vergence.comparison.reference_side import ATTENTIONS, ReferenceOptions
from vergence.comparison.run import compare_engine
from vergence.options import DTYPES

from ..cli.compare import reopen
from .attachments import Attachment, kind_of
from .chat_layout import ChatLayout
from .comparison_view import ComparisonView
from .conversation import Exchange, messages_of
from .examples import examples_for
from .markup import refusal
from .resolution import Resolution
from .shared import QUIET, Shared, Update, Values, visitor_of

_UPDATE_SECONDS = 0.1


class Progress:
    """What a running comparison has told us so far, and our way to end it."""

    def __init__(self) -> None:
        self.status = "Vergence is answering"
        self.tokens: dict[str, list[int]] = {"engine": [], "reference": []}
        self.stopped = threading.Event()

    def watch(self, what: str, tokens: list[int]) -> None:
        if self.stopped.is_set():
            raise ComparisonError("The comparison was stopped.")
        if what in self.tokens:
            self.tokens[what] = list(tokens)
        else:
            self.status = what


class CompareTab:
    def __init__(self, shared: Shared, chat: ChatLayout, tabs: gr.Tabs) -> None:
        self._host, self._site, self._chat, self._tabs = shared.host, shared.site, chat, tabs
        self._uploads = shared.files
        self._running: dict[str | None, Progress] = {}  # by browser tab
        with gr.Row():
            with gr.Column(scale=2, min_width=300):
                self._lay_out(shared.host.engine)
            with gr.Column(scale=5, min_width=320):
                self._view = view = ComparisonView(shared.files)
        self.controls = self._resolution.sliders
        moves = [slider.change for slider in self.controls]
        gr.on(
            moves,
            self._resolution.labels,
            set(self.controls),
            self.controls,
            trigger_mode="always_last",
            preprocess=False,
            **QUIET,
        )
        self.adapted = [*self.controls, self._files]
        question = [self._prompt, self._files, self._earlier, self._with_earlier, *self.controls]
        inputs = {*question, self._length, self._dtype, self._attention}
        taken = chat.actions.select(self._take_turn, {chat.conversation, *chat.controls}, [tabs, *question], **QUIET)
        tried = self._example.click(self._take_example, None, [self._prompt, self._files, self._with_earlier], **QUIET)
        for start in (
            self._start.click,
            taken.success,
            tried.success,
        ):  # one at a time, since each loads a second model
            waiting = {"show_progress": "minimal", "show_progress_on": view.verdict}
            start(self._compare, inputs, view.outputs, concurrency_limit=1, concurrency_id="compare", **waiting)
        self._saved.upload(self._open, self._saved, [*view.outputs, self._saved], **QUIET)
        self._halt.click(self._stop, **QUIET)
        shared.page.unload(self._stop)

    def adapt(self, engine: Engine, kept: Values | None) -> Update:
        return self._resolution.adapt(engine, kept) | {self._files: gr.update(visible=engine.family.vision is not None)}

    def _lay_out(self, engine: Engine) -> None:
        sees = engine.family.vision is not None
        self._prompt = gr.Textbox(label="Question", lines=2)
        self._earlier = gr.State([])  # the messages before the question, when it came from the chat
        self._with_earlier = gr.Checkbox(False, label="After what came before it in the chat", visible=False)
        self._files = gr.File(
            label="Files", file_count="multiple", visible=sees, elem_id="pictures", elem_classes="drop"
        )
        with gr.Row():
            self._start = gr.Button("Compare", variant="primary", min_width=100)
            self._example = gr.Button("Example", min_width=80)
            self._halt = gr.Button("Stop", min_width=80)
        with gr.Accordion("Settings", open=False, elem_classes="flush"):
            self._resolution = Resolution(self._host)
            self._length = gr.Slider(1, MOST_TOKENS, USUAL_TOKENS, step=1, label="Tokens to compare", buttons=[])
            self._dtype = gr.Dropdown([("the engine's", "auto"), *DTYPES], value="auto", label="transformers' dtype")
            self._attention = gr.Dropdown(list(ATTENTIONS), value="auto", label="transformers' attention")
        with gr.Accordion("Open a saved comparison, or two", open=False, elem_classes="flush"):
            self._saved = gr.File(show_label=False, file_count="multiple", elem_id="saved", elem_classes="drop")

    def _take_example(self, request: gr.Request) -> tuple[str, list[str] | None, bool]:
        text, picture = examples_for(self._host.engine)[0]
        return text, [str(self._uploads.copy(visitor_of(request), picture))] if picture else None, False

    def _take_turn(self, values: Values, click: gr.EventData) -> Update:
        chat = self._chat
        exchanges = values[chat.conversation].exchanges
        if not (exchange := dict(enumerate(exchanges)).get(click.turn)):
            raise refusal("That turn is no longer in the conversation.")
        earlier = messages_of(exchanges[: click.turn], values[chat.settings.system] or "")
        sliders = zip(self.controls, chat.preview.resolution.sliders, strict=True)
        return {ours: values[theirs] for ours, theirs in sliders} | {
            self._tabs: gr.update(selected="compare"),
            self._prompt: exchange.question,
            self._files: [str(file.path) for file in exchange.files] or None,
            self._earlier: earlier,
            self._with_earlier: gr.update(value=bool(earlier), visible=bool(earlier)),
        }

    async def _compare(self, request: gr.Request, values: Values) -> AsyncIterator[Update]:
        if not (values[self._prompt].strip() or values[self._files]):
            raise refusal("Write a question or add a picture first.")
        progress = self._running[request.session_hash] = Progress()
        working, shown = asyncio.create_task(self._run(values, progress, visitor_of(request))), None
        try:
            while not working.done():
                if (now := (f"{progress.status}…", self._pieces(progress))) != shown:
                    yield self._view.in_progress("busy", *(shown := now))
                await asyncio.wait([working], timeout=_UPDATE_SECONDS)
            yield working.result()
        finally:
            progress.stopped.set()
            self._running.pop(request.session_hash, None)

    async def _run(self, values: Values, progress: Progress, visitor: str) -> Update:
        def work(engine: Engine) -> Update:
            # `--reference` is the counterpart of the model that the server started with.
            other = self._site.reference if engine.checkpoint.name == self._host.first_model else None
            options = ReferenceOptions(other, values[self._dtype], values[self._attention], self._site.reference_python)
            length, pixels = int(values[self._length]), self._resolution.pixels(engine, values)
            comparison = compare_engine(engine, self._messages(values), options, length, pixels, progress.watch)
            return self._view.show(comparison, visitor)

        try:
            async with self._host.lease() as engine:
                return await asyncio.to_thread(work, engine)
        except VergenceError as error:
            return self._view.in_progress("bad", str(error), self._pieces(progress))

    def _messages(self, values: Values) -> list[dict[str, Any]]:
        files = [Attachment(path, kind_of(path)) for path in map(Path, values[self._files] or [])]
        earlier = values[self._earlier] if values[self._with_earlier] else []
        return [*earlier, Exchange(values[self._prompt], files).messages()[0]]

    def _pieces(self, progress: Progress) -> list[list[str]]:
        return list(map(self._host.engine.tokenizer.pieces, progress.tokens.values()))

    async def _stop(self, request: gr.Request) -> None:
        if progress := self._running.get(request.session_hash):
            progress.stopped.set()

    def _open(self, request: gr.Request, paths: list[str]) -> Update:
        try:
            if len(paths) > 2:
                raise ComparisonError("Open one saved comparison, or two to set them against each other.")
            update = self._view.show(reopen(list(map(Path, paths))), visitor_of(request))
        except VergenceError as error:
            update = self._view.in_progress("bad", str(error), [[], []])
        return update | {self._saved: None}
