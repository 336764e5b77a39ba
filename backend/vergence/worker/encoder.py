"""Encodes views and recordings, shared out between the ranks, and keeps their rows."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import is_out_of_memory
from ..hardware import upload
from ..inputs.prompt import Item, Sound, View
from ..models.collectives import Collectives
from ..models.encoders.audio import AudioEncoder
from ..models.encoders.vision import Tower
from ..runtime.protocol import Setup
from .recording import Recording


@dataclass
class _Job:
    shares: list[list[Item]]  # by rank
    progress: Iterator[float]  # does this rank's share, and says how far it is
    failed: list[str]
    done: float = 0.0


class Encoder:
    """Rows live in one pool, so that views of ever new sizes cannot fragment the device's memory."""

    def __init__(self, tower: Tower, audio_encoder: AudioEncoder | None, setup: Setup, peers: Collectives) -> None:
        self.tower, self.audio_encoder, self._peers = tower, audio_encoder, peers
        # Alone, a view meets the same kernels at the same shapes whatever else is asked, and so gets the same bits.
        self._tokens_a_pass = 0 if setup.deterministic else setup.encode_tokens
        self._pool = tower.patches.weight.new_empty(setup.encoder_rows, tower.spec.row_width)
        self.clear()

    def clear(self) -> None:
        self._rows_of: dict[str, Tensor] = {}
        self._free = torch.arange(len(self._pool), device=self._pool.device)  # the entries from `_taken` on
        self._taken = 0
        self._paused: _Job | None = None

    def warm_up(self, smallest_view: tuple[int, int]) -> None:
        """Launches every kernel variant once."""
        width, height = smallest_view
        list(self.tower.encode([torch.zeros(height, width, 3, dtype=torch.uint8, device=self._pool.device)]))
        if self.audio_encoder:
            self.audio_encoder.encode(torch.zeros(64, self.audio_encoder.spec.bank.bins))

    def capture(self) -> None:
        """Records CUDA graphs, after `warm_up`."""

    def rows(self, key: str, first: int, count: int) -> Tensor:
        return self._pool[self._rows_of[key][first : first + count]]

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

    def begin(self, items: list[Item], recording: Recording) -> None:
        self._paused = self._start(items, recording)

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
            self._rows_of[item.key] = self._free[self._taken : self._taken + item.tokens].clone()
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

    def _passes(self, views: list[Item]) -> Iterator[list[Item]]:
        group: list[Item] = []
        for view in views:
            alone = isinstance(view, Sound) or any(isinstance(other, Sound) for other in group)
            if group and (alone or sum(other.tokens for other in group) + view.tokens > self._tokens_a_pass):
                yield group
                group = []
            group.append(view)
        if group:
            yield group

    def _try(self, views: list[Item], recording: Recording, failed: list[str]) -> Iterator[float]:
        try:
            self._pool[self._where(views)] = yield from self._run(views, recording)
            return
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        if len(views) > 1:
            for view in views:
                yield from self._try([view], recording, failed)
        else:
            self._pool.index_fill_(0, self._where(views), torch.nan)
            failed.append(views[0].key)

    def _run(self, items: list[Item], recording: Recording) -> Generator[float, None, Tensor]:
        if self.audio_encoder and isinstance(sound := items[0], Sound):
            return self.audio_encoder.encode(upload(sound.features, self._pool.device), recording.of_sound(sound))
        views = [item for item in items if isinstance(item, View)]
        pixels = [upload(view.pixels, self._pool.device) for view in views]
        return (yield from self.tower.encode(pixels, recording.of_views(views, self.tower.spec)))

    def _where(self, views: list[Item]) -> Tensor:
        return torch.cat([self._rows_of[view.key] for view in views])
