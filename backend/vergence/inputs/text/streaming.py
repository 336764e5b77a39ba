"""Turns tokens into text that is safe to send: whole characters, and nothing of a stop string."""

from collections.abc import Callable

_INCOMPLETE = "\ufffd"


class TextStream:
    def __init__(self, decode: Callable[[list[int]], str], stops: tuple[str, ...]) -> None:
        self._decode, self._stops = decode, stops
        self._window: list[int] = []  # some decoders space a token by the one before it, so that one is kept
        self._context = 0  # tokens at the window's start whose text is accounted for
        self._taken = 0  # characters of the window's text that are accounted for
        self._held = ""  # what might be the start of a stop string
        self.stopped = False

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        complete = text.rstrip(_INCOMPLETE)
        fresh = complete[self._taken :]
        if fresh and complete == text:
            self._window = self._window[self._context :]
            self._context, self._taken = len(self._window), len(self._decode(self._window))
        else:
            self._taken += len(fresh)
        return self._release(self._held + fresh)

    def flush(self) -> str:
        """A false start of a stop string. Half a character is dropped."""
        held, self._held = self._held, ""
        return held

    def _release(self, text: str) -> str:
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        starts = range(len(text)) if self._stops else ()
        cut = next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
        self._held = text[cut:]
        return text[:cut]
