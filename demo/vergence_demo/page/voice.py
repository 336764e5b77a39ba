"""Spoken replies. Each stretch of speech becomes a file, which script.js plays as soon as it hears of it."""

import json
from typing import Any

import gradio as gr

from vergence import Audio
from vergence.core import Core

from .files import Files
from .shared import Update, Values, carrier


class Voice:
    def __init__(self, core: Core) -> None:
        self.switch = gr.Checkbox(label="Speak replies", container=False, scale=0, elem_id="speak", **_switch(core))
        self.playlist = carrier()
        self.playlist.change(None, self.playlist, js="playlist => vergence.speaker.follow(playlist)")

    def is_wanted(self, core: Core, values: Values) -> bool:
        """A browser learns of a change of model only some seconds later."""
        return bool(values[self.switch]) and core.family.speaks

    def adapt(self, core: Core, kept: Values | None) -> Update:
        choice = {"value": kept[self.switch] and core.speaks} if kept else {}
        return {self.switch: gr.update(**_switch(core) | choice)}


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


def _switch(core: Core) -> dict[str, Any]:
    return {"visible": core.family.speaks, "value": core.speaks, "interactive": core.speaks, "info": core.why_mute}
