"""Decoders with sliding windows: Mistral's, and Gemma's with all else that those have."""

import random

import pytest

from support.checkpoints import of_level, rewrite
from support.determinism import differing_requests, results_alone
from support.forks import forked_ranks  # noqa: F401
from support.reference import Reference, assert_same
from support.requests import eventually, turn
from support.tiny import GEMMA4_TEXT, edit_json, text_only
from support.workloads import mixed_requests
from vergence_ckpt import check

FAMILIES = ["windowed_mistral", "gemma3_text", "gemma4_text"]
LONG = [{"role": "user", "content": " ".join(f"Word {number}." for number in range(40))}]  # some 370 tokens


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{"max_step_tokens": 53}, {"attention": "sdpa", "block_size": 5}], ids=str)
def test_a_prompt_of_many_windows_cold_and_cached(start, tiny, family, options):
    with start(tiny(family), **options) as engine:
        reference = Reference(tiny(family))
        first, again = (assert_same(engine, reference, LONG, tokens=30) for _ in range(2))
        assert first.cached_tokens == 0 and again.cached_tokens > len(first.prompt_token_ids) - 17
        follow_up = [*LONG, turn("assistant", "Yes."), turn("user", "Sure?")]
        assert assert_same(engine, reference, follow_up, tokens=4).cached_tokens >= again.cached_tokens
    assert not of_level(check(str(tiny(family))), "error")


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES[1:])
def test_equal_bits_on_two_ranks_whatever_the_batch(start, tiny, family):
    requests = [*mixed_requests(5, chance := random.Random(0), images=False), (LONG, {"max_tokens": 40})]
    with start(tiny(family), deterministic=True) as engine:
        assert_same(engine, Reference(tiny(family)), LONG, tokens=4)
        alone = results_alone(engine, requests)
    with start(tiny(family), deterministic=True, tp=2, max_step_tokens=37, num_blocks=30) as engine:
        assert differing_requests(engine, requests, alone, chance) == []


def test_the_memory_held_follows_the_window(start, tiny):
    with start(tiny("gemma3_text"), max_step_tokens=32) as engine:
        cache, held = engine._loop.scheduler.cache, []
        for _ in engine.stream(LONG, max_tokens=300, ignore_eos=True):
            held.append((cache.pool.counts()["used"], cache.windows.pool.counts()["used"]))
        full, windowed = map(max, zip(*held, strict=True))
        assert full > 35 and windowed <= 4
        eventually(lambda: cache.windows.pool.counts()["used"] == 0)
        worker = engine._loop.executor.worker
        assert worker.cache[0].shape[1] < worker.cache[1].shape[1]


def test_gemma_4_whose_values_come_from_its_keys(start, tmp_path):
    """As in the larger sizes, which also have neither shared layers nor per-layer inputs."""
    plain = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
    text_only("Gemma4", tmp_path, "Text", **GEMMA4_TEXT | plain, attention_k_eq_v=True, num_global_key_value_heads=1)
    with start(tmp_path) as engine:
        assert_same(engine, Reference(tmp_path), LONG, tokens=4)


def test_keys_that_are_stored_for_shared_layers_stay_unused(tiny_copy):
    folder, name = tiny_copy("gemma4_text"), "model.layers.{}.self_attn.k_proj.weight"
    rewrite(folder, lambda tensors: tensors | {name.format(2): tensors[name.format(0)].clone()})
    assert not of_level(check(str(folder)), "error")


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("gemma3_text", {"attn_logit_softcapping": 50.0}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gemma3_text", {"layer_types": ["chunked_attention"] * 4}),
        ("gemma4_text", {"enable_moe_block": True}),
        ("gemma4_text", {"use_bidirectional_attention": "all"}),
        ("gemma4_text", {"num_kv_shared_layers": 3}),
        ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 64}}}),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(tiny_copy, family, setting):
    edit_json((folder := tiny_copy(family)) / "config.json", **setting)
    assert next(iter(setting)) in str(of_level(check(str(folder)), "error"))
