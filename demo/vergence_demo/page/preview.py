"""The panel that shows what the model sees."""

import asyncio
import secrets
from dataclasses import dataclass, field
from pathlib import Path

import gradio as gr

from .attachments import Pictures
from .magnifier import Spot
from .preview_view import cost, details, selector
from .resolution import Resolution
from .seeing import Seen, see
from .shared import QUIET, Shared, Update, Values, carrier

_EMPTY = '<p class="hint empty">Add a picture, and it shows here at the size that the model gets it.</p>'
_TEXT_ONLY = '<p class="hint empty">This model takes text only.</p>'


@dataclass
class Focus:
    """What one visitor is looking at."""

    seen: dict[Path, Seen] = field(default_factory=dict)  # each file of the conversation and the message box
    chosen: Path | None = None
    spots: dict[Path, Spot] = field(default_factory=dict)


class Preview:
    def __init__(self, shared: Shared, pictures: Pictures, box: gr.MultimodalTextbox, conversation: gr.State) -> None:
        self._host, self._pictures, self._box, self._conversation = shared.host, pictures, box, conversation
        self._focus = gr.State(Focus())
        self.cue, attached = carrier(), carrier()  # a new value in either redraws the panel
        with gr.Group():
            self._view = view = gr.HTML(
                _EMPTY if shared.host.engine.family.vision else _TEXT_ONLY,
                js_on_load="vergence.watchPreview(element, trigger)",
                apply_default_css=False,
                elem_id="preview",
            )
            self.resolution = Resolution(shared.host)
        # The box changes with every key, and the server need hear only of its files.
        box.change(None, box, attached, js="message => (message?.files ?? []).map(file => file.path).join()")
        inputs = {self._focus, conversation, box, *self.resolution.sliders}
        changes = [source.change for source in (self.cue, attached, *self.resolution.sliders)]
        outputs = [view, *self.resolution.sliders]  # in one event, since each costs a round trip
        gr.on(changes, self._show, inputs, outputs, trigger_mode="always_last", preprocess=False, **QUIET)
        view.select(self._look, inputs, outputs, trigger_mode="always_last", preprocess=False, **QUIET)

    @staticmethod
    def new_cue() -> str:
        return secrets.token_hex(4)

    async def _look(self, values: Values, click: gr.EventData) -> Update:
        focus = values[self._focus]
        if hasattr(click, "file"):
            focus.chosen = dict(enumerate(focus.seen)).get(click.file)
        elif focus.chosen:
            focus.spots[focus.chosen] = (min(max(click.x, 0), 1), min(max(click.y, 0), 1))
        return await self._show(values)

    async def _show(self, values: Values) -> Update:
        return {self._view: await asyncio.to_thread(self._render, values)} | await self.resolution.labels(values)

    def _render(self, values: Values) -> str:
        engine, focus = self._host.engine, values[self._focus]
        if not engine.family.vision:
            return _TEXT_ONLY
        pixels = self.resolution.pixels(engine, values)
        paths = [file.path for file in values[self._conversation].attachments()]
        paths += [Path(file["path"]) for file in (values[self._box] or {}).get("files", [])]
        if not paths:
            return _EMPTY
        earlier = focus.seen
        seen = {path: see(engine, path, pixels, self._pictures, earlier.get(path)) for path in dict.fromkeys(paths)}
        if focus.chosen not in seen or seen.keys() - earlier.keys():
            focus.chosen = paths[-1]
        focus.seen, chosen = seen, seen[focus.chosen]
        shown = details(engine, chosen, self._pictures, focus.spots.get(chosen.path))
        return selector(list(seen.values()), chosen) + shown + cost(engine, [seen[path] for path in paths])
