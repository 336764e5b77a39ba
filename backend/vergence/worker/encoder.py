"""Encodes views and recordings, shared out between the ranks, and keeps their rows."""

from collections.abc import Generator, Iterator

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
        self._shares: list[list[Item]] = []  # the job under way, by rank
        self._job: Iterator[float] = iter(())
        self._done = 0.0
        self._failed: list[str] = []

    def rows(self, key: str, first: int, count: int) -> Tensor:
        return self._pool[self._rows_of[key][first : first + count]]

    def forget(self, key: str) -> None:
        rows = self._rows_of.pop(key)
        self._taken -= len(rows)
        self._free[self._taken : self._taken + len(rows)] = rows

    def begin(self, views: list[Item], recording: Recording) -> None:
        shares = self._shares = [[] for _ in range(self._peers.ranks)]
        for view in sorted(views, key=lambda view: -view.tokens):
            min(shares, key=lambda share: sum(other.tokens for other in share)).append(view)
            self._rows_of[view.key] = self._free[self._taken : self._taken + view.tokens].clone()
            self._taken += view.tokens
        self._job = (done for group in self._passes(shares[self._peers.rank]) for done in self._try(group, recording))
        self._done, self._failed = 0.0, []

    def advance(self, until: float) -> list[str]:
        """At 1, returns the keys for which memory ran out. Their rows are NaN, which keeps the ranks in step."""
        if until < 1:  # only a job of one view is ever taken in parts
            while self._done < until:
                self._done = next(self._job, 1.0)
            return []
        for _ in self._job:
            pass
        shares, self._shares = self._shares, []
        for owner, share in enumerate(shares):
            if share and self._peers.ranks > 1:
                where = self._where(share)
                self._pool[where] = self._peers.broadcast(self._pool[where], owner)
        return self._failed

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

    def _try(self, views: list[Item], recording: Recording) -> Iterator[float]:
        try:
            self._pool[self._where(views)] = yield from self._run(views, recording)
            return
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        if len(views) > 1:
            for view in views:
                yield from self._try([view], recording)
        else:
            self._pool.index_fill_(0, self._where(views), torch.nan)
            self._failed.append(views[0].key)

    def _run(self, items: list[Item], recording: Recording) -> Generator[float, None, Tensor]:
        if self.audio_encoder and isinstance(sound := items[0], Sound):
            return self.audio_encoder.encode(upload(sound.features, self._pool.device), recording.of_sound(sound))
        views = [item for item in items if isinstance(item, View)]
        pixels = [upload(view.pixels, self._pool.device) for view in views]
        return (yield from self.tower.encode(pixels, recording.of_views(views, self.tower.spec)))

    def _where(self, views: list[Item]) -> Tensor:
        return torch.cat([self._rows_of[view.key] for view in views])
