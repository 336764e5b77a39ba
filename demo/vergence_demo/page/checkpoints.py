"""The Checkpoints tab: `vergence check` and `vergence prepare`, for the operator."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from typing import Any

import gradio as gr

import vergence_ckpt
from vergence import VergenceError
from vergence.options import DTYPES

from .checkpoints_view import findings_list, plan_view, report_view
from .engine_panel import reloading
from .markup import banner, escaped, refusal
from .shared import QUIET, Shared, Update, Values, is_operator, require_operator

_UPDATE_SECONDS = 0.1
_INVITATION = "Name a checkpoint. A check lists every fault without loading it, and a copy mends those that can be."
Updates = AsyncIterator[Update]


class Job:
    """Work on a thread of its own, which outlasts the browser tab but does not hold up the server's exit."""

    def __init__(self, activity: str, work: Callable[["Job"], Update]) -> None:
        self.news, self.cancel = banner("busy", f"{activity}…"), threading.Event()
        self.outcome: Future[Update] = Future()
        threading.Thread(target=self._run, args=(work,), name="vergence-checkpoint", daemon=True).start()

    def progress(self, activity: str, share: float) -> None:
        self.news = banner("busy", f"{activity}…", share=share)

    def _run(self, work: Callable[["Job"], Update]) -> None:
        try:
            self.outcome.set_result(work(self))
        except Exception as error:
            self.outcome.set_exception(error)


class CheckpointsTab:
    def __init__(self, shared: Shared) -> None:
        self._shared, self._host = shared, shared.host
        self._job: Job | None = None
        self._planned, self._loadable = gr.State(None), gr.State(None)
        self._lock = gr.HTML(elem_id="checkpoints-lock")
        with gr.Row(visible=False, elem_id="checkpoints") as self._body:
            with gr.Column(scale=2, min_width=300):
                self._lay_out()
            with gr.Column(scale=5, min_width=320):
                self._news = gr.HTML(banner("", _INVITATION), elem_id="checkpoint-news")
                self._details = gr.HTML(elem_id="checkpoint-details")
                with gr.Row(elem_classes="tools"):
                    self._write = gr.Button("Write the copy", variant="primary", visible=False)
                    self._load = gr.Button("Load this model", variant="primary", visible=False)
                    self._halt = gr.Button("Stop", visible=False)
        outputs = [self._news, self._details, self._write, self._load, self._halt, self._planned, self._loadable]
        checking = [self._check.click, self._model.submit]
        gr.on(checking, self._on_check, {self._model, self._deep, self._tp}, outputs, api_name="check", **QUIET)
        recipe = {self._model, self._target, *self._recipe.values()}
        self._plan.click(self._on_plan, recipe, outputs, api_name="plan", **QUIET)
        self._write.click(self._on_write, self._planned, outputs, api_name="prepare", **QUIET)
        self._load.click(self._on_load, self._loadable, outputs, api_name="load_checked", **QUIET)
        self._halt.click(self._on_stop, api_name="stop_checkpoint", **QUIET)
        # A plan that is shown no longer says what the form does.
        gr.on(
            [field.input for field in recipe],
            None,
            None,
            self._write,
            js="() => ({__type__: 'update', visible: false})",
        )
        shared.page.load(self._admit, None, [self._lock, self._body, self._model], **QUIET)

    def _lay_out(self) -> None:
        with gr.Group():
            self._model = gr.Textbox(label="Checkpoint", info="A hub id, or a folder on the server", max_lines=1)
            self._tp = gr.Number(self._host.flags.tp, label="Ranks", precision=0)
            self._deep = gr.Checkbox(label="Read the weights too")
        self._check = gr.Button("Check", variant="primary")
        with gr.Group():
            self._target = gr.Textbox(label="Folder for a repaired copy", info="It must not exist yet", max_lines=1)
            with gr.Accordion("Also change", open=False):
                self._recipe = {
                    "dtype": gr.Dropdown([("as it is", ""), *DTYPES], value="", label="Convert to"),
                    "lora": gr.Textbox(label="Merge the LoRA adapter in this folder", max_lines=1),
                    "overlay": gr.Textbox(label="Lay this folder's files on top", max_lines=1),
                    "shard_size": gr.Textbox(label="Shard size", placeholder="4GB", max_lines=1),
                }
        self._plan = gr.Button("Show the plan")

    def _admit(self, request: gr.Request) -> tuple[Any, ...]:
        if is_operator(request):
            return gr.update(visible=False), gr.update(visible=True), self._host.engine.checkpoint.name
        why = "This tab reads and writes the server's disk, so it is the operator's."
        return f'<div class="banner">{escaped(why)} {self._shared.how_to_operate()}</div>', gr.skip(), gr.skip()

    async def _on_check(self, request: gr.Request, values: Values) -> Updates:
        def work(job: Job) -> Update:
            model, options = (
                _given(values[self._model], "a checkpoint"),
                {"tp": values[self._tp], "deep": values[self._deep]},
            )
            report = vergence_ckpt.check(model, **options, progress=job.progress, cancel=job.cancel)
            return self._showing(*report_view(report), loadable=model if report.ok else None)

        async for update in self._run(request, "Checking", work):
            yield update

    async def _on_plan(self, request: gr.Request, values: Values) -> Updates:
        def work(job: Job) -> Update:
            model, target = _given(values[self._model], "a checkpoint"), _given(values[self._target], "a new folder")
            recipe = {name: (values[field] or "").strip() or None for name, field in self._recipe.items()}
            plan = vergence_ckpt.plan(model, target, **recipe)
            return self._showing(*plan_view(plan), planned=plan)

        async for update in self._run(request, "Planning", work):
            yield update

    async def _on_write(self, request: gr.Request, plan: vergence_ckpt.Plan | None) -> Updates:
        def work(job: Job) -> Update:
            if plan is None:
                raise VergenceError("Show the plan first.")
            findings = vergence_ckpt.prepare(plan, progress=job.progress, cancel=job.cancel)
            news = banner("warning" if findings else "good", f"The copy is in {plan.target}.", "Written")
            return self._showing(news, findings_list(findings) + plan_view(plan)[1], loadable=str(plan.target))

        async for update in self._run(request, "Writing", work):
            yield update

    async def _on_load(self, request: gr.Request, model: str | None) -> Updates:
        require_operator(request)
        if not model:
            raise refusal("Check a checkpoint first.", "Not loaded")
        async for news, is_running in reloading(self._host, {"model": model}):
            yield {self._news: news, self._halt: gr.update(visible=is_running)}

    async def _on_stop(self, request: gr.Request) -> None:
        require_operator(request)
        if self._job and not self._job.outcome.done():
            self._job.cancel.set()
        else:
            self._host.cancel_reload()

    async def _run(self, request: gr.Request, activity: str, work: Callable[[Job], Update]) -> Updates:
        """One job at a time. Whoever comes upon a running one follows that instead."""
        require_operator(request)
        if self._job and not self._job.outcome.done():
            gr.Info("An earlier job is still running. Let it end, or stop it, and then try again.", title="Not started")
        else:
            self._job = Job(activity, work)
        job, shown = self._job, ""
        while not job.outcome.done():
            if job.news != shown:
                yield self._showing(shown := job.news) | {self._halt: gr.update(visible=True)}
            await asyncio.sleep(_UPDATE_SECONDS)
        try:
            yield job.outcome.result()
        except VergenceError as error:
            yield self._showing(banner("bad", str(error)))

    def _showing(self, news: str, details: str = "", planned: Any = None, loadable: str | None = None) -> Update:
        return {
            self._news: news,
            self._details: details,
            self._planned: planned,
            self._loadable: loadable,
            self._write: gr.update(visible=planned is not None),
            self._load: gr.update(visible=loadable is not None and not self._host.fixed),
            self._halt: gr.update(visible=False),
        }


def _given(text: str | None, wanted: str) -> str:
    if not (text := (text or "").strip()):
        raise VergenceError(f"Name {wanted} first.")
    return text
