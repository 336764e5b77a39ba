"""Plain language models, rotary scaling, and the names that trainers give to tensors."""

import json

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from support.checkpoints import of_level, rewrite
from support.reference import Reference, assert_same
from support.tiny import edit_json
from vergence.checkpoint import Checkpoint, Fields
from vergence.families import family_of
from vergence.families.rope import read_rope
from vergence.families.tensor_check import require_tensors
from vergence_ckpt import check

QUESTION = [{"role": "user", "content": "Why is the sky blue? Answer in a few sentences."}]
TRAINED = {"factor": 4.0, "original_max_position_embeddings": 8192}


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe"])
def test_the_reply_is_that_of_transformers(start, tiny, family):
    with start(tiny(family), max_step_tokens=29) as engine:
        reference = Reference(tiny(family))
        assert [assert_same(engine, reference, QUESTION, tokens=8).cached_tokens for _ in range(2)] == [0, 64]
    assert not of_level(check(str(tiny(family))), "error")


@pytest.mark.real_weights
def test_real_smollm2(start):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with start(model) as engine:
        assert "blue" in assert_same(engine, Reference(model), QUESTION, tokens=24).text


@pytest.mark.parametrize(
    ("scaling", "context"),
    [
        ({"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED, "factor": 32}, 10_000),
        ({"type": "linear", "factor": 2}, 20_000),
        ({"type": "yarn", **TRAINED}, 32_768),
        ({"type": "yarn", "factor": 3}, 30_000),
        ({"type": "yarn", **TRAINED, "truncate": False, "beta_fast": 16, "beta_slow": 2}, 32_768),
        ({"type": "yarn", **TRAINED, "mscale": 1.0, "mscale_all_dim": 0.7}, 32_768),
        ({"type": "yarn", **TRAINED, "attention_factor": 1.5}, 32_768),
    ],
)
def test_scaled_frequencies_are_those_of_transformers(scaling, context):
    config = {"rope_scaling": scaling, "rope_theta": 5e5, "max_position_embeddings": 10_000, "head_dim": 64}
    rope, length = read_rope(Fields(config, "config.json"), 64, 1e4)
    theirs = LlamaRotaryEmbedding(transformers.LlamaConfig(**json.loads(json.dumps(config))))
    torch.testing.assert_close(rope.frequencies(), theirs.inv_freq, atol=0, rtol=1e-6)
    assert (rope.amplitude, length) == (pytest.approx(theirs.attention_scaling), context)


def test_mistrals_window_holds_even_where_the_config_leaves_it_out(tiny_copy):
    config = json.loads((file := tiny_copy("mistral") / "config.json").read_text())
    del config["sliding_window"]
    file.write_text(json.dumps(config))
    assert not family_of(Checkpoint(str(file.parent))).decoder.sliding  # the context is no longer than the window
    edit_json(file, max_position_embeddings=1025)
    assert family_of(Checkpoint(str(file.parent))).decoder.sliding.window == 4096


@pytest.mark.parametrize("change", [0, 1])
def test_a_stored_copy_of_the_tied_embedding_is_not_held_twice(tiny_copy, change):
    folder = tiny_copy("llama")
    rewrite(folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + change})
    checkpoint = Checkpoint(str(folder))
    assert require_tensors(family_of(checkpoint), checkpoint).decoder.tied == (not change)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl", "smolvlm", "gpt2", "llama", "qwen3_5_moe"])
def test_whatever_a_trainer_puts_before_a_name_is_dropped(tiny, family):
    family = family_of(Checkpoint(str(tiny(family))))
    for name in family.sources():
        bare, wrapped = name.removeprefix("model."), name.replace(".0.", ".0._checkpoint_wrapped_module.")
        nested = f"model.language_model.language_model.{bare}"
        assert set(map(family.published, (bare, nested, f"policy.module._orig_mod.{wrapped}"))) == {name}
    assert family.published("v_head.summary.weight") == "v_head.summary.weight"
