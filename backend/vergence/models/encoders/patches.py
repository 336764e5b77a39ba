"""The order in which a tower takes a view's patches, and the learned positions that it adds to them.

Patches that merge into one token are neighbours, and so are the tokens of one window. Attention does not care about
their order; merging is then a mere reshape, and a window a stretch of rows.
"""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...transfers import upload
from .vision_spec import PositionTable, VisionSpec


class PatchOrder:
    places: Tensor  # the row and the column of each patch, once the view has been cut

    def __init__(self, spec: VisionSpec, height: int, width: int, device: torch.device) -> None:
        self.grid = (height // spec.patch, width // spec.patch)
        self.rows = spec.rows(width, height)
        self.windows = [self.rows]  # the rows of each
        self.tokens: Tensor | None = None  # their places in reading order, where that is not the order taken
        if spec.window:
            rows, columns = np.indices((height // spec.token_side, width // spec.token_side)) // spec.window
            window_of_token = (rows * (columns.max() + 1) + columns).ravel()
            self.windows = (np.bincount(window_of_token) * spec.merge**2).tolist()
            self.tokens = upload(window_of_token.argsort(kind="stable"), device)


def learned_positions(table: Tensor, spec: PositionTable, grid: tuple[int, int], places: Tensor) -> Tensor:
    """The rows of `table` for the patches at `places`, in a view whose patches form `grid`."""
    side, (rows, columns) = spec.side, places.unbind(1)
    if spec.fit == "bicubic":
        square = table.float().T.reshape(1, -1, side, side)
        return F.interpolate(square, grid, mode="bicubic", antialias=True)[0, :, rows, columns].T
    if spec.fit == "bilinear":  # corner to corner; tap by tap, since a stretched table may be as large as the residual
        blend = table.new_zeros(len(places), table.shape[1], dtype=torch.float32)
        for row, row_weight in _neighbours(rows, grid[0], side):
            for column, column_weight in _neighbours(columns, grid[1], side):
                blend.addcmul_(table[row * side + column], (row_weight * column_weight)[:, None])
        return blend
    if spec.fit == "buckets":
        row_of, column_of = (buckets(size, side).to(table.device, non_blocking=True) for size in grid)
        rows, columns = row_of[rows], column_of[columns]
    return table[rows * side + columns]


@functools.lru_cache(256)
def buckets(patches: int, side: int) -> Tensor:
    """Nearly `i * side // patches`. The model learned the cases where float32 ranges round to the other side."""
    edges = torch.arange(1 / side, 1.0, 1 / side)
    return torch.bucketize(torch.arange(0, 1 - 1e-6, float(np.float32(1 / patches)))[:patches], edges, right=True)


def _neighbours(places: Tensor, size: int, side: int) -> list[tuple[Tensor, Tensor]]:
    exact = places * ((side - 1) / max(size - 1, 1))
    below = exact.long()
    return [(below, 1 - (exact - below)), ((below + 1).clamp(max=side - 1), exact - below)]
