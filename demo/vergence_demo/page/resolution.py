"""The sliders for the least and the most that an image may cost."""

import math
from dataclasses import dataclass
from typing import Any

import gradio as gr

from vergence import Engine

from ..host import Host
from .shared import Update, Values

_FIRST_ON_A_CPU = 512 * 512  # which takes seconds


@dataclass(frozen=True)
class Steps:
    """A family's step is its smallest view: a tile if it tiles, and otherwise one token."""

    pixels: int = 1
    tokens: int = 1
    least: int = 1  # the server's limits, in steps
    most: int = 1

    @classmethod
    def of(cls, engine: Engine) -> "Steps":
        if not (vision := engine.family.vision) or not engine.decisions.pixels:
            return cls()
        unit = vision.least_pixels
        return cls(unit, vision.tokens(unit), *(max(1, limit // unit) for limit in engine.decisions.pixels.default))

    def count(self, tokens: Any) -> int:
        """The steps within a slider's value, which may be half typed, or meant for an earlier model."""
        return int(min(max(tokens // self.tokens, 1), self.most)) if isinstance(tokens, int | float) else self.most

    def label(self, count: int) -> str:
        side, views = math.isqrt(count * self.pixels), f"{count} view{'s' * (count > 1)}, " * (self.tokens > 1)
        return f"{views}{count * self.pixels:,} pixels, as in {side:,} × {side:,}"


class Resolution:
    def __init__(self, host: Host) -> None:
        self._host = host
        most, least = self._properties(host.engine, None)
        self.most = gr.Slider(label="Most tokens for an image", buttons=[], **most)
        self.least = gr.Slider(label="Fewest tokens for an image", buttons=[], **least)
        self.sliders = [self.most, self.least]

    async def labels(self, values: Values) -> Update:
        """For an event with no preprocessing, since Gradio would refuse a number while it is typed."""
        steps = Steps.of(self._host.engine)
        return {slider: gr.update(info=steps.label(steps.count(values[slider]))) for slider in self.sliders}

    def pixels(self, engine: Engine, values: Values) -> tuple[int | None, int | None]:
        """Where the sliders cross, the maximum wins."""
        if not engine.family.vision:
            return None, None
        steps = Steps.of(engine)
        most, least = (steps.count(values[slider]) * steps.pixels for slider in self.sliders)
        return min(least, most), most

    def adapt(self, engine: Engine, kept: Values | None) -> Update:
        """`kept`: the visitor's values, if they still apply."""
        return {s: gr.update(**new) for s, new in zip(self.sliders, self._properties(engine, kept), strict=True)}

    def _properties(self, engine: Engine, kept: Values | None) -> list[dict[str, Any]]:
        steps = Steps.of(engine)
        counts = [steps.most, steps.least]
        if kept:
            counts = [steps.count(kept[slider]) for slider in self.sliders]
        elif engine.device_type == "cpu":
            counts[0] = min(steps.most, max(steps.least, _FIRST_ON_A_CPU // steps.pixels))
        scale = {"minimum": steps.tokens, "maximum": max(steps.most, 2) * steps.tokens, "step": steps.tokens}
        state = {"visible": engine.family.vision is not None, "interactive": steps.most > 1}
        return [{**scale, **state, "value": count * steps.tokens, "info": steps.label(count)} for count in counts]
