"""Windows, deepstack features and video: no alarm when they are right, and the stage when they are not."""

from dataclasses import replace

import pytest

from support.recordings import film
from support.requests import ask, noise
from vergence.families.qwen import Qwen2VLProcessor
from vergence.models.encoders import vision

pytestmark = pytest.mark.slow
PICTURES = ask(noise(300, 90), "then", noise(150, 200, 1), "which is wider?")  # both with ragged windows
VIDEO = film([noise(100, 70, seed) for seed in range(23)], rate=5)
WATCHING = [{"role": "user", "content": [{"type": "video", "video": VIDEO}, "What moves?"]}]


def first_stage(engine, messages):
    comparison = engine.compare(messages, max_tokens=6)
    print(comparison.summary)
    assert (comparison.verdict == "mismatch") == (comparison.first_stage is not None)
    return comparison.first_stage


@pytest.mark.parametrize(("dtype", "tp"), [("float32", 2), ("bfloat16", 1), ("float16", 1)])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_healthy_runs(start, tiny, family, dtype, tp):
    with start(tiny(family), dtype=dtype, tp=tp) as engine:
        assert [first_stage(engine, messages) for messages in (PICTURES, WATCHING)] == [None, None]


def test_windows_that_ignore_the_ragged_edge(start, tiny, monkeypatch):
    class AllWhole(vision.PatchOrder):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            whole, rest = divmod(self.rows, max(self.windows))
            self.windows = [max(self.windows)] * whole + [rest] * bool(rest)

    monkeypatch.setattr(vision, "PatchOrder", AllWhole)
    with start(tiny("qwen2_5_vl")) as engine:
        assert first_stage(engine, PICTURES) == "vision.0"


def test_video_times_from_the_nominal_frame_rate(start, tiny, monkeypatch):
    plan = Qwen2VLProcessor.plan_video

    def nominal(vision, *arguments):
        right = plan(vision, *arguments)
        step = vision.together / vision.frames_a_second * vision.positions_a_second
        return replace(right, times=[int(view * step) for view in range(len(right.times))])

    monkeypatch.setattr(Qwen2VLProcessor, "plan_video", nominal)
    video = film([noise(100, 70, seed) for seed in range(19)], rate=5)  # six are taken, 0.63 s apart and not 0.5
    with start(tiny("qwen2_5_vl")) as engine:
        assert first_stage(engine, [{"role": "user", "content": [{"type": "video", "video": video}]}]) == "positions"


def test_deepstack_features_dropped(start, tiny):
    with start(tiny("qwen3_vl")) as engine:
        decoder = engine._loop.executor.worker.decoder
        forward = decoder.forward
        decoder.forward = lambda residual, batch, *others: forward(
            residual, replace(batch, deepstack_features=()), *others
        )
        assert first_stage(engine, PICTURES) == "decoder.1"  # the first layer whose input lacks one
