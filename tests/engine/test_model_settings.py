"""A checkpoint's setting that changes transformers' answer is obeyed, named or refused."""

import json
import random

import pytest
import torch
import transformers

from support.checkpoints import in_transformers, of_level
from support.requests import Started
from support.tiny import edit_json, edit_text_config
from vergence import Engine, Options, SetupError
from vergence.checkpoint import Fields
from vergence.generation_config import GenerationRules
from vergence_ckpt import check, plan, prepare

ENDS = [256, 258]


@pytest.fixture
def folder(tiny_copy):
    edit_json((folder := tiny_copy("qwen2_vl")) / "generation_config.json", eos_token_id=ENDS, _from_model_config=False)
    return folder


def test_banned_ids_are_those_that_transformers_rules_out(tiny):
    model, chance = in_transformers(tiny("gpt2")), random.Random(0)

    def ids(most):
        return chance.choices(range(6), k=chance.randint(1, most))

    for _ in range(300):
        settings = {
            **{"suppress_tokens": ids(2), "begin_suppress_tokens": ids(2), "bad_words_ids": [ids(3) for _ in range(4)]},
            **{"no_repeat_ngram_size": chance.randint(1, 4), "min_new_tokens": chance.randint(1, 6), "min_length": 9},
        }
        settings = dict(chance.sample(sorted(settings.items()), 2))
        prompt, reply = ids(6), ids(8)[1:]
        config = transformers.GenerationConfig(eos_token_id=5, pad_token_id=5, max_new_tokens=99, **settings)
        model._prepare_special_tokens(config, device="cpu")
        config.min_length = None if config.min_new_tokens else config.min_length  # as `generate` has it
        rules = model._get_logits_processor(config, len(prompt), device="cpu")
        expected = rules(torch.tensor([prompt + reply]), torch.zeros(1, 8))[0].isinf().nonzero()[:, 0].tolist()
        assert GenerationRules.read(Fields(settings, ""), 8).banned(prompt + reply, len(prompt), {5}) == expected


def test_the_rules_never_ban_everything_and_may_spare_the_prompt():
    assert GenerationRules(no_repeat_ngram_size=1, vocabulary=3).banned([0, 1, 2, -200], 2, {2}) == [0, 1]
    assert GenerationRules(no_repeat_ngram_size=1, vocabulary=3, sees_prompt=False).banned([0, 1, 2], 2, ()) == [2]


@pytest.mark.parametrize("key", ["suppress_tokens", "bad_words_ids", "no_repeat_ngram_size", "stop_strings"])
def test_the_reply_is_transformers(start, qwen, folder, key):
    plain = qwen.chat("hi", max_tokens=40)
    letter = next(letter for letter in plain.text if letter.isascii() and letter.isalnum())
    values = {"suppress_tokens": plain.token_ids[1:3], "bad_words_ids": [plain.token_ids[2:4]], "stop_strings": letter}
    edit_json(folder / "generation_config.json", **{key: values.get(key, 1)})
    tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(folder), torch.tensor([plain.prompt_token_ids])
    expected = in_transformers(folder).generate(prompt, max_new_tokens=40, tokenizer=tokenizer)[0, prompt.shape[1] :]
    with start(folder) as engine:
        beside = Started(engine, "Another request, in the same steps.", max_tokens=40)
        assert engine.chat("hi", max_tokens=40).token_ids == expected.tolist() != plain.token_ids
        beside.result()
    assert not of_level(check(str(folder)), "error", "warning")


def test_without_a_generation_config_the_settings_of_config_json_count_and_prepare_keeps_them(start, folder, tmp_path):
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", do_sample=True, top_k=7, suppress_tokens=[3])
    prepare(plan(str(folder), out := tmp_path / "out"))
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == ENDS
    for model in (folder, out):
        theirs = in_transformers(model).generation_config
        with start(model) as engine:
            ours = engine.sampling({})
        assert (ours.top_k, list(ours.rules.suppress_tokens)) == (theirs.top_k, theirs.suppress_tokens) == (7, [3])


def test_a_setting_that_is_not_obeyed_is_named_by_check_and_at_start_up(start, folder):
    idle = {"num_beams": 1, "max_length": 20, "typical_p": 0.5, "length_penalty": 2.0, "made_up": 1, "use_cache": False}
    edit_json(folder / "generation_config.json", **idle)
    assert not of_level(check(str(folder)), "error", "warning")
    edit_json(folder / "generation_config.json", do_sample=True, num_beams=3)
    beams, typical = (finding.message for finding in of_level(check(str(folder)), "error", "warning"))
    assert ("num_beams = 3" in beams, "typical_p = 0.5" in typical) == (True, True)
    with start(folder) as engine:
        assert {beams, typical} <= set(engine.info.notes)


YARN = {"type": "yarn", "factor": 4.0, "mrope_section": [2, 3, 3]}


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("smolvlm", {"sliding_window": 8}, "sliding_window"),
        ("smolvlm", {"attention_chunk_size": 8}, "attention_chunk_size"),
        ("smolvlm", {"is_causal": False}, "is_causal"),
        ("smolvlm", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("smolvlm", {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("qwen3_vl", {"sliding_window": 8, "layer_types": None}, "sliding_window"),
        ("qwen2_vl", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen2_vl", {"rope_scaling": YARN}, "whose rope_theta transformers then ignores"),
        ("qwen2_vl", {"rope_scaling": YARN | {"type": "longrope"}}, "longrope"),
        ("smolvlm", {"sliding_window": 2048, "partial_rotary_factor": 1.0, "made_up": 1}, None),
        ("qwen2_vl", {"sliding_window": 8, "use_sliding_window": False, "layer_types": None}, None),
        ("qwen2_vl", {"sliding_window": 8, "use_sliding_window": True, "layer_types": None}, "use_sliding_window"),
        ("qwen2_vl", {"sliding_window": 4096, "use_sliding_window": True, "layer_types": None}, None),
    ],
)
def test_a_model_setting_is_refused_unless_it_is_inert(tiny_copy, family, change, cause):
    edit_text_config(folder := tiny_copy(family), **change)
    errors = of_level(check(str(folder)), "error")
    assert [cause in error.message for error in errors] == [True] * bool(cause)
    if cause:
        with pytest.raises(SetupError, match=cause):
            Engine.inspect(Options(model=str(folder)))
