"""Works out which tokens each request may draw next, while the device runs the forward pass."""

from typing import Any

import numpy as np

from vergence_kernels.sample_params import mask_words

from ..structured.library import llguidance
from ..transfers import staging_array
from .request import Request


class MaskFiller:
    """The grammars of a whole batch advance in two calls, on llguidance's threads and without the GIL."""

    def __init__(self) -> None:
        self._masks = np.empty((0, 0), np.int32)
        self._threads: Any = None

    def fill(self, requests: list[Request]) -> np.ndarray:
        """A row for each. The array is used again, so the step that had it before must have ended."""
        if len(self._masks) < len(requests):
            self._masks = staging_array(2 * len(requests), mask_words(requests[0].sampling.rules.vocabulary))
        masks = self._masks[: len(requests)]
        if matchers := [(request.matcher, row) for row, request in enumerate(requests) if request.matcher]:
            library = llguidance()
            self._threads = self._threads or library.LLExecutor()
            if drawn := [(request.matcher, request.unmatched.pop()) for request in requests if request.unmatched]:
                self._threads.consume_token_par(drawn)
            library.numpy.fill_next_token_bitmask_par(self._threads, matchers, masks)
        for row, request in enumerate(requests):
            if not request.matcher:
                masks[row] = -1
            if request.bans_tokens:
                _ban(masks[row], request.banned())
        return masks


def _ban(mask: np.ndarray, tokens: list[int]) -> None:
    """Where a grammar allows only banned tokens, it has its way."""
    ids, allowed = np.array(tokens, np.int64), mask.view(np.uint32).copy()
    np.bitwise_and.at(allowed, ids >> 5, ~(1 << (ids & 31)).astype(np.uint32))
    if allowed.any():
        mask[:] = allowed.view(np.int32)
