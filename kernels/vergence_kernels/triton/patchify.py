"""A view's patches in one launch, since the GPU has nothing else to do until they are there."""

import triton
import triton.language as tl
from torch import Tensor

from ..torch.patchify import PatchFormat
from .launch import power_of_two


@triton.jit(do_not_specialize=["first", "width", "frame_stride"], do_not_specialize_on_alignment=["places"])
def _patchify(
    view: tl.tensor,
    order: tl.tensor,
    mean_std: tl.tensor,
    out: tl.tensor,
    places: tl.tensor,
    first: int,
    width: int,
    frame_stride: int,
    scale: float,
    SIDE: tl.constexpr,
    MERGE: tl.constexpr,
    FRAMES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    patch, across = tl.program_id(0).to(tl.int64), width // (SIDE * MERGE)
    token, within = (first + patch) // (MERGE * MERGE), (first + patch) % (MERGE * MERGE)
    if order is not None:
        token = tl.load(order + token)
    row, column = token // across * MERGE + within // MERGE, token % across * MERGE + within % MERGE
    tl.store(places + 2 * patch, row)
    tl.store(places + 2 * patch + 1, column)
    pixel = tl.arange(0, BLOCK)
    inside = pixel < SIDE * SIDE
    source = view + ((row * SIDE + pixel // SIDE) * width + column * SIDE + pixel % SIDE) * 3
    for channel in tl.static_range(3):
        mean, std = tl.load(mean_std + channel), tl.load(mean_std + 3 + channel)
        for frame in tl.static_range(FRAMES):
            values = tl.load(source + frame * frame_stride + channel, inside).to(tl.float32) * scale - mean
            target = out + ((patch * 3 + channel) * FRAMES + frame) * (SIDE * SIDE)
            tl.store(target + pixel, tl.div_rn(values, std), inside)


def patchify(view: Tensor, form: PatchFormat, order: Tensor | None, first: int, out: Tensor, places: Tensor) -> None:
    frame_stride = view.stride(0) if view.dim() == 4 and len(view) > 1 else 0
    _patchify[(len(out),)](
        *(view, order, form.mean_std, out, places, first, view.shape[-2], frame_stride, form.scale),
        *(form.side, form.merge, form.frames, power_of_two(form.side**2)),
        enable_fp_fusion=False,  # rounds as transformers' preprocessing does
    )
