"""`prompt_logprobs`: the sampler is forced to draw each of the prompt's own tokens, and says how likely it was."""

import numpy as np

from vergence_kernels.sample_params import NONE, SampleParams, pack_draw

from ..inputs.prompt import Prompt
from ..replies import TokenLogprob


class PromptScores:
    def __init__(self, prompt: Prompt, top: int) -> None:
        self.top = top
        self.logprobs: list[TokenLogprob | None] = [None] * len(prompt.token_ids)
        self._is_text = np.ones(len(prompt.token_ids), bool)
        for span in prompt.spans:
            self._is_text[span.start : span.stop] = False

    def places(self, start: int, count: int) -> list[int]:
        """Of the tokens that a chunk predicts: each of its rows predicts the token after its own."""
        return (start + 1 + np.flatnonzero(self._is_text[start + 1 : start + 1 + count])).tolist()

    def sample_rows(self, request_slot: int, tokens: list[int]) -> bytes:
        params = SampleParams(request_slot, top_logprobs=self.top).pack()
        return b"".join([params + pack_draw(NONE, token, 0) for token in tokens])
