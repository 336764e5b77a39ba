"""The system prompt and the sampling settings. They start at the checkpoint's own."""

from typing import Any

import gradio as gr

from vergence import Engine

from .shared import Update, Values

_LABELS = {
    "max_tokens": "Longest reply, in tokens",
    "temperature": "Temperature",
    "top_p": "Top-p",
    "top_k": "Top-k",
    "repetition_penalty": "Repetition penalty",
}


class Settings:
    def __init__(self, engine: Engine) -> None:
        self.system = gr.Textbox(label="System prompt", lines=2)
        self._sliders = {
            name: gr.Slider(label=_LABELS[name], buttons=[], **new) for name, new in _scales(engine).items()
        }
        self._seed = gr.Textbox(label="Seed", placeholder="A new one for each reply", max_lines=1)
        self.controls = [self.system, *self._sliders.values(), self._seed]

    def sampling(self, values: Values) -> dict[str, Any]:
        """A seed that is no number stays text, for the engine to refuse."""
        seed = (values[self._seed] or "").strip()
        chosen = {name: values[slider] for name, slider in self._sliders.items()}
        return chosen | ({"seed": int(seed) if seed.isdecimal() and len(seed) < 30 else seed} if seed else {})

    def adapt(self, engine: Engine, kept: Values | None) -> Update:
        update = {}
        for name, scale in _scales(engine).items():
            slider = self._sliders[name]
            value = min(kept[slider], scale["maximum"]) if kept and kept[slider] is not None else scale["value"]
            update[slider] = gr.update(**scale | {"value": value})
        return update


def _scales(engine: Engine) -> dict[str, dict[str, Any]]:
    def scale(least: float, most: float, value: float, info: str | None = None) -> dict[str, Any]:
        steps = {"step": 1, "precision": 0} if isinstance(most, int) else {"step": 0.01}
        return {"minimum": min(least, value), "maximum": max(most, value), "value": value, "info": info, **steps}

    usual = engine.sampling({})
    longest = max(2, min(engine.max_length, engine.options.max_new_tokens or engine.max_length))
    return {
        "max_tokens": scale(1, longest, min(1024, longest, engine.max_length // 2)),
        "temperature": scale(0, 2.0, usual.temperature, "0 always takes the likeliest token"),
        "top_p": scale(0.01, 1.0, usual.top_p),
        "top_k": scale(0, 100, usual.top_k, "0 is no limit. At 1 the temperature has no effect"),
        "repetition_penalty": scale(1, 2.0, usual.repetition_penalty),
    }
