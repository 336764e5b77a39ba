"""The operator's toggles, which reload the engine for everyone."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

import gradio as gr

from vergence import VergenceError
from vergence.startup import DEFAULT_MODELS

from ..host import Host
from .choices import TOGGLES, Toggle, changes_for, current, outlook
from .markup import banner, escaped, refusal
from .shared import QUIET, Shared, Update, is_operator, require_operator

_UPDATE_SECONDS = 0.1


class EnginePanel:
    """A toggle is a row of buttons, since one choice of a `gr.Radio` cannot be disabled."""

    def __init__(self, shared: Shared) -> None:
        self._shared, self._host = shared, shared.host
        self._note = gr.HTML(elem_id="engine-note")
        self._news = gr.HTML(elem_id="engine-news")
        self._cancel = gr.Button("Cancel the change", size="sm", visible=False)
        self._buttons: dict[tuple[str, Any], gr.Button] = {}
        self._remarks: dict[str, gr.HTML] = {}
        for toggle in TOGGLES:
            self._lay_out(toggle)
        self._model = gr.Dropdown(
            label="Model", info="A hub id, or a folder on the server", allow_custom_value=True, interactive=False
        )
        self._load = gr.Button("Load this model", size="md", interactive=False)
        toggles = [*self._buttons.values(), *self._remarks.values()]
        self.adapted = [self._note, self._cancel, *toggles, self._model, self._load]
        outputs = [self._news, *self.adapted]
        for (option, value), button in self._buttons.items():
            route = f"set_{option}_{value}".replace("-", "_").lower()
            button.click(self._chooser(option, value), None, outputs, api_name=route, **QUIET)
        self._load.click(self._load_model, self._model, outputs, api_name="load_model", **QUIET)
        self._cancel.click(self._cancel_reload, None, self._cancel, api_name="cancel_reload", **QUIET)
        shared.page.load(self.adapt, None, self.adapted, **QUIET)

    def _lay_out(self, toggle: Toggle) -> None:
        with gr.Column(elem_classes="toggle", elem_id=f"toggle-{toggle.option}"):
            gr.HTML(f"<p>{toggle.title}</p>")
            with gr.Row():
                for label, value in toggle.values.items():
                    self._buttons[toggle.option, value] = gr.Button(label, size="sm", min_width=0, interactive=False)
            self._remarks[toggle.option] = gr.HTML()

    def adapt(self, request: gr.Request) -> Update:
        host, engine, operates = self._host, self._host.engine, is_operator(request)
        is_open = operates and not host.fixed
        note = escaped(host.fixed) or "A change reloads the engine for everyone, once running replies have ended."
        if not operates:
            note = f"These change the engine for everyone, so they are the operator's. {self._shared.how_to_operate()}"
        update: Update = {self._note: f'<p class="hint">{note}</p>'}
        update[self._cancel] = gr.update(visible=operates and host.reloading is not None)  # also after a refresh
        for toggle in TOGGLES:
            remarks: dict[str, list[str]] = {}
            for label, value in toggle.values.items():
                prospect = outlook(engine, toggle.option, value)
                remarks.setdefault(prospect.remark, []).append(label)
                variant = "primary" if prospect.runs and value == current(engine, toggle.option) else "secondary"
                update[self._buttons[toggle.option, value]] = gr.update(
                    variant=variant, interactive=is_open and prospect.runs
                )
            lines = [escaped(f"{', '.join(labels)}: {remark}") for remark, labels in remarks.items() if remark]
            update[self._remarks[toggle.option]] = "".join(f'<p class="hint">{line}</p>' for line in lines)
        known = list(dict.fromkeys([engine.checkpoint.name, host.first_model, *DEFAULT_MODELS.values()]))
        models = {"choices": known, "value": known[0]} if operates else {}
        update[self._model] = gr.update(interactive=is_open, visible=operates, **models)
        return update | {self._load: gr.update(interactive=is_open, visible=operates)}

    def _chooser(self, option: str, value: Any) -> Callable[[gr.Request], AsyncIterator[Update]]:
        async def choose(request: gr.Request) -> AsyncIterator[Update]:
            require_operator(request)
            engine = self._host.engine
            if not (prospect := await asyncio.to_thread(outlook, engine, option, value)).runs:
                raise refusal(prospect.remark, "Not changed")
            if value == current(engine, option) and not engine.loop.trouble:
                yield {self._news: banner("", "That is the present choice.")}
                return
            async for update in self._change(request, changes_for(engine, option, value)):
                yield update

        return choose

    async def _load_model(self, request: gr.Request, model: str | None) -> AsyncIterator[Update]:
        require_operator(request)
        if not (model := (model or "").strip()):
            raise refusal("Name a hub id or a folder first.", "Not changed")
        async for update in self._change(request, {"model": model}):
            yield update

    async def _change(self, request: gr.Request, changes: dict[str, Any]) -> AsyncIterator[Update]:
        async for news, is_running in reloading(self._host, changes):
            ending = {} if is_running else await asyncio.to_thread(self.adapt, request)
            yield {self._news: news, self._cancel: gr.update(visible=is_running)} | ending

    async def _cancel_reload(self, request: gr.Request) -> Update:
        require_operator(request)
        self._host.cancel_reload()
        return {self._cancel: gr.update(visible=False)}


async def reloading(host: Host, changes: dict[str, Any]) -> AsyncIterator[tuple[str, bool]]:
    """Reloads. Yields a banner whenever there is news, and whether more is to come."""
    try:
        reload, shown = host.reload(**changes), ""
    except VergenceError as error:
        raise refusal(str(error), "Not changed") from error
    while not reload.ended.is_set():
        if (news := banner("busy", f"{reload.activity}…", share=reload.share)) != shown:
            yield (shown := news), True
        await asyncio.sleep(_UPDATE_SECONDS)
    if not reload.failure:
        yield (
            banner(
                "good", " ".join([f"{host.engine.checkpoint.name} is ready.", *host.engine.decisions.notes]), "Loaded"
            ),
            False,
        )
    else:
        outcome = "Choose a model to load." if host.engine.loop.trouble else "The earlier model is serving."
        yield banner("bad", f"{reload.failure} {outcome}", "Not changed"), False
