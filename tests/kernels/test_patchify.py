import numpy as np
import pytest
import torch

from support.accuracy import DEVICE, each_dtype, sized
from vergence_kernels.torch import patchify
from vergence_kernels.triton import patchify as patchify_triton

MEAN_STD = np.array([[0.48, 0.46, 0.41], [0.27, 0.26, 0.28]], np.float32)


@each_dtype
@pytest.mark.parametrize("module", [patchify, patchify_triton], ids=["torch", "triton"])
@pytest.mark.parametrize(
    ("merge", "stored", "frames", "shuffled"), [(1, 0, 1, False), (2, 0, 2, True), (2, 2, 2, False)]
)
def test_each_patch_has_the_bits_of_its_normalised_pixels(dtype, module, merge, stored, frames, shuffled):
    side, (down, across), first = 14, sized((2, 3), (9, 13)), 4
    shape = (*[stored] * bool(stored), down * merge * side, across * merge * side, 3)
    view = torch.randint(256, shape, dtype=torch.uint8, device=DEVICE)
    order = torch.randperm(down * across, device=DEVICE) if shuffled else None
    form = patchify.PatchFormat(side, merge, frames, 1 / 255, torch.from_numpy(MEAN_STD).to(DEVICE))
    out = torch.empty(down * across * merge**2 - first, 3 * frames * side**2, dtype=dtype, device=DEVICE)
    module.patchify(view, form, order, first, out, places := out.new_empty(len(out), 2, dtype=torch.int64))

    tokens = (divmod(token, across) for token in (order.tolist() if shuffled else range(down * across)))
    expected = [[y * merge + dy, x * merge + dx] for y, x in tokens for dy, dx in np.ndindex(merge, merge)][first:]
    assert places.tolist() == expected
    normalised = (view.cpu().numpy() * np.float32(1 / 255) - MEAN_STD[0]) / MEAN_STD[1]
    whole = np.broadcast_to(normalised, (frames, *shape[-3:])).transpose(3, 0, 1, 2)
    patches = np.stack([whole[..., y * side : (y + 1) * side, x * side : (x + 1) * side] for y, x in expected])
    assert torch.equal(out.cpu(), torch.from_numpy(patches).flatten(1).to(dtype))
