"""In float32, prompt ids and greedy tokens equal those of transformers, and logits agree to 1e-3."""

import numpy as np
import pytest
from PIL import Image

from support.reference import Reference, assert_same
from support.requests import CAT, COFFEE, GPT2, ROCKET, SMOLVLM, ask, noise, run, turn
from vergence.startup import DEFAULT_MODELS

VIEW = 512 * 512
ONE_VIEW = {"do_image_splitting": False}


@pytest.mark.real_weights
class TestRealSmolVLM:
    @pytest.fixture(scope="class")
    @staticmethod
    def both(start):
        with start(SMOLVLM) as engine:
            yield engine, Reference(SMOLVLM)

    def test_one_view_and_a_second_turn(self, both):
        first = ask(CAT, "Describe this image.")
        reply = assert_same(*both, first, VIEW, **ONE_VIEW)
        assert "cat" in reply.text
        encoded = both[0]._loop.scheduler.totals["encoded_views"]
        second = [*first, turn("assistant", reply.text), turn("user", "What colour are its eyes?")]
        assert assert_same(*both, second, VIEW, **ONE_VIEW).cached_tokens >= 64
        assert both[0]._loop.scheduler.totals["encoded_views"] == encoded

    def test_several_views(self, both):
        strip = Image.open(ROCKET).crop((0, 140, 640, 290))  # each view costs both sides seconds
        assert assert_same(*both, ask(strip, "What is this?")).image_tokens == 5 * 64

    def test_two_images(self, both):
        messages = ask("Compare", COFFEE, "with", CAT, "in a few words.")
        assert assert_same(*both, messages, VIEW, **ONE_VIEW).image_tokens == 2 * 64


@pytest.mark.real_weights
def test_real_smolvlm2(start):
    model = DEFAULT_MODELS["cpu"]
    with start(model, gpu_memory="6GiB") as engine:
        assert_same(engine, Reference(model), ask(COFFEE, "What is this?"), VIEW, tokens=16, **ONE_VIEW)


@pytest.mark.real_weights
def test_real_gpt2(start):
    with start(GPT2, dtype="auto") as engine:
        assert engine._model.decisions.setup.dtype == "float32"
        assert_same(engine, Reference(GPT2), "The lighthouse keeper opened the door and")


@pytest.mark.parametrize("size", [(20, 31), (257, 27), (930, 600), (690, 1542), (70, 70)])
def test_tiny_qwen_resizes_as_published(qwen, tiny, size):
    assert_same(qwen, Reference(tiny("qwen2_vl")), ask(noise(*size), "?"), tokens=2)


@pytest.mark.slow
@pytest.mark.parametrize("size", [(1, 1), (257, 27), (64, 64), (101, 333), (640, 427), (3, 1000)])
def test_tiny_smolvlm_tiles_as_published(start, tiny, size):
    reference, messages = Reference(tiny("smolvlm")), ask(noise(*size), "?")
    layout = {"input_data_format": "channels_last"}
    with start(tiny("smolvlm")) as engine:
        assert_same(engine, reference, messages, tokens=4, **layout)
        assert_same(engine, reference, messages, 64 * 64, tokens=4, **ONE_VIEW, **layout)


def test_tiny_gpt2(start, tiny):
    with start(tiny("gpt2")) as engine:
        assert_same(engine, Reference(tiny("gpt2")), "Once upon a time")


def test_the_repetition_penalty_is_that_of_transformers(qwen, tiny):
    messages = ask(noise(60, 60), "Say it again and again.")
    _, expected, _ = Reference(tiny("qwen2_vl")).generate(messages, 48, {"repetition_penalty": 1.7})
    assert run(qwen, messages, max_tokens=48, repetition_penalty=1.7)[0].token_ids == expected
    assert run(qwen, messages, max_tokens=48)[0].token_ids != expected


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_dtypes_are_as_accurate_as_in_transformers(start, tiny, dtype):
    folder, messages = tiny("qwen2_vl"), [ask(noise(140, 90, seed), "What is it?") for seed in range(6)]
    exact, narrow = (
        np.concatenate([reference.generate(message, 1)[2] for message in messages])
        for reference in (Reference(folder), Reference(folder, dtype))
    )
    with start(folder, dtype=dtype) as engine:
        ours = np.concatenate([run(engine, message, max_tokens=1)[1] for message in messages])
    assert 0 < np.linalg.norm(ours - exact) <= 1.5 * np.linalg.norm(narrow - exact)
