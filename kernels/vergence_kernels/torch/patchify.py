"""Cuts a view into a vision tower's patches, and normalises their pixels."""

from typing import NamedTuple

import torch
from torch import Tensor


class PatchFormat(NamedTuple):
    side: int  # pixels
    merge: int  # patches on a token's side
    frames: int  # of a patch. A single picture is repeated
    scale: float  # a pixel becomes (value * scale - mean) / std
    mean_std: Tensor  # float32 [2, 3]


def patchify(view: Tensor, form: PatchFormat, order: Tensor | None, first: int, out: Tensor, places: Tensor) -> None:
    """Fills `out`, `[patches, 3 * frames * side²]`, from the patch `first` on.

    `view` is uint8 `[height, width, 3]`, or has an axis of frames first. Its tokens are taken in reading order, or as
    `order` lists them, and a token's patches row by row. `places` gets each patch's row and column.
    """
    side, (height, width) = form.side, view.shape[-3:-1]
    patches = torch.arange(first, first + len(out), device=view.device)
    places.copy_(patch_places(patches, width // side, form.merge, order))
    grid = view.view(-1, height // side, side, width // side, side, 3).permute(1, 3, 5, 0, 2, 4)
    mean, std = form.mean_std[:, :, None, None, None]
    values = grid[places.unbind(1)].float().mul_(form.scale).sub_(mean).div_(std)
    out.view(-1, 3, form.frames, side, side).copy_(values)


def patch_places(patches: Tensor, columns: int, merge: int, order: Tensor | None) -> Tensor:
    """The row and the column of the patches with these numbers, in a view that is `columns` patches wide."""
    token, within, across = patches // merge**2, patches % merge**2, columns // merge
    token = token if order is None else order[token]
    return torch.stack((token // across * merge + within // merge, token % across * merge + within % merge), dim=1)
