"""The operator's toggles, which reload the engine for everyone."""

import asyncio
from dataclasses import dataclass
from typing import Any

import gradio as gr

from vergence import Options, limits

from ..changes import Changes
from ..markup import escaped, hint
from ..shared import Shared
from ..visitors import Visitor
from ..widgets import BRIEF, elements, is_operator, on_operators, operators_buttons, require_operator


@dataclass(frozen=True)
class Toggle:
    title: str
    values: dict[str, Any]  # by label


@dataclass(frozen=True)
class Outlook:
    runs: bool = True
    remark: str = ""
    weights: int = 0  # bytes, where that is what the toggle is about


_DTYPES = {
    "dtype": Toggle("Language model's dtype", {name: name for name in Options.DTYPES}),
    "vision_dtype": Toggle("Vision tower's dtype", {name: name for name in Options.DTYPES}),
}
_IN_SIGHT = _DTYPES | {"quantization": Toggle("Quantization", {name: name for name in Options.QUANTIZATIONS})}
_OTHERS = {
    "attention": Toggle("Attention", {name: name for name in Options.ATTENTIONS}),
    "deterministic": Toggle("Deterministic: equal bits in any batch", {"off": False, "on": True}),
    "draft": Toggle("Drafts: several tokens a step", {"off": "off", "auto": "auto"}),
}


class EnginePanel:
    def __init__(self, shared: Shared, changes: Changes) -> None:
        self._shared, self._host, self._changes = shared, shared.host, changes
        self._outlooks: dict[tuple[int, str, Any], Outlook] = {}
        shared.topics["dtypes"] = lambda visitor, _: self._toggles(visitor, _IN_SIGHT) + self._news(visitor, "dtypes")
        shared.topics["engine"] = lambda visitor, _: self._toggles(visitor, _OTHERS) + self._note(visitor)
        shared.topics["engine-news"] = lambda visitor, _: self._news(visitor, "engine")

    def lay_out_dtypes(self) -> None:
        """Apart from the rest, since they are to be in sight."""
        with gr.Column(elem_id="dtypes"):
            self._views = [operators_buttons("dtypes")]

    def lay_out_rest(self) -> None:
        self._views.append(operators_buttons("engine"))
        with gr.Column(visible=False, elem_classes="needs-server") as form:
            info = "A hub id, or a folder on the server"
            model = gr.Dropdown(label="Model", info=info, allow_custom_value=True, interactive=True)
            load = gr.Button("Load this model", size="md")
        self._views.append(operators_buttons("engine-news"))
        watcher = elements("", "main.onNewModel(() => trigger('change'))", elem_classes="unseen")
        watcher.change(self._adapt, None, [form, model], api_name="adapt", **BRIEF)
        on_operators([load.click], self._load, model, "load_model")
        on_operators([view.click for view in self._views], self._choose, None, "choose")

    def _adapt(self, request: gr.Request) -> tuple[Any, Any]:
        host = self._host
        if not is_operator(request) or host.fixed:
            return gr.update(visible=False), gr.skip()
        known = list(dict.fromkeys([host.engine.info.model.name, host.first_model, *Options.DEFAULT_MODELS.values()]))
        return gr.update(visible=True), gr.update(choices=known, value=known[0])

    async def _load(self, request: gr.Request, model: str | None) -> None:
        require_operator(request)
        if model := (model or "").strip():
            self._changes.load("engine", model)
        else:
            self._changes.refuse("engine", "Name a hub id or a folder first.")

    async def _choose(self, request: gr.Request, click: gr.EventData) -> None:
        require_operator(request)
        if (option := click.name) == "cancel":
            return self._host.cancel_reload()
        value, place = (_IN_SIGHT | _OTHERS)[option].values[click.value], "dtypes" if option in _IN_SIGHT else "engine"
        if not (outlook := await asyncio.to_thread(self._outlook, option, value)).runs:
            return self._changes.refuse(place, outlook.remark)
        self._changes.dtypes_are_chosen |= option in _DTYPES
        if value != self._current(option) or not self._host.health().ok:
            self._changes.start(place, **self._with(option, value))

    def _toggles(self, visitor: Visitor, toggles: dict[str, Toggle]) -> str:
        rows, remarks = [], dict[str, dict[str, None]]()
        is_open = visitor.is_operator and not self._host.fixed
        for option, toggle in toggles.items():
            if (current := self._current(option)) is None:
                continue
            buttons = []
            for label, value in toggle.values.items():
                outlook = self._outlook(option, value)
                remarks.setdefault(outlook.remark, {})[label] = None
                state = (
                    f'aria-pressed="{str(value == current).lower()}"{" disabled" * (not (is_open and outlook.runs))}'
                )
                size = f"<small>{limits.in_units(outlook.weights)}</small>" if outlook.weights else ""
                buttons.append(f'<button name="{option}" value="{label}" {state}>{label}{size}</button>')
            title = escaped(toggle.title)
            rows.append(
                f'<div class="toggle" id="toggle-{option}" role="group" aria-label="{title}">'
                f"<span>{title}</span><div>{''.join(buttons)}</div></div>"
            )
        return "".join([*rows, *(hint(f"{', '.join(labels)}: {why}") for why, labels in remarks.items() if why)])

    def _note(self, visitor: Visitor) -> str:
        note = escaped(self._host.fixed) or "A change reloads the engine for everyone, once running replies have ended."
        if not visitor.is_operator:
            note = f"These change the engine for everyone, so they are the operator's. {self._shared.how_to_operate()}"
        return f'<p class="hint" id="engine-note">{note}</p>'

    def _news(self, visitor: Visitor, place: str) -> str:
        news = self._changes.news(place) if visitor.is_operator else ""
        return f'<div id="engine-news">{news}</div>' if news else ""

    def _current(self, option: str) -> Any:
        info = self._host.engine.info
        return getattr(info if option in _DTYPES else info.options, option)

    def _with(self, option: str, value: Any) -> dict[str, Any]:
        """Each dtype has its own toggle, so the vision tower's does not follow the language model's here."""
        return self._changes.dtypes() | {option: value}

    def _outlook(self, option: str, value: Any) -> Outlook:
        """Asks what start-up would decide, short of loading."""
        key, engine = (self._host.generation, option, value), self._host.engine
        if key not in self._outlooks:
            why_not = engine.estimate.why_not(**self._with(option, value))
            is_slow = option in _DTYPES and value not in engine.info.native_dtypes
            shows_size = option == "quantization" and not why_not
            weights = engine.estimate.weights(**self._with(option, value)) if shows_size else 0
            remark = why_not or "only emulated here, and so much slower." * is_slow
            self._outlooks[key] = Outlook(not why_not, remark, weights)
        return self._outlooks[key]
