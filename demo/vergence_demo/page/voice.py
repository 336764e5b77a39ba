"""Spoken replies. Each stretch of speech becomes a file, which script.js plays as soon as it hears of it."""

import json
from typing import Any

import gradio as gr

from vergence import Audio, Engine

from .files import Files
from .shared import Update, Values, carrier


class Voice:
    def __init__(self, engine: Engine) -> None:
        self.switch = gr.Checkbox(label="Speak replies", container=False, scale=0, elem_id="speak", **_switch(engine))
        self.playlist = carrier()
        self.playlist.change(None, self.playlist, js="playlist => vergence.speaker.follow(playlist)")

    def is_wanted(self, engine: Engine, values: Values) -> bool:
        """A browser learns of a change of model only some seconds later."""
        return bool(values[self.switch]) and engine.family.speaks

    def adapt(self, engine: Engine, kept: Values | None) -> Update:
        choice = {"value": kept[self.switch] and engine.speaks} if kept else {}
        return {self.switch: gr.update(**_switch(engine) | choice)}


class Recital:
    """The speech of one reply, as files of one visitor's."""

    def __init__(self, files: Files, visitor: str) -> None:
        self._files, self._visitor = files, visitor
        self._rate, self._urls = 0, list[str]()

    def add(self, stretch: Audio) -> None:
        self._rate = stretch.rate
        self._urls.append(self.url_of(stretch))

    def url_of(self, speech: Audio) -> str:
        return self._files.url(self._files.result(self._visitor, "speech", ".wav", speech.wav()))

    def playlist(self) -> str:
        """All of it each time, since a busy browser skips updates."""
        return json.dumps({"rate": self._rate, "urls": self._urls}) if self._urls else ""


def _switch(engine: Engine) -> dict[str, Any]:
    return {
        "visible": engine.family.speaks,
        "value": engine.speaks,
        "interactive": engine.speaks,
        "info": engine.why_mute,
    }
