"""Checkpoints and questions at the edges still get a true verdict, or a clear error."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.requests import ask, noise
from support.tiny import edit_json
from vergence import Comparison, ComparisonError

pytestmark = pytest.mark.slow
MESSAGES = ask(noise(90, 90), "What?")


def rewrite(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_saves(comparison, tmp_path):
    json.dumps(comparison.to_json(), allow_nan=False)
    comparison.save(tmp_path / "saved.json")
    assert Comparison.load(tmp_path / "saved.json").to_markdown() == comparison.to_markdown()


def test_a_reply_that_ends_at_once(start, qwen, tiny_copy, tmp_path):
    first = qwen.chat(MESSAGES, max_tokens=1, temperature=0).token_ids
    edit_json((folder := tiny_copy("qwen2_vl")) / "generation_config.json", eos_token_id=first)
    with start(folder) as engine:
        comparison = engine.compare(MESSAGES)
    assert (comparison.verdict, comparison.reference.token_ids) == ("identical", first)
    assert_saves(comparison, tmp_path)


@pytest.mark.parametrize(
    ("tensor", "stage"), [("visual.blocks.1.mlp.fc1.weight", "vision.1"), ("lm_head.weight", "logits")]
)
def test_weights_that_hold_a_nan(start, tiny, tiny_copy, tmp_path, tensor, stage):
    with start(rewrite(tiny_copy("qwen2_vl"), lambda weights: weights[tensor][0].fill_(torch.nan))) as engine:
        alone, against_sound = (engine.compare(MESSAGES, max_tokens=4, reference=r) for r in (None, tiny("qwen2_vl")))
    assert (alone.first_stage, against_sound.first_stage) == (stage, stage)
    assert "weights are damaged" in alone.summary
    assert "where transformers does not" in against_sound.summary
    assert_saves(alone, tmp_path)


def test_a_reference_with_a_larger_vocabulary_never_reaches_the_engine(qwen, tiny_copy, tmp_path):
    def widen(weights):
        for name in ("lm_head.weight", "model.embed_tokens.weight"):
            weights[name] = torch.cat((weights[name], 2 * weights[name]))

    folder = rewrite(tiny_copy("qwen2_vl"), widen)
    config = json.loads((folder / "config.json").read_text())
    edit_json(folder / "config.json", text_config=config["text_config"] | {"vocab_size": 640})
    comparison = qwen.compare(MESSAGES, max_tokens=4, reference=folder)
    assert min(comparison.reference.token_ids) >= 320
    assert (comparison.first_stage, "[320, 96] here and [640, 96] there" in comparison.summary) == ("logits", True)
    assert_saves(comparison, tmp_path)


def test_a_reference_of_another_family(qwen, tiny):
    assert qwen.compare("Hello", max_tokens=2, reference=tiny("smolvlm")).first_stage == "tokens"
    with pytest.raises(ComparisonError, match=r"No verdict.*takes no images"):
        qwen.compare(MESSAGES, max_tokens=2, reference=tiny("gpt2"))


def test_a_limit_that_does_not_bind_hides_no_fault(qwen, monkeypatch):
    assert qwen.compare(MESSAGES, max_tokens=2, max_pixels=100_000).verdict == "identical"
    vision = qwen._model.family.vision
    plan = vision.plan
    monkeypatch.setattr(vision, "plan", lambda size, pixels: plan((size[0] + 28, size[1]), pixels))
    assert qwen.compare(ask(noise(91, 90), "What?"), max_tokens=2, max_pixels=100_000).first_stage == "tokens"


def test_a_typed_placeholder_that_breaks_the_reference_is_named(qwen):
    with pytest.raises(ComparisonError, match="holds a control token"):
        qwen.compare(ask(noise(90, 90), "What is <|image_pad|>?"), max_tokens=2)


def test_configs_saved_with_a_byte_order_mark(start, tiny_copy):
    for file in (folder := tiny_copy("qwen2_vl")).glob("*config.json"):
        file.write_text(file.read_text(), "utf-8-sig")
    with start(folder) as engine:
        assert engine.compare(MESSAGES, max_tokens=2).verdict == "identical"
