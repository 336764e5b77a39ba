"""From logits to tokens, on the device. A row's result depends on that row alone."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vergence_kernels.ops import Ops

from ..hardware import download, upload
from ..runtime.protocol import SampledToken, SampleParams

ROWS_AT_ONCE = 8  # bounds the memory of sorting and penalising
_WEIGHT_SCALE = 2.0**40  # probabilities become integers, whose sum is the same in any order


class Seated(NamedTuple):
    request_slot: int
    draw: SampleParams


class Sampler:
    def __init__(self, ops: Ops, request_slots: int, vocabulary: int, device: torch.device) -> None:
        self._ops, self._device = ops, device
        self.last_tokens = torch.zeros(request_slots, dtype=torch.int32, device=device)
        # Twice a token's count in the reply, plus one if the prompt has it. Only penalised seats keep theirs.
        self._seen = torch.empty(request_slots, vocabulary, dtype=torch.int32, device=device)

    def sample(self, logits: Tensor, rows: list[Seated]) -> Callable[[], list[SampledToken]]:
        """Queues the work. Call the result once the device has done it."""
        draws = [draw for _, draw in rows]
        request_slots, temperatures, floors, keys = self._settings(rows)
        penalised = [row for row, draw in enumerate(draws) if draw.penalties]
        scores = logits.clone() if penalised else logits
        for group in _groups(penalised):
            self._penalise(scores, group, [rows[row] for row in group])
        truncated = [row for row, draw in enumerate(draws) if draw.temperature and (draw.top_k or draw.top_p < 1)]
        for group in _groups(truncated):
            index = upload(np.array(group), self._device)
            floors[index] = self._floors(scores[index], [draws[row] for row in group])

        picked = self._ops.pick_tokens(scores, temperatures, floors, keys)
        for row, draw in enumerate(draws):
            if draw.forced is not None:
                picked[row : row + 1].masked_fill_(picked[row] >= 0, draw.forced)
        usable = picked.clamp(min=0)  # a failed row rides along for one more step
        self.last_tokens[request_slots] = usable
        if penalised:
            index = upload(np.array(penalised), self._device)
            self._seen[request_slots[index], usable[index]] += 2

        tokens = download(picked)
        details = [_details(logits, usable, row, draw) for row, draw in enumerate(draws)]
        return lambda: [_drawn(token, detail) for token, detail in zip(tokens.tolist(), details, strict=True)]

    def _settings(self, rows: list[Seated]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        count, stride = len(rows), -(-len(rows) // 4) * 4
        packed = np.zeros((5, stride), np.int32)
        packed[0, :count] = [request_slot for request_slot, _ in rows]
        packed[1, :count].view(np.float32)[:] = [draw.temperature for _, draw in rows]
        packed[2].view(np.float32)[:] = -np.inf
        packed[3:].reshape(-1).view(np.uint64)[:count] = [draw.noise_key for _, draw in rows]
        on_device = upload(packed, self._device)
        request_slots, temperatures, floors = on_device[:3, :count]
        keys = on_device[3:].view(-1, 2)[:count]
        return request_slots, temperatures.view(torch.float32), floors.view(torch.float32), keys

    def _penalise(self, scores: Tensor, group: list[int], rows: list[Seated]) -> None:
        for request_slot, draw in rows:
            if draw.history:
                prompt, reply = (np.bincount(np.array(ids, int), minlength=scores.shape[1]) for ids in draw.history)
                self._seen[request_slot] = upload((2 * reply + (prompt > 0)).astype(np.int32), self._device)
        index, request_slots = upload(np.array([group, [request_slot for request_slot, _ in rows]]), self._device)
        penalties = upload(np.array([draw.penalties for _, draw in rows], np.float32), self._device)
        repetition, presence, frequency = penalties.T[:, :, None]
        seen, x = self._seen[request_slots], scores[index]
        x = torch.where(seen > 0, torch.where(x > 0, x / repetition, x * repetition), x)
        scores[index] = x - presence * (seen > 1) - frequency * (seen >> 1)

    def _floors(self, scores: Tensor, draws: list[SampleParams]) -> Tensor:
        """The least score that top-k, and then top-p, lets through."""
        vocabulary = scores.shape[1]
        settings = [(draw.temperature, min(draw.top_k or vocabulary, vocabulary), draw.top_p) for draw in draws]
        temperature, top_k, top_p = upload(np.array(settings), self._device).T[:, :, None]
        ordered = scores.topk(max(setting[1] for setting in settings)).values
        weights = (torch.exp((ordered - ordered[:, :1]) / temperature.float()).nan_to_num(0) * _WEIGHT_SCALE).long()
        running = weights.cumsum(1)
        last_of_top_k = top_k.long() - 1
        wanted = (running.gather(1, last_of_top_k) * top_p).long()
        last = torch.searchsorted(running, wanted).minimum(last_of_top_k)
        return ordered.gather(1, last)[:, 0]


def _groups(rows: list[int]) -> list[list[int]]:
    return [rows[start : start + ROWS_AT_ONCE] for start in range(0, len(rows), ROWS_AT_ONCE)]


def _details(logits: Tensor, tokens: Tensor, row: int, draw: SampleParams) -> dict[str, Tensor]:
    details = {"logits": logits[row].clone()} if draw.keep_logits else {}
    if draw.top_logprobs is not None:
        logprobs = logits[row].clone().log_softmax(0)  # a copy is aligned, whichever row this is
        details["logprob"] = logprobs[tokens[row : row + 1]]
        details["top_logprobs"], details["top_ids"] = logprobs.topk(min(draw.top_logprobs, len(logprobs)))
    return {name: download(tensor) for name, tensor in details.items()}


def _drawn(token: int, details: dict[str, Tensor]) -> SampledToken:
    drawn = SampledToken(token)
    if "logprob" in details:
        drawn.logprob = details["logprob"].item()
        drawn.top_ids, drawn.top_logprobs = details["top_ids"].tolist(), details["top_logprobs"].tolist()
    if "logits" in details:
        drawn.logits = details["logits"].numpy().copy()
    return drawn
