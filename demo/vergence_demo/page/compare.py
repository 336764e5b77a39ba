"""The Compare tab. The reference's checkpoint and interpreter are the operator's flags; no visitor can name them."""

import asyncio
import threading
from collections.abc import AsyncIterator
from pathlib import Path

import gradio as gr

from vergence import ComparisonError, VergenceError
from vergence.comparison.question import MOST_TOKENS, USUAL_TOKENS
from vergence.comparison.reference_side import ATTENTIONS, ReferenceOptions
from vergence.comparison.run import compare_engine
from vergence.core import Core
from vergence.options import DTYPES

from ..comparing import reopen
from ..site import Site
from .comparison_view import ComparisonView, Update
from .files import COOKIE, Files
from .markup import refusal
from .resolution import Resolution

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
    def __init__(self, core: Core, site: Site, files: Files, page: gr.Blocks) -> None:
        self._core, self._site = core, site
        self._running: dict[str | None, Progress] = {}  # by browser tab
        sees = core.family.sight is not None
        with gr.Row():
            with gr.Column(scale=1, min_width=280):
                prompt = gr.Textbox("Describe this image." if sees else "", label="Question", lines=2)
                pictures = gr.File(
                    label="Pictures", file_count="multiple", visible=sees, height=140, elem_id="pictures"
                )
                with gr.Row():
                    start, stop = (
                        gr.Button("Compare", variant="primary", min_width=100),
                        gr.Button("Stop", min_width=80),
                    )
                self._resolution = Resolution(core)
                length = gr.Slider(1, MOST_TOKENS, USUAL_TOKENS, step=1, label="Tokens to compare")
                dtype = gr.Dropdown([("the engine's", "auto"), *DTYPES], value="auto", label="transformers' dtype")
                attention = gr.Dropdown(list(ATTENTIONS), value="auto", label="transformers' attention")
                saved = gr.File(
                    label="Open a saved comparison, or two", file_count="multiple", height=140, elem_id="saved"
                )
            with gr.Column(scale=3, min_width=320):
                self._view = ComparisonView(files)
        inputs = [prompt, pictures, *self._resolution.sliders, length, dtype, attention]
        # One at a time, since each loads a second model.
        start.click(
            self._compare,
            inputs,
            self._view.outputs,
            concurrency_limit=1,
            show_progress="minimal",
            show_progress_on=self._view.verdict,
        )
        saved.upload(self._open, saved, [*self._view.outputs, saved], show_progress="hidden")
        stop.click(self._stop, show_progress="hidden")
        page.unload(self._stop)
        self._saved = saved

    async def _compare(
        self,
        request: gr.Request,
        prompt: str,
        pictures: list[str] | None,
        least: float,
        most: float,
        length: float,
        dtype: str,
        attention: str,
    ) -> AsyncIterator[Update]:
        if not (prompt.strip() or pictures):
            raise refusal("Write a question or add a picture first.")
        core, progress = self._core, Progress()
        messages = [{"role": "user", "content": [*map(Path, pictures or []), prompt]}]

        def work() -> Update:
            try:
                options = ReferenceOptions(self._site.reference, dtype, attention, self._site.reference_python)
                pixels = self._resolution.pixels(least, most)
                comparison = compare_engine(core, messages, options, int(length), pixels, progress.watch)
            except VergenceError as error:
                return self._view.in_progress(str(error), pieces(), "failed")
            return self._view.show(comparison, request.cookies.get(COOKIE, ""))

        def pieces() -> list[list[str]]:
            return list(map(core.tokenizer.pieces, progress.tokens.values()))

        self._running[request.session_hash] = progress
        working, shown = asyncio.create_task(asyncio.to_thread(work)), None
        try:
            while not working.done():
                if (now := (f"{progress.status}…", pieces())) != shown:
                    yield self._view.in_progress(*(shown := now))
                await asyncio.wait([working], timeout=_UPDATE_SECONDS)
            yield working.result()
        finally:
            progress.stopped.set()
            self._running.pop(request.session_hash, None)

    async def _stop(self, request: gr.Request) -> None:
        if progress := self._running.get(request.session_hash):
            progress.stopped.set()

    def _open(self, request: gr.Request, paths: list[str]) -> Update:
        try:
            if len(paths) > 2:
                raise ComparisonError("Open one saved comparison, or two to set them against each other.")
            update = self._view.show(reopen(list(map(Path, paths))), request.cookies.get(COOKIE, ""))
        except VergenceError as error:
            update = self._view.in_progress(str(error), [[], []], "failed")
        return update | {self._saved: None}
