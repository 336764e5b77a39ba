"""The sliders for the least and the most pixels of an image, in the family's own steps."""

import gradio as gr

from vergence.core import Core


class Resolution:
    """They count views for a family that tiles, and image tokens for one that does not."""

    def __init__(self, core: Core) -> None:
        self._sight, limits = core.family.sight, core.decisions.pixels
        self._unit = self._sight.least_pixels if self._sight else 1
        least, most = (pixels // self._unit for pixels in limits.default) if limits else (1, 1)
        units = "views" if self._sight and self._sight.tiled else "image tokens"
        # On a CPU, start with what takes seconds.
        first = min(most, max(1, least, 512 * 512 // self._unit)) if core.device_type == "cpu" else most
        self.sliders = [
            gr.Slider(
                *(1, max(most, 2), max(value, 1)),
                step=1,
                label=f"{which} {units} for an image",
                info=self._in_pixels(max(value, 1)),
                visible=self._sight is not None,
                interactive=most > 1,
            )
            for which, value in (("Fewest", least), ("Most", first))
        ]
        for slider in self.sliders:
            slider.change(lambda steps: gr.update(info=self._in_pixels(steps)), slider, slider, show_progress="hidden")

    def pixels(self, least: float, most: float) -> tuple[int | None, int | None]:
        """Where the sliders cross, the maximum wins."""
        return (int(min(least, most)) * self._unit, int(most) * self._unit) if self._sight else (None, None)

    def _in_pixels(self, steps: float) -> str:
        pixels = int(steps) * self._unit
        return f"{pixels:,} pixels, {self._sight.tokens(pixels):,} tokens" if self._sight else ""
