"""The Qwens, and every family that has a video processor there, against transformers."""

import gc
import random
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from support.determinism import differing_requests, results_alone
from support.forks import forked_ranks  # noqa: F401
from support.recordings import film
from support.reference import Reference, assert_same
from support.requests import CAT, ask, noise, run
from vergence import RequestError
from vergence.models.encoders import connectors, vision
from vergence.startup import DEFAULT_MODELS

QWENS = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
PICTURES = ask("First", noise(300, 90), "then", noise(150, 270, 1), "which is wider?")  # both with ragged windows


def about_video(frames, rate, *before):
    """The same question for the engine and for transformers."""

    def question(video):
        return [
            {"role": "user", "content": [*ask(*before)[0]["content"], video, {"type": "text", "text": "What moves?"}]}
        ]

    return question({"type": "video", "video": film(frames, rate=rate)}), question(
        {"type": "video", "frames": frames, "rate": rate}
    )


def clip(count, size=(100, 70)):
    return [noise(*size, seed) for seed in range(count)]


@pytest.fixture(scope="module", params=QWENS)
def both(request, start, tiny):
    with start(tiny(request.param)) as engine:
        yield engine, Reference(tiny(request.param))


def test_two_images_and_none(both):
    assert_same(*both, PICTURES)
    assert_same(*both, ask("No picture."))


@pytest.mark.parametrize(("count", "rate"), [(23, 5), (2, 30), (7, 1), (11, 3)])
def test_a_video_after_an_image(both, count, rate):
    ours, theirs = about_video(clip(count), rate, noise(60, 90))
    assert_same(*both, ours, theirs=theirs, tokens=8)


def test_a_video_of_one_frame_is_answered(both):
    assert np.isfinite(run(both[0], about_video(clip(1), 25)[0])[1]).all()


def test_chunks_of_the_tower_change_nothing(both, monkeypatch):
    for module in (vision, connectors):
        monkeypatch.setattr(module, "CHUNK", 36)
    assert_same(*both, ask(noise(200, 170, 5), "?"), tokens=2)


def test_the_same_frames_at_another_rate_are_not_taken_from_the_cache(start, tiny):
    with start(tiny("qwen2_5_vl")) as engine:
        reference = Reference(tiny("qwen2_5_vl"))
        for ours, theirs in (about_video(clip(4, (200, 140)), rate) for rate in (2, 1)):
            assert_same(engine, reference, ours, theirs=theirs, tokens=2)


def test_a_long_video_loses_frames_with_a_notice_and_one_too_long_in_time_is_refused(start, tiny):
    with start(tiny("qwen2_5_vl"), max_model_len=256) as engine:
        reply = engine.chat(about_video(clip(200), 2)[0], max_tokens=300, ignore_eos=True)
        assert "of its 200 frames, as many as the context holds" in reply.notices[0]
        assert len(reply.prompt_token_ids) + len(reply.token_ids) <= 256
        with pytest.raises(RequestError, match="Send a shorter video"):
            engine.chat(about_video(clip(400, (30, 30)), 1)[0])


@pytest.mark.slow
@pytest.mark.parametrize("family", QWENS[1:])
def test_equal_bits_on_uneven_ranks_and_the_logits_of_transformers(start, tiny, family):
    ours, theirs = about_video(clip(6), 2)
    requests = [(messages, {"max_tokens": 6}) for messages in (PICTURES, ours, "Only words")]
    with start(tiny(family), deterministic=True) as engine:
        expected = results_alone(engine, requests)
    with start(tiny(family), deterministic=True, tp=2 if family == "qwen2_5_vl" else 4, max_step_tokens=19) as engine:
        assert differing_requests(engine, requests, expected, random.Random(0)) == []
        assert_same(engine, Reference(tiny(family)), ours, theirs=theirs, tokens=6)


def test_qwen2_5_under_the_newer_tensor_names(start, tiny, tiny_copy):
    file = tiny_copy("qwen2_5_vl") / "model.safetensors"
    renamed = {
        name.replace("model.", "model.language_model.").replace("visual.", "model.visual."): tensor
        for name, tensor in load_file(file).items()
    }
    save_file(renamed, file)
    with start(file.parent) as engine:
        assert_same(engine, Reference(tiny("qwen2_5_vl")), PICTURES, tokens=2)


@pytest.mark.real_weights
def test_real_smolvlm2_on_a_short_video(start):
    cat = Image.open(CAT).convert("RGB")
    ours, theirs = about_video([cat.crop((10 * step, 0, 300 + 10 * step, 240)) for step in range(9)], rate=4)
    expected = Reference(DEFAULT_MODELS["cpu"]).generate(theirs, 16)
    gc.collect()  # one copy of the weights at a time
    with start(DEFAULT_MODELS["cpu"], gpu_memory="6GiB") as engine:
        reply = assert_same(engine, SimpleNamespace(generate=lambda *_: expected), ours, theirs=theirs, tokens=16)
    assert reply.image_tokens == 2 * 64
    assert "cat" in reply.text
