"""CUDA graphs, which replay a step without Python between its kernels. A step is padded to the next size captured."""

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from vergence_kernels.sample_params import NONE, ROW_WORDS
from vergence_kernels.torch.paged_attention import Extent

from ..models.capture import Replay
from ..models.decoder.model import Decoder
from ..models.decoder.parts import Batch
from ..runtime.protocol import GRAPHED_PROMPTS, GRAPHED_TOKENS, TOKEN_BY_TOKEN_ROWS, ScheduledBatch, Setup
from ..transfers import upload_into
from .batching import Layout, count_decodes, token_by_token
from .sampler import Sampler

T = TypeVar("T")

_PREFILL_ROWS = (*range(64, 384, 64), *range(384, GRAPHED_TOKENS + 1, 128))
_RECURRENT_SEQUENCES = 4  # their kernels cannot skip padding among the decodes, so those count as prompts


def batch_sizes(request_slots: int) -> list[int]:
    sizes = (1, 2, 4, 8, 16, 32, 48, *range(64, request_slots, 32))
    return [*(size for size in sizes if size < request_slots), request_slots]


class _BySize(Generic[T]):
    def __init__(self, sizes: list[int], make: Callable[[int], T]) -> None:
        self._made = [(size, make(size)) for size in reversed(sizes)][::-1]  # the smaller reuse the largest's memory
        self.most = max(sizes, default=0)

    def fitting(self, rows: int) -> T:
        return next(made for size, made in self._made if size >= rows)


class StepGraphs:
    """Decode steps, steps that also take in short prompts, and the head with the sampler."""

    def __init__(
        self, decoder: Decoder, cache: list[Tensor], sampler: Sampler, setup: Setup, capture: Callable[[Replay], Replay]
    ) -> None:
        self._decoder, self._cache, self._sampler, self._setup, self._capture = decoder, cache, sampler, setup, capture
        slots, device, width = setup.request_slots, decoder.device, decoder.spec.width
        own_prefill = decoder.ops.prefill_name == decoder.ops.decode_name  # a package's cannot be replayed
        prefills = [rows for rows in _PREFILL_ROWS if own_prefill and rows <= min(setup.step_tokens, setup.max_length)]
        self._most_single = min(slots, TOKEN_BY_TOKEN_ROWS) if own_prefill else 0
        self._most_decodes, self._most_prompts = (
            (0, _RECURRENT_SEQUENCES) if decoder.spec.delta_net else (slots, GRAPHED_PROMPTS)
        )
        most = Layout.of(max([slots, *prefills]), slots + self._most_prompts, decoder.spec, setup)
        tables = slots * -(-setup.max_length // setup.block_size) * (1 + most.windowed)
        self._packed = torch.zeros(most.tables_at + tables + 1, dtype=torch.int32, device=device)
        self._residual = torch.zeros(max(prefills, default=0), width, device=device)
        self._hidden = torch.zeros(slots, width, dtype=decoder.dtype, device=device)
        self._params = torch.full((slots, ROW_WORDS), NONE, dtype=torch.int32, device=device)
        self._samplings = _BySize(batch_sizes(slots), self._capture_sampling)
        self._prefills = _BySize(prefills, self._capture_prefill)
        self._decodes = _BySize(batch_sizes(slots), self._capture_decode)

    def forward(self, batch: ScheduledBatch, splice: Callable[[Tensor], object]) -> Tensor | None:
        """The hidden states, or None if no graph fits. `splice` puts the pictures' rows among the embeddings."""
        rows, sequences = len(batch.tokens), len(batch.extents)
        # A few tokens of text, such as a follow-up question, read a long context faster as decodes.
        if not batch.splices and (rows == sequences or rows <= self._most_single):
            layout, replay = self._decodes.fitting(rows)
            self._fill(layout, token_by_token(batch))
        elif (
            rows <= self._prefills.most
            and sequences - min(count_decodes(batch), self._most_decodes) <= self._most_prompts
        ):
            layout, embed, replay = self._prefills.fitting(rows)
            self._fill(layout, batch)
            splice(embed())
        else:
            return None
        return replay()[:rows]

    def sample(self, hidden: Tensor, params: np.ndarray) -> Tensor:
        size, replay = self._samplings.fitting(len(params))
        padded = np.full((size, ROW_WORDS), NONE, np.int32)
        padded[: len(params)] = params
        upload_into(self._params, padded)
        self._hidden[: len(params)] = hidden
        return replay()[: len(params)]

    def _capture_decode(self, rows: int) -> tuple[Layout, Replay]:
        decoder, cache, sampler = self._decoder, self._cache, self._sampler
        layout, batch = self._empty(rows, rows, 0)
        return layout, self._capture(
            lambda: decoder.forward(decoder.embed(sampler.resolve(batch.tokens)), batch, cache)
        )

    def _capture_prefill(self, rows: int) -> tuple[Layout, Replay, Replay]:
        decoder, cache, sampler, residual = self._decoder, self._cache, self._sampler, self._residual[:rows]
        layout, batch = self._empty(rows, min(rows, self._most_decodes), self._most_prompts)
        embed = self._capture(lambda: residual.copy_(decoder.embed(sampler.resolve(batch.tokens))))
        return layout, embed, self._capture(lambda: decoder.forward(residual, batch, cache))

    def _capture_sampling(self, rows: int) -> tuple[int, Replay]:
        decoder, sampler, hidden, params = self._decoder, self._sampler, self._hidden[:rows], self._params[:rows]
        return rows, self._capture(lambda: sampler.sample(decoder.logits(hidden), params))

    def _empty(self, rows: int, decodes: int, prompts: int) -> tuple[Layout, Batch]:
        bounds = [Extent(row, 1, 0, 0) for row in range(decodes)] + [Extent(0, rows, rows, 0)] * prompts
        layout = Layout.of(rows, len(bounds), self._decoder.spec, self._setup, decodes)
        self._fill(layout, None)
        return layout, layout.unpack(self._packed, bounds, self._setup.max_length)

    def _fill(self, layout: Layout, batch: ScheduledBatch | None) -> None:
        upload_into(self._packed, layout.pack(batch))
