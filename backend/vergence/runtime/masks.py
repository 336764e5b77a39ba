"""Works out which tokens each request may draw next, while the device runs the forward pass."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

import numpy as np

from vergence_kernels.sample_params import mask_words

from ..errors import RequestError
from ..structured.compiler import ConstrainedPrompt
from ..structured.library import llguidance, refusal
from ..transfers import staging_array
from .request import Request


class MaskFiller:
    """The grammars of a whole batch advance in two calls, on llguidance's threads and without the GIL."""

    def __init__(self) -> None:
        self._masks = np.empty((0, 0), np.int32)
        self._threads: Any = None
        self._caller = ThreadPoolExecutor(1, "vergence-masks")  # waits for llguidance in the engine thread's place
        self._filled: Future[None] | None = None

    @contextmanager
    def filling(self, requests: list[Request]) -> Iterator[np.ndarray]:
        """A row for each, and one more for each drafted token, complete on leaving.

        The array is used again, so the step that had it must have ended.
        """
        rows = [(one, ahead) for one in requests for ahead in (range(len(one.draft.tokens) + 1) if one.draft else (0,))]
        if len(self._masks) < len(rows):
            self._masks = staging_array(2 * len(rows), mask_words(requests[0].sampling.rules.vocabulary))
        masks = self._masks[: len(rows)]
        if matchers := [
            (request.draft.matchers[ahead] if request.draft else request.matcher, row)
            for row, (request, ahead) in enumerate(rows)
            if request.matcher
        ]:
            self._threads = self._threads or llguidance().LLExecutor()
            if drawn := [(request.matcher, request.unmatched.pop()) for request in requests if request.unmatched]:
                self._threads.consume_token_par(drawn)
            self._start(matchers, masks)
        try:
            yield masks
        finally:
            self._finish()
        for row, (request, ahead) in enumerate(rows):
            if not request.matcher:
                masks[row] = -1
            if request.bans_tokens:
                _ban(masks[row], request.banned(ahead))

    def fault_of(self, request: Request) -> RequestError | None:
        """For a reply that has ended: whether that was because it outgrew llguidance's limits."""
        if not (request.matcher and isinstance(request.prompt, ConstrainedPrompt)):
            return None
        self._finish()
        error = request.matcher.get_error()
        return refusal("grammar", error, request.prompt.param) if error else None

    def _start(self, matchers: list[tuple[Any, int]], masks: np.ndarray) -> None:
        fill_masks, begun = llguidance().numpy.fill_next_token_bitmask_par, SimpleQueue[None]()

        def fill() -> None:
            begun.put(None)
            fill_masks(self._threads, matchers, masks)

        self._filled = self._caller.submit(fill)
        begun.get()  # or it would get the GIL only when this thread next waits

    def _finish(self) -> None:
        filled, self._filled = self._filled, None
        if filled:
            filled.result()


def _ban(mask: np.ndarray, tokens: list[int]) -> None:
    """Where a grammar allows only banned tokens, it has its way."""
    ids, allowed = np.array(tokens, np.int64), mask.view(np.uint32).copy()
    np.bitwise_and.at(allowed, ids >> 5, ~(1 << (ids & 31)).astype(np.uint32))
    if allowed.any():
        mask[:] = allowed.view(np.int32)
