"""Progress through a number of bytes, and the way to stop on the way."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from vergence import VergenceError

Progress = Callable[[str, float], None]  # the activity, and the share of the whole work that is done


class Cancelled(VergenceError):
    """The caller asked to stop. Nothing was left behind."""


@dataclass
class Meter:
    progress: Progress | None = None
    cancel: threading.Event | None = None
    total: int = 0
    done: int = 0

    def advance(self, activity: str, size: int = 0) -> None:
        self.done += size
        if self.progress:
            self.progress(activity, min(1.0, self.done / max(1, self.total)))
        if self.cancel and self.cancel.is_set():
            raise Cancelled("It was cancelled.")
