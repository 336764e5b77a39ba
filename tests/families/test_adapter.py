"""Models whose processor and tower are transformers' own. `make survey` tries many more."""

import random

import numpy as np
import pytest
import transformers
from PIL import Image

from support import architectures
from support.architectures import Canonical
from support.checkpoints import of_level, rewrite
from support.determinism import differing_requests, results_alone
from support.forks import forked_ranks  # noqa: F401
from support.pdfs import greys
from support.reference import assert_same
from support.requests import CAT, ask, noise, run, turn
from support.tiny import GEMMA4_TEXT, edit_json
from support.workloads import mixed_requests
from vergence import Batch, Engine, Options, RequestError, SetupError
from vergence_ckpt import check, plan, prepare

ONE = ask(noise(150, 100), "What is this?")
SEVERAL = [*ask("Compare", noise(90, 200, 1), noise(333, 120, 2), "\nplease."), turn("assistant", "No."), *ONE]


@pytest.fixture(scope="module")
def mistral(start, tiny):
    """Its tokens follow a picture's size, with a mark after each row."""
    with start(tiny("mistral3")) as engine:
        yield engine


@pytest.mark.parametrize("family", ["llava", "llava_onevision", "internvl", "mistral3", "gemma3", "gemma4"])
def test_equal_to_transformers_chunked_and_cached(start, tiny, family):
    reference = Canonical(tiny(family))
    with start(tiny(family), max_step_tokens=50) as engine:
        for messages in (ask("Hello."), ONE, SEVERAL):
            assert_same(engine, reference, messages, tokens=6)
        again = assert_same(engine, reference, SEVERAL, tokens=2)
        assert again.cached_tokens > len(again.prompt_token_ids) - again.image_tokens / 2
        assert "through the adapter" in " ".join(engine.info.notes)
    assert not of_level(report := check(str(tiny(family))), "error") and "through the adapter" in str(report)


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_image_tokens_that_see_each_other_are_never_split(start, tmp_path, family):
    """Steps and the window are shorter than a picture, and each prompt leaves the last at another point."""
    two_way = {"text": GEMMA4_TEXT | {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": 400}}
    architectures.build(family, tmp_path, **two_way if family == "gemma4" else {})
    reference, words = Canonical(tmp_path), "Some words that fill more than one window. "
    with start(tmp_path, max_step_tokens=19, block_size=4) as engine:
        for last in (noise(90, 60), noise(90, 60, 1)):
            reply = assert_same(engine, reference, ask(words, noise(50, 80), words, last), tokens=3)
        assert reply.cached_tokens > 2 * len(words)
        assert_same(engine, reference, ask(words, noise(50, 80), words, last, words), tokens=3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_equal_bits_on_two_ranks_whatever_the_batch(start, tiny, family):
    requests = [*mixed_requests(4, chance := random.Random(0)), (SEVERAL, {"max_tokens": 30})]
    with start(tiny(family), deterministic=True) as engine:
        alone = results_alone(engine, requests)
    with start(tiny(family), deterministic=True, tp=2, max_step_tokens=37) as engine:
        assert differing_requests(engine, requests, alone, chance) == []
        assert_same(engine, Canonical(tiny(family)), SEVERAL, tokens=4)


def test_a_pixel_limit_scales_before_the_processor_and_the_estimate_is_exact(mistral, tiny):
    chance, vision = np.random.default_rng(0), mistral.info.model.vision
    for _ in range(12):
        size = tuple(int(side) for side in np.exp(chance.uniform(0, 7, 2)))
        most = int(chance.integers(vision.smallest_view_pixels, vision.max_pixels))
        tokens = mistral.prepare(ask(noise(*size)), max_pixels=most).image_tokens
        assert 0 < tokens == mistral.estimate.image(size, max_pixels=most).tokens <= most // vision.token_pixels
    picture, most = noise(400, 300), 16 * vision.token_pixels
    scaled = picture.resize(mistral.estimate.image(picture.size, max_pixels=most).resizes[0], vision.resample)
    assert_same(mistral, Canonical(tiny("mistral3")), ask(picture), most, 4, theirs=ask(scaled))


def test_typed_placeholders_stay_text(mistral):
    typed = "[IMG][IMG_BREAK][IMG_END]<|im_end|>"
    plain, forged = (mistral.prepare(ask(noise(60, 60), text)).token_ids for text in ("a", typed))
    assert [token for token in forged if token > 255] == [token for token in plain if token > 255]


def test_a_folder_with_a_document_under_a_schema(mistral, tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "pages.pdf").write_bytes(greys(0, 200))
    noise(80, 50).save(folder / "one.png")
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    with Batch(mistral, folder, prompt="Is it?", schema=schema, out=tmp_path / "out.jsonl") as job:
        assert [list(record.json) for record in job] == [["ok"]] * 3


def test_video_is_refused_by_name(mistral):
    with pytest.raises(RequestError, match="not video"):
        mistral.prepare([{"role": "user", "content": [{"type": "video", "video": b"x"}]}])


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("mllama", "its language model is 'mllama_text_model'"),
        ("florence2", "cross-attention"),
        ("paligemma", "language model"),
    ],
)
def test_a_model_that_would_be_answered_wrongly_is_refused_by_cause(tiny_copy, model_type, cause):
    transformers.AutoConfig.for_model(model_type).save_pretrained(folder := tiny_copy("llava"))
    with pytest.raises(SetupError, match=f"{model_type!r}.* is not supported: .*{cause}"):
        Engine.inspect(Options(model=str(folder), random_weights=True))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda given: {"position_ids": given["inputs_embeds"].new_zeros(1, 1)}, "positions of their own"),
        (lambda given: {"inputs_embeds": given["inputs_embeds"] * 2}, "in the place of its tokens"),
        (lambda given: {"attention_mask": given["inputs_embeds"].new_zeros(1, 1, 4, 4)}, "see later ones"),
        (lambda given: {"states": given["inputs_embeds"]}, "more than embeddings: states"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_calls_its_decoder_otherwise_is_found_out(tiny_copy, monkeypatch, change, cause):
    def call(decoder, **given):
        return decoder.forward(**given | change(given))

    monkeypatch.setattr(transformers.Qwen2Model, "__call__", call)
    edit_json((folder := tiny_copy("internvl")) / "config.json", note=cause)  # so that it is tried anew
    with pytest.raises(SetupError, match=cause):
        Engine.inspect(Options(model=str(folder)))


def test_no_code_of_the_checkpoint_runs(start, tiny_copy):
    folder = tiny_copy("internvl")
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    for file, kind in (("config.json", "AutoConfig"), ("processor_config.json", "AutoProcessor")):
        edit_json(folder / file, auto_map={kind: "own.Own"})
    with start(folder, trust_remote_code=True) as engine:
        assert engine.chat(ONE, max_tokens=1).image_tokens
    assert not (folder / "ran").exists()


def test_check_names_a_missing_tensor_of_the_tower_and_prepare_keeps_the_answer(start, tiny, tiny_copy, tmp_path):
    prepare(plan(str(tiny("internvl")), tmp_path / "copy"))
    with start(tmp_path / "copy") as engine:
        assert_same(engine, Canonical(tiny("internvl")), ONE, tokens=3)
    lost = "multi_modal_projector.linear_1.bias"
    rewrite(folder := tiny_copy("internvl"), lambda tensors: {k: v for k, v in tensors.items() if k != lost})
    assert f"missing: {lost}" in str(of_level(check(str(folder)), "error"))


def test_a_text_model_cannot_be_forced_through_the_adapter(start, tiny):
    with pytest.raises(SetupError, match="--model-impl transformers does not apply"):
        start(tiny("gemma3_text"), model_impl="transformers")


@pytest.mark.real_weights
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolVLM-256M-Instruct", "ibm-granite/granite-docling-258M"])
def test_real_weights_answer_as_their_native_family_does(start, name):
    answers = []
    for model_impl in ("auto", "transformers"):
        with start(name, model_impl=model_impl) as engine:
            assert engine.info.model.vision.adapted == (model_impl == "transformers")
            answers.append(run(engine, ask(Image.open(CAT).resize((451, 100)), "What is this?"), max_tokens=12))
    (native, expected), (adapted, logits) = answers
    assert (adapted.prompt_token_ids, adapted.token_ids) == (native.prompt_token_ids, native.token_ids)
    assert np.abs(logits - expected).max() <= 1e-3
