"""The numbers that a visitor can set. The browser stores them as typed; they are read here, and only here."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vergence import Comparison, Engine, RequestError

LABELS = {
    "most_tokens": "Most tokens for an image",
    "fewest_tokens": "Fewest tokens for an image",
    "max_tokens": "Longest reply, in tokens",
    "temperature": "Temperature",
    "top_p": "Top-p",
    "top_k": "Top-k",
    "repetition_penalty": "Repetition penalty",
    "seed": "Seed",
    "compared_tokens": "Tokens to compare",
}
SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "seed")
RESOLUTION = ("most_tokens", "fewest_tokens")
_FIRST_PIXELS_ON_A_CPU = 512 * 512  # which takes seconds
_WHOLE = re.compile(r"[+-]?(\d{1,30}|\d{1,3}([,. ]\d{3}){1,9})")  # with or without thousands marked
_DECIMAL = re.compile(r"[+-]?(\d{1,30}[.,]?\d{0,30}|[.,]\d{1,30})")


@dataclass(frozen=True)
class Control:
    least: float
    most: float
    default: float | None
    step: float = 1  # an int if it takes whole numbers only
    remark: str = ""

    @property
    def wanted(self) -> str:
        return f"a {'whole ' * isinstance(self.step, int)}number from {self.least:,} to {self.most:,}"

    def read(self, text: str) -> Any:
        """Raises `ValueError`. An empty field stands for the default."""
        if not text:
            return self.default
        if not self.least <= (value := self._number(text)) <= self.most:
            raise ValueError(text)
        return value

    def describe(self, text: str) -> dict[str, Any]:
        """For browser/controls.js."""
        return {"scale": {"min": self.least, "max": self.most, "step": self.step}, "remark": self.remark}

    def _number(self, text: str) -> float:
        if isinstance(self.step, int) and _WHOLE.fullmatch(text):
            return int(re.sub("[,. ]", "", text))
        if isinstance(self.step, float) and _DECIMAL.fullmatch(text):
            return float(text.replace(",", "."))
        raise ValueError(text)


class Seed(Control):
    wanted = "a whole number of at most 19 digits, or empty or -1 for a new one each time"

    def read(self, text: str) -> Any:
        return None if text == "-1" else super().read(text)

    def describe(self, text: str) -> dict[str, Any]:
        return {"remark": self.remark}


@dataclass(frozen=True)
class ImageTokens(Control):
    """It moves in the family's own steps: a tile if it tiles, and otherwise one token."""

    step_pixels: int = 1
    tiled: bool = False

    def read(self, text: str) -> Any:
        """The nearest step below, within the server's limits."""
        tokens = self._number(text) if text else self.default or 0
        return int(min(max(tokens // self.step * self.step, self.least), self.most))

    def pixels(self, tokens: int) -> int:
        return tokens // int(self.step) * self.step_pixels

    def tokens(self, pixels: int) -> int:
        return pixels // self.step_pixels * int(self.step)

    def describe(self, text: str) -> dict[str, Any]:
        count, pixels = self.read(text) // self.step, self.pixels(self.read(text))
        views, side = f"{count} view{'s' * (count > 1)}, " * (self.tiled and self.step > 1), math.isqrt(pixels)
        limit = ": the server's limit" * bool(text and self._number(text) > self.most)
        return super().describe(text) | {"remark": f"{views}{pixels:,} pixels, as in {side:,} × {side:,}{limit}"}


class Numbers:
    """What a visitor typed, for one engine. Reading a number that is not allowed raises `RequestError`."""

    def __init__(self, engine: Engine, typed: Mapping[str, str]) -> None:
        self.controls = _sampling_controls(engine) | _image_controls(engine)
        self._typed = {name: typed.get(name, "").strip() for name in self.controls}

    def __getitem__(self, name: str) -> Any:
        try:
            return self.controls[name].read(self._typed[name])
        except ValueError:
            wanted, typed = self.controls[name].wanted, self._typed[name]
            raise RequestError(f"“{LABELS[name]}” must be {wanted}, not “{typed:.40}”.", name) from None

    def sampling(self) -> dict[str, Any]:
        return {name: self[name] for name in SAMPLING if self[name] is not None}

    def pixels(self) -> dict[str, Any]:
        """`min_pixels` and `max_pixels`, if the model sees. Where the sliders cross, the maximum wins."""
        if not isinstance(control := self.controls.get("most_tokens"), ImageTokens):
            return {}
        most, least = (control.pixels(self[name]) for name in RESOLUTION)
        return {"min_pixels": min(least, most), "max_pixels": most}

    def describe(self) -> dict[str, dict[str, Any]]:
        return {name: self._describe(name) for name in self.controls}

    def _describe(self, name: str) -> dict[str, Any]:
        control = self.controls[name]
        try:
            value = self[name]
        except RequestError as error:
            return control.describe("") | {"value": "", "problem": str(error)}
        return control.describe(self._typed[name]) | {"value": "" if value is None else str(value).removesuffix(".0")}


def _sampling_controls(engine: Engine) -> dict[str, Control]:
    """They start at the checkpoint's own values."""

    def around(default: float, least: float, most: float, step: float, remark: str = "") -> Control:
        return Control(min(least, default), max(most, default), default, step, remark)

    usual, context = engine.sampling(), engine.info.max_length
    longest = min(context, engine.info.options.max_new_tokens or context)
    return {
        "max_tokens": Control(1, longest, min(1024, longest, context // 2)),
        "temperature": around(usual.temperature, 0, 2, 0.01, "0 always takes the likeliest token"),
        "top_p": around(usual.top_p, 0.01, 1, 0.01),
        "top_k": around(usual.top_k, 0, 100, 1, "0 is no limit. At 1 the temperature has no effect"),
        "repetition_penalty": around(usual.repetition_penalty, 1, 2, 0.01),
        "seed": Seed(0, 10**19 - 1, None, 1, "Empty or -1: a new one for each reply"),
        "compared_tokens": Control(1, Comparison.MOST_TOKENS, Comparison.USUAL_TOKENS),
    }


def _image_controls(engine: Engine) -> dict[str, Control]:
    info = engine.info
    if not (vision := info.model.vision):
        return {}
    pixels, step = vision.smallest_view_pixels, vision.smallest_view_tokens
    least, most = (max(1, (limit or 0) // pixels) * step for limit in (info.min_pixels, info.max_pixels))
    first = min(most, max(least, _FIRST_PIXELS_ON_A_CPU // pixels * step)) if info.device_type == "cpu" else most
    return {
        "most_tokens": ImageTokens(step, most, first, step, step_pixels=pixels, tiled=vision.tiled),
        "fewest_tokens": ImageTokens(step, most, least, step, step_pixels=pixels, tiled=vision.tiled),
    }
