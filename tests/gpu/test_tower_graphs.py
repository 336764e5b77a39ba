"""A tower gives the same rows through its graphs as without, for each way in which the families differ."""

from dataclasses import replace

import pytest
import torch

from support.accuracy import DEVICE, needs_gpu
from vergence.models.encoders.vision import Tower
from vergence.models.encoders.vision_spec import (
    Merger,
    PositionTable,
    Resampler,
    VisionNames,
    VisionSpec,
    vision_table,
)
from vergence.models.loading import weights
from vergence_kernels.ops import select_ops

PLAIN = VisionSpec(3, 320, 4, 1280, "quick_gelu", 1e-6, 14, Merger(2, (256,)), 1 / 255, (0.5,) * 3, (0.5,) * 3)
ROTARY = replace(PLAIN, rotary=True, frames=2)
ANY_SIZES = [[(448, 448)], [(28, 28)], [(308, 532), (56, 28), (140, 84)], [(896, 1120)]]
CASES = {
    "rotary": (ROTARY, ANY_SIZES),
    "windows": (replace(ROTARY, window=4, whole_view_blocks=(1,), gated=True, activation="silu"), ANY_SIZES),
    "deepstack": (replace(ROTARY, tapped_blocks=(0, 2), positions=PositionTable(8, "bilinear")), ANY_SIZES),
    "resampler": (replace(PLAIN, connector=Resampler(256, 64, 1280, False), activation="gelu_tanh"), ANY_SIZES[:3]),
    "tiles": (
        replace(PLAIN, class_token=True, positions=PositionTable(16, "exact"), activation="gelu"),
        [[(224, 224)], [(224, 224)] * 7],
    ),
}
NAMES = VisionNames("patches", "blocks", ("merger",), positions="positions", class_token="class", taps=("n{}", "t{}"))


def tower_of(spec, dtype, attention):
    table = vision_table(spec, replace(NAMES, mlp_in=("gate", "up")) if spec.gated else NAMES)
    loaded = weights.load(table, weights.random_reader(DEVICE), dtype, DEVICE, lambda _: None)
    tower = Tower(spec, loaded, select_ops(DEVICE, dtype, attention, deterministic=False))
    tower.warm_up()
    return tower


def rows_of(tower, views, records=()):
    encoding = tower.encode(views, records)
    try:
        while True:
            next(encoding)
    except StopIteration as end:
        return end.value.float()


def pictures(sizes):
    return [torch.randint(256, (*size, 3), dtype=torch.uint8, device=DEVICE) for size in sizes]


@needs_gpu
@pytest.mark.parametrize("attention", ["auto", "triton"])
@pytest.mark.parametrize("name", CASES)
@torch.inference_mode()
def test_graphs_change_nothing_but_rounding(name, attention):
    spec, passes = CASES[name]
    tower, passes = tower_of(spec, torch.float16, attention), [pictures(sizes) for sizes in passes]
    expected = [rows_of(tower, views) for views in passes]
    tower.capture(2048)
    tower.graphs._residual.fill_(torch.nan)  # as an earlier picture may leave the padding
    for views, eager in zip(passes, expected, strict=True):
        assert not list(tower.encode(views)), "it ran block by block"
        replayed, stages = rows_of(tower, views), {}
        assert (replayed - eager).norm() < 4 * torch.finfo(torch.float16).eps * eager.norm()
        assert torch.equal(rows_of(tower, views, [stages.__setitem__] + [None] * (len(views) - 1)), replayed)
        assert len(stages["vision.2"]) == spec.rows(*views[0].shape[:2])


@needs_gpu
@pytest.mark.parametrize("sizes", [[(28, 28)] * 17, [(28, 28 * 400)], [(28 * 46, 28 * 46)]])
@torch.inference_mode()
def test_too_many_views_or_windows_or_rows_run_without_a_graph(sizes):
    tower, views = tower_of(CASES["windows"][0], torch.float16, "auto"), pictures(sizes)
    expected = rows_of(tower, views)
    tower.capture(2048)
    assert torch.equal(rows_of(tower, views), expected)
