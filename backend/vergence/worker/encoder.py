"""Encodes views and recordings, shared out between the ranks, and keeps their rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import is_out_of_memory
from ..inputs.prompt import Item, Processed, Sound, View
from ..models.collectives import Collectives
from ..models.encoders.audio import AudioEncoder
from ..models.encoders.protocol import Encoding, ItemEncoder
from ..models.encoders.transformers_tower import TransformersTower
from ..models.encoders.vision import Tower
from ..runtime.protocol import Setup
from ..transfers import upload
from .recording import Recording


@dataclass
class _Job:
    shares: list[list[Item]]  # by rank
    progress: Iterator[float]  # does this rank's share, and says how far it is
    failed: list[str]
    done: float = 0.0


class Encoder:
    """Rows live in one pool, so that views of ever new sizes cannot fragment the device's memory."""

    def __init__(
        self, tower: Tower | TransformersTower, audio_encoder: AudioEncoder | None, setup: Setup, peers: Collectives
    ) -> None:
        self.tower, self._peers = tower, peers
        self._encoders: dict[type[Item], ItemEncoder[Any]] = {View if isinstance(tower, Tower) else Processed: tower}
        if audio_encoder:
            self._encoders[Sound] = audio_encoder
        self._most_tokens, self._deterministic = setup.encode_tokens, setup.deterministic
        self._pool = torch.empty(setup.encoder_rows, tower.row_width, dtype=tower.dtype, device=tower.device)
        self.clear()

    def clear(self) -> None:
        self._rows_of: dict[str, np.ndarray] = {}
        self._free = np.arange(len(self._pool))  # the entries from `_taken` on
        self._taken = 0
        self._paused: _Job | None = None

    def warm_up(self) -> None:
        """Launches every kernel variant once."""
        for encoder in self._encoders.values():
            encoder.warm_up()

    def capture(self) -> None:
        """Records CUDA graphs, after `warm_up`."""
        for encoder in self._encoders.values():
            encoder.capture(self._most_tokens)

    def rows(self, key: str, first: int, count: int) -> Tensor:
        return self._pool[upload(self._rows_of[key][first : first + count], self._pool.device)]

    def forget(self, key: str) -> None:
        rows = self._rows_of.pop(key)
        self._taken -= len(rows)
        self._free[self._taken : self._taken + len(rows)] = rows
        if self._paused and self._paused.shares[0][0].key == key:
            self._paused = None

    def encode(self, items: list[Item], recording: Recording) -> list[str]:
        """Returns the keys for which memory ran out. Their rows are NaN, which keeps the ranks in step."""
        return self._finish(self._start(items, recording))

    def begin_sliced(self, item: Item) -> None:
        """Starts on an item that `advance` takes in slices, with other work in between. There is one at a time."""
        self._paused = self._start([item], Recording())

    def advance(self, share: float) -> list[str]:
        """Takes the sliced item this far. At 1, returns what `encode` does."""
        job = self._paused
        assert job
        if share < 1:
            while job.done < share:
                job.done = next(job.progress, 1.0)
            return []
        self._paused = None
        return self._finish(job)

    def _start(self, items: list[Item], recording: Recording) -> _Job:
        shares: list[list[Item]] = [[] for _ in range(self._peers.ranks)]
        for item in sorted(items, key=lambda item: -item.tokens):
            min(shares, key=lambda share: sum(other.tokens for other in share)).append(item)
            self._rows_of[item.key] = self._free[self._taken : self._taken + item.tokens].copy()
            self._taken += item.tokens
        failed: list[str] = []
        passes = self._passes(shares[self._peers.rank])
        return _Job(shares, (done for group in passes for done in self._try(group, recording, failed)), failed)

    def _finish(self, job: _Job) -> list[str]:
        for _ in job.progress:
            pass
        for owner, share in enumerate(job.shares):
            if share and self._peers.ranks > 1:
                where = self._where(share)
                self._pool[where] = self._peers.broadcast(self._pool[where], owner)
        return job.failed

    def _passes(self, items: list[Item]) -> Iterator[list[Item]]:
        group: list[Item] = []
        for item in items:
            if group and not self._joins(item, group):
                yield group
                group = []
            group.append(item)
        if group:
            yield group

    def _joins(self, item: Item, group: list[Item]) -> bool:
        # Alone, an item meets the same kernels at the same shapes whatever else is asked, and so gets the same bits.
        packs = not self._deterministic and type(item) is type(group[0]) and self._encoders[type(item)].packs
        return packs and sum(other.tokens for other in group) + item.tokens <= self._most_tokens

    def _try(self, items: list[Item], recording: Recording, failed: list[str]) -> Iterator[float]:
        try:
            self._pool[self._where(items)] = yield from self._run(items, recording)
            return
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        if len(items) > 1:
            for item in items:
                yield from self._try([item], recording, failed)
        else:
            self._pool.index_fill_(0, self._where(items), torch.nan)
            failed.append(items[0].key)

    def _run(self, items: list[Item], recording: Recording) -> Encoding:
        return self._encoders[type(items[0])].encode_items(items, [recording.of_item(item) for item in items])

    def _where(self, items: list[Item]) -> Tensor:
        return upload(np.concatenate([self._rows_of[item.key] for item in items]), self._pool.device)
