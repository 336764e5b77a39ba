"""The preview's crop holds the pixels that the encoder is fed."""

import numpy as np
import pytest

from support.requests import ask, noise
from vergence_demo.page.chat.preview.magnifier import resized_part, window


@pytest.mark.parametrize(("family", "pixels"), [("qwen2_vl", 100 * 28 * 28), ("smolvlm", 5 * 64 * 64)])
def test_the_crop_is_a_part_of_what_the_engine_prepares(start, tiny, family, pixels):
    picture = noise(900, 700)
    with start(tiny(family)) as engine:
        views = [span.item.pixels for span in engine.prepare(ask(picture), max_pixels=pixels).spans]
        plan, resample = engine.estimate.image(picture.size, None, pixels), engine.info.model.vision.resample
    columns, rows = plan.tiles
    fed = np.vstack([np.hstack(views[row * columns : (row + 1) * columns]) for row in range(rows)])
    for spot in ((0, 0), (0.5, 0.5), (1, 0.8)):
        left, top, right, bottom = box = window(picture.size, plan.resizes[-1], spot)[1]
        crop = np.asarray(resized_part(picture, plan.resizes, resample, box), int)
        # Pillow takes the box in float32, which can tip the rounding of a level.
        assert abs(crop - fed[top:bottom, left:right]).max() <= 1
