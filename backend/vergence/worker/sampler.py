"""Keeps what the sampler needs to know of each request slot on the device."""

import numpy as np
import torch
from torch import Tensor

from vergence_kernels.ops import Ops
from vergence_kernels.torch.sample import SamplerState

from ..runtime.protocol import SlotFork, SlotSetup
from ..transfers import upload, upload_into


class Sampler:
    def __init__(self, ops: Ops, request_slots: int, vocabulary: int, device: torch.device) -> None:
        self._ops, self._device = ops, device
        self.state = SamplerState.empty(request_slots, vocabulary, device)

    def resolve(self, tokens: Tensor) -> Tensor:
        """Puts in the tokens that only the device knows yet, in place."""
        return torch.where(tokens < 0, self.state.last_tokens[(-1 - tokens).clamp(min=0)], tokens, out=tokens)

    def set_up(self, setup: SlotSetup) -> None:
        for rows, ids, values in (
            (self.state.counts, setup.counted_ids, setup.counts),
            (self.state.biases, setup.biased_ids, setup.biases),
        ):
            if ids is not None and values is not None:
                rows[setup.request_slot].zero_()[upload(ids, self._device)] = upload(values, self._device)

    def fork(self, fork: SlotFork) -> None:
        state, (own, *others) = self.state, fork.request_slots
        slots = upload(np.array(others), self._device)
        for rows in [state.counts] * fork.counts + [state.biases] * fork.biases:
            rows[slots] = rows[own].clone()
        if fork.counts:
            ids = np.unique(fork.tokens)
            more = 2 * np.equal.outer(fork.tokens, ids).cumsum(0, dtype=np.int32)
            state.counts[slots[:, None], upload(ids, self._device)] += upload(more, self._device)

    def set_masks(self, masks: np.ndarray) -> None:
        upload_into(self.state.masks, masks)

    def sample(self, logits: Tensor, params: Tensor) -> Tensor:
        return self._ops.sample(logits, params, self.state)
