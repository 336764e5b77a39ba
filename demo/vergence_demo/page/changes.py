"""The operator's changes of the engine, from whichever tab they come."""

import time
from typing import Any

from vergence import VergenceError

from ..host import Host, Reload
from .markup import banner, button

_SUCCESS_SHOWN_SECONDS = 60


class Changes:
    """Only the latest has an outcome to show, and only at the `place` where it was asked for."""

    def __init__(self, host: Host, place: str) -> None:
        self._host, self._place = host, place
        self._reload: Reload | None = None
        self._refusal, self._running_at = "", 0.0
        self.dtypes_are_chosen = False  # then they outlast a change of model

    def dtypes(self) -> dict[str, str]:
        info = self._host.engine.info
        return {"dtype": info.dtype} | ({"vision_dtype": info.vision_dtype} if info.vision_dtype else {})

    def start(self, place: str, **changes: Any) -> None:
        try:
            self._reload = self._host.reload(**changes)
            self._place, self._refusal, self._running_at = place, "", time.monotonic()
        except VergenceError as error:
            self.refuse(place, str(error))

    def load(self, place: str, model: str) -> None:
        self.start(place, model=model, **self.dtypes() if self.dtypes_are_chosen else {})

    def refuse(self, place: str, words: str) -> None:
        self._place, self._refusal = place, words

    def clear(self, place: str) -> None:
        if place == self._place and not self._host.reloading:
            self._reload, self._refusal = None, ""

    def news(self, place: str) -> str:
        host, reload = self._host, self._reload
        if place != self._place:
            return ""
        if running := host.reloading:
            self._running_at, self._refusal = time.monotonic(), ""
            cancel = "" if running.cancelled else button("cancel", "Cancel the change")
            return banner("busy", f"{running.activity}…", share=running.share) + cancel
        if self._refusal:
            return banner("bad", self._refusal, "Not changed")
        if reload and reload.failure:
            outcome = "The earlier model is serving." if host.health().ok else "Choose a model to load."
            return banner("bad", f"{reload.failure} {outcome}", "Not changed")
        if reload and time.monotonic() - self._running_at < _SUCCESS_SHOWN_SECONDS:
            info = host.engine.info
            return banner("good", " ".join([f"{info.model.name} is ready.", *info.notes]), "Loaded")
        return ""
