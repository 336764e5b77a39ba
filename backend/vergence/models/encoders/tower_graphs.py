"""CUDA graphs of a tower's blocks, which for a small picture take longer to launch than to run.

Rows are padded to the next of a few sizes. Attention reads the true lengths on the device, and all else works row by
row, so what the padding holds never reaches a real row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vergence_kernels.torch.packed_attention import Packing

from ...transfers import upload_into
from ..capture import Capturer
from .protocol import Encoding
from .slices import finish
from .vision_spec import VisionSpec

_MOST_VIEWS = 16

AfterBlock = Callable[[int, Tensor], None]  # is shown a block's number and the residual stream after it


@dataclass(frozen=True)
class PatchBatch:
    """What a tower's blocks work on."""

    residual: Tensor  # [rows, width]; the blocks overwrite it
    places: Tensor  # [rows, 2]: each patch's row and column
    views: Packing
    windows: Packing


class TowerGraphs:
    def __init__(
        self, spec: VisionSpec, run_blocks: Callable[[PatchBatch, AfterBlock], Encoding], most_tokens: int, like: Tensor
    ) -> None:
        self._spec, self._run_blocks = spec, run_blocks
        self._sizes = spec.graph_sizes(most_tokens)
        most = self._sizes[-1]
        self._residual, self._result = like.new_zeros(2, most, spec.width)
        self._tapped = {block: torch.zeros_like(self._result) for block in spec.tapped_blocks}
        self._places = like.new_zeros(most, 2, dtype=torch.int64)
        self._view_starts = like.new_zeros(_MOST_VIEWS + 1, dtype=torch.int32)
        self._window_starts = like.new_zeros(self._most_windows(most) + 1, dtype=torch.int32)
        capture = Capturer()  # the smaller graphs fit in the memory of the largest, if that comes first
        self._replays = {size: capture(partial(self._run, size, self._keep_tapped)) for size in self._sizes[::-1]}

    def empty_batch(self, views: list[int], windows: list[int]) -> PatchBatch | None:
        """The graphs' own input, for sequences of so many rows. None if no graph holds them."""
        size = self._size_for(rows := sum(views))
        if not size or len(views) > _MOST_VIEWS or len(windows) > self._most_windows(size):
            return None
        whole = _packing(views, self._view_starts)
        in_windows = _packing(windows, self._window_starts) if self._spec.window else whole
        return PatchBatch(self._residual[:rows], self._places[:rows], whole, in_windows)

    def run(self, rows: int, after_block: AfterBlock, every_block: bool) -> Tensor:
        """On the last `empty_batch`, once that is filled. The result lasts until the next run.

        `after_block` sees the tapped blocks only, unless `every_block`. Then the same kernels are launched one by one.
        """
        if every_block:
            return self._run(self._size_for(rows), lambda index, residual: after_block(index, residual[:rows]))[:rows]
        result = self._replays[self._size_for(rows)]()
        for index in sorted(self._tapped):
            after_block(index, self._tapped[index][:rows])
        return result[:rows]

    def _size_for(self, rows: int) -> int:
        return next((size for size in self._sizes if size >= rows), 0)

    def _most_windows(self, size: int) -> int:
        """Room for windows that are half full on average."""
        return _MOST_VIEWS + (2 * size // self._spec.window_rows if self._spec.window else 0)

    def _run(self, size: int, after_block: AfterBlock) -> Tensor:
        views = windows = Packing([size] * _MOST_VIEWS, self._view_starts)
        if self._spec.window:
            count = self._most_windows(size)
            windows = Packing([self._spec.window_rows] * count, self._window_starts[: count + 1])
        blocks = self._run_blocks(PatchBatch(self._residual[:size], self._places[:size], views, windows), after_block)
        return self._result[:size].copy_(finish(blocks))  # one for all sizes, so no graph keeps memory of its own

    def _keep_tapped(self, index: int, residual: Tensor) -> None:
        if index in self._tapped:
            self._tapped[index][: len(residual)] = residual


def _packing(lengths: list[int], starts: Tensor) -> Packing:
    """The sequences that are left over in `starts` are empty."""
    upload_into(starts, np.cumsum([0, *lengths, *[0] * (len(starts) - 1 - len(lengths))], dtype=np.int32))
    return Packing(lengths, starts)
