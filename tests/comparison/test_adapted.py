"""Models that run through the adapter: no alarm when they are right, and the stage when they are not."""

import pytest

from support.requests import ask, noise

pytestmark = pytest.mark.slow
PICTURES = ask(noise(300, 90), "then", noise(150, 200, 1), "which is wider?")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3", {"dtype": "bfloat16"}),
        ("gemma4", {"dtype": "float32", "random_weights": True}),
        ("llava_onevision", {"dtype": "float32", "vision_dtype": "bfloat16"}),
    ],
    ids=str,
)
def test_healthy_runs(start, tiny, family, options):
    with start(tiny(family), **options) as engine:
        comparison = engine.compare(PICTURES, max_tokens=6)
    assert comparison.first_stage is None, comparison.summary
    assert [stage.name for stage in comparison.stages[:4]] == ["tokens", "positions", "projector", "decoder.0"]


def test_a_pixel_limit_holds_for_both_sides_and_a_wrong_tower_shows_in_the_projector(start, tiny):
    with start(tiny("mistral3")) as engine:
        limited = engine.compare(PICTURES, max_tokens=2, max_pixels=100 * 100)
        assert limited.verdict == "identical"
        assert limited.engine.prompt_tokens < len(engine.prepare(PICTURES).token_ids)
        tower = engine._loop.executor.worker.encoder.tower.model.model.vision_tower
        tower.ln_pre.variance_epsilon = 1.0
        assert engine.compare(PICTURES, max_tokens=2).first_stage == "projector"
