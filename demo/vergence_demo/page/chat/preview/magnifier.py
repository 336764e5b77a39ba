"""A small part of a picture as the model gets it, without the cost of resizing the whole."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageFilter

from ...files import Size

Box = tuple[int, int, int, int]
Spot = tuple[float, float]  # shares of the width and the height

WINDOW = (208, 130)  # in the original's pixels
_REACH = 3  # of Pillow's widest filter, in pixels of the coarser side
_CELLS = 12


def resized_part(picture: Image.Image, resizes: Sequence[Size], resample: int, box: Box) -> Image.Image:
    """What resizing to each size in turn and then cropping to `box` gives."""
    if not resizes:
        return picture.crop(box)
    before = resizes[-2] if len(resizes) > 1 else picture.size
    scales = [old / new for old, new in zip(before, resizes[-1], strict=True)]
    exact = [edge * scale for edge, scale in zip(box, scales * 2, strict=True)]
    margins = [_REACH * max(scale, 1) + 1 for scale in scales]
    left, top = (max(0, math.floor(exact[axis] - margins[axis])) for axis in (0, 1))
    right, bottom = (min(before[axis], math.ceil(exact[axis + 2] + margins[axis])) for axis in (0, 1))
    source = resized_part(picture, resizes[:-1], resample, (left, top, right, bottom))
    inner = (exact[0] - left, exact[1] - top, min(exact[2], right) - left, min(exact[3], bottom) - top)
    return source.resize((box[2] - box[0], box[3] - box[1]), resample, inner)


def window(original: Size, fed: Size, spot: Spot) -> tuple[Box, Box]:
    """The same place around `spot`, in the original and in the resized picture."""
    spans = []
    for whole, resized, centre, wanted in zip(original, fed, spot, WINDOW, strict=True):
        length = min(resized, max(1, round(wanted * resized / whole)))
        start = min(max(0, round(centre * resized - length / 2)), resized - length)
        first = start * whole // resized
        spans.append((first, max(first + 1, (start + length) * whole // resized), start, start + length))
    across, down = spans
    return (across[0], down[0], across[1], down[1]), (across[2], down[2], across[3], down[3])


def busiest_spot(picture: Image.Image) -> Spot:
    """Where the most fine detail is, which is where small print tends to be."""
    edges = np.array(picture.convert("L").filter(ImageFilter.FIND_EDGES))
    edges[[0, -1]] = edges[:, [0, -1]] = 0  # the filter leaves the border as it was
    cells = Image.fromarray(edges).resize((_CELLS, _CELLS), Image.Resampling.BOX)
    row, column = divmod(int(np.argmax(np.asarray(cells))), _CELLS)
    return (column + 0.5) / _CELLS, (row + 0.5) / _CELLS
