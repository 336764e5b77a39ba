"""Turns tokens into text that is safe to send: whole characters, and nothing of a stop string."""

from collections.abc import Callable, Collection

_INCOMPLETE = "\ufffd"


class TextStream:
    def __init__(
        self,
        decode: Callable[[list[int]], str],
        stops: tuple[str, ...],
        stop_ids: Collection[int] = (),
        text_of: Callable[[int], str] | None = None,
        include_stop: bool = False,
        min_tokens: int = 0,
    ) -> None:
        """`text_of` is a quick `decode` of one token, for vocabularies in which its neighbours do not matter.

        In the first `min_tokens` tokens, a stop string is only text.
        """
        self._include_stop, self._unstoppable = include_stop, min_tokens
        self._decode, self._stops, self._stop_ids, self._text_of = decode, stops, stop_ids, text_of
        self._window: list[int] = []  # some decoders space a token by the one before it, so that one is kept
        self._context = 0  # tokens at the window's start whose text is accounted for
        self._taken = 0  # characters of the window's text that are accounted for
        self._held = ""  # what might be the start of a stop string
        self.stopped = False

    def push(self, token: int) -> str:
        if self._window or not self._text_of or (fresh := self._text_of(token)).endswith(_INCOMPLETE):
            fresh = self._decode_in_window(token)
        if not self._stops:
            return fresh
        if self._unstoppable:
            self._unstoppable -= 1
            return fresh
        released = self._release(self._held + fresh)
        self.stopped |= token in self._stop_ids
        return released

    def flush(self) -> str:
        """A false start of a stop string. Half a character is dropped."""
        held, self._held = self._held, ""
        return held

    def _decode_in_window(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        complete = text.rstrip(_INCOMPLETE)
        fresh = complete[self._taken :]
        if fresh and complete == text:
            self._window = [] if self._text_of else self._window[self._context :]
            self._context, self._taken = len(self._window), len(self._decode(self._window))
        else:
            self._taken += len(fresh)
        return fresh

    def _release(self, text: str) -> str:
        if found := [(at, at + len(stop)) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            start, end = min(found)
            return text[: end if self._include_stop else start]
        cut = next(
            (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops)), len(text)
        )
        self._held = text[cut:]
        return text[:cut]
