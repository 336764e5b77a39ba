"""The Checkpoints tab: `vergence check` and `vergence prepare`, for the operator."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gradio as gr

import vergence_ckpt
from vergence import Options, VergenceError

from ..changes import Changes
from ..jobs import Job, on_thread
from ..markup import banner, button, escaped, hint
from ..shared import OPERATORS, Shared
from ..visitors import Visitor
from ..widgets import (
    BRIEF,
    elements,
    is_operator,
    live_view,
    on_operators,
    operators_buttons,
    remember,
    require_operator,
)
from .view import findings_list, plan_view, report_view

_INVITATION = "Name a checkpoint. A check lists every fault without loading it, and a copy mends those that can be."
_RECIPE = ("dtype", "quantization", "lora", "overlay", "shard_size")
_PLACE = "checkpoints"
Form = Mapping[str, Any]


@dataclass(frozen=True)
class Outcome:
    news: str
    details: str
    plan: vergence_ckpt.Plan | None = None  # which can be written
    model: str | None = None  # which can be loaded


class Work(Job):
    def __init__(self, activity: str, form: Form, work: Callable[["Work"], Outcome]) -> None:
        """`form`: the fields that the outcome speaks of."""
        super().__init__()
        self.form, self._work = form, work
        self.news = banner("busy", f"{activity}…")
        self.outcome: Outcome | None = None

    async def run(self) -> None:
        self.interrupt = lambda: None  # the work watches `stopped`
        self.outcome = await on_thread(lambda: self._work(self))

    def progress(self, activity: str, share: float) -> None:
        self.news = banner("busy", f"{activity}…", share=share)

    def is_about(self, form: Form) -> bool:
        return all(_text(form.get(name, value)) == _text(value) for name, value in self.form.items())


class CheckpointsTab:
    """One job at a time, which every operator sees."""

    def __init__(self, shared: Shared, changes: Changes) -> None:
        self._shared, self._host, self._changes = shared, shared.host, changes
        self._work: Work | None = None
        self._was_in_the_way: Work | None = None
        shared.topics["checkpoints"] = lambda visitor, _: self._view(visitor) if visitor.is_operator else ""
        shared.topics["checkpoints-lock"] = self._lock
        elements(live_view("checkpoints-lock"), elem_id="checkpoints-lock")
        with gr.Row(visible=False, elem_id="checkpoints") as body:
            with gr.Column(scale=2, min_width=300, elem_classes="needs-server"):
                check, plan = self._lay_out_form()
            with gr.Column(scale=5, min_width=320):
                view = operators_buttons("checkpoints")
        model, inputs = self._fields["checkpoint"], set(self._fields.values())
        on_operators([check.click, model.submit], self._check, inputs, "check")
        on_operators([plan.click], self._plan, inputs, "plan")
        on_operators([view.click], self._act, inputs, "act")
        remember(shared.blocks, self._fields).then(self._admit, model, [body, model], api_name="admit", **BRIEF)

    def _lay_out_form(self) -> tuple[gr.Button, gr.Button]:
        fields = self._fields = dict[str, Any]()
        with gr.Group():
            info = "A hub id, or a folder on the server"
            fields["checkpoint"] = gr.Textbox(label="Checkpoint", info=info, max_lines=1)
            fields["ranks"] = gr.Number(self._host.flags.tp, label="Ranks")
            fields["deep"] = gr.Checkbox(label="Read the weights too")
        check = gr.Button("Check", variant="primary")
        with gr.Group():
            fields["target"] = gr.Textbox(label="Folder for a repaired copy", info="It must not exist yet", max_lines=1)
            with gr.Accordion("Also change", open=False):
                fields["dtype"] = gr.Dropdown([("as it is", ""), *Options.DTYPES], value="", label="Convert to")
                choices = [("as it is", ""), *Options.QUANTIZATIONS[1:]]
                fields["quantization"] = gr.Dropdown(choices, value="", label="Round the language model to")
                fields["lora"] = gr.Textbox(label="Merge the LoRA adapter in this folder", max_lines=1)
                fields["overlay"] = gr.Textbox(label="Lay this folder's files on top", max_lines=1)
                fields["shard_size"] = gr.Textbox(label="Shard size", placeholder="4GB", max_lines=1)
        return check, gr.Button("Show the plan")

    def _admit(self, request: gr.Request, model: str | None) -> tuple[Any, Any]:
        if not is_operator(request):
            return gr.skip(), gr.skip()
        return gr.update(visible=True), model or self._host.engine.info.model.name

    def _lock(self, visitor: Visitor, _: str) -> str:
        why = escaped("This tab reads and writes the server's disk, so it is the operator's.")
        return "" if visitor.is_operator else f'<div class="banner">{why} {self._shared.how_to_operate()}</div>'

    def _view(self, visitor: Visitor) -> str:
        work, news, details, buttons = self._work, banner("", _INVITATION), "", ""
        if work and not work.has_ended:
            late = "Not started: let this end, or stop it, and then try again." * (self._was_in_the_way is work)
            news, buttons = work.news + hint(late), button("stop", "Stop")
        elif work and not work.outcome:
            news = banner("bad", work.failure) if work.failure else banner("", "", "Stopped")
        elif work and (outcome := work.outcome):
            news, details = outcome.news, outcome.details
            if not work.is_about(visitor.fields):
                news += hint("The form has changed since. Check, or show the plan, again.")
            elif outcome.plan:
                buttons = button("write", "Write the copy", primary=True)
            elif outcome.model and not (self._host.fixed or self._host.reloading):
                buttons = button("load", "Load this model", primary=True)
        return (
            f'<div id="checkpoint-news" class="stack">{news}{self._changes.news(_PLACE)}</div>'
            f'<div class="tools">{buttons}</div><div id="checkpoint-details">{details}</div>'
        )

    async def _check(self, request: gr.Request, values: dict[Any, Any]) -> None:
        def work(job: Work) -> Outcome:
            model, ranks = _given(form["checkpoint"], "a checkpoint"), form["ranks"]
            if not (ranks and ranks >= 1 and ranks % 1 == 0):
                raise VergenceError("“Ranks” must be a whole number of at least 1.")
            options = {"tp": int(ranks), "deep": form["deep"], "progress": job.progress, "cancel": job.stopped}
            report = vergence_ckpt.check(model, **options)
            return Outcome(*report_view(report), model=model if report.ok else None)

        form = self._form(request, values, "checkpoint", "ranks", "deep")
        self._start(Work("Checking", form, work))

    async def _plan(self, request: gr.Request, values: dict[Any, Any]) -> None:
        def work(job: Work) -> Outcome:
            model, target = _given(form["checkpoint"], "a checkpoint"), _given(form["target"], "a new folder")
            plan = vergence_ckpt.plan(model, target, **{name: _text(form[name]) or None for name in _RECIPE})
            return Outcome(*plan_view(plan), plan=plan)

        form = self._form(request, values, "checkpoint", "target", *_RECIPE)
        self._start(Work("Planning", form, work))

    async def _act(self, request: gr.Request, values: dict[Any, Any], click: gr.EventData) -> None:
        form, work = self._form(request, values, *self._fields), self._work
        outcome = work.outcome if work and work.is_about(form) else None
        if click.name == "cancel":
            self._host.cancel_reload()
        elif click.name == "stop" and work:
            work.stop()
        elif click.name == "load" and outcome and outcome.model:
            self._changes.load(_PLACE, outcome.model)
        elif click.name == "write" and work and outcome and (plan := outcome.plan):
            self._start(Work("Writing", work.form, lambda job: _write(plan, job)))

    def _form(self, request: gr.Request, values: dict[Any, Any], *names: str) -> Form:
        require_operator(request)
        return {name: values[self._fields[name]] for name in names}

    def _start(self, work: Work) -> None:
        if self._work and not self._work.has_ended:
            self._was_in_the_way = self._work
            return
        self._work = work
        self._changes.clear(_PLACE)
        self._shared.jobs.start(OPERATORS, secrets.token_hex(8), work)


def _write(plan: vergence_ckpt.Plan, job: Work) -> Outcome:
    findings = vergence_ckpt.prepare(plan, progress=job.progress, cancel=job.stopped)
    news = banner("warning" if findings else "good", f"The copy is in {plan.target}.", "Written")
    return Outcome(news, findings_list(findings) + plan_view(plan)[1], model=str(plan.target))


def _text(value: object) -> str:
    return str(value or "").strip()


def _given(text: str | None, wanted: str) -> str:
    if not _text(text):
        raise VergenceError(f"Name {wanted} first.")
    return _text(text)
