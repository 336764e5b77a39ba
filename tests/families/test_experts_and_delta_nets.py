"""Qwen3.5 and the mixtures of experts, on tiny random weights against transformers."""

import functools
import random

import numpy as np
import pytest
import torch
import transformers

from support.checkpoints import in_transformers, of_level, rewrite, tensors_of
from support.determinism import differing_requests, results_alone
from support.forks import forked_ranks  # noqa: F401
from support.recordings import film
from support.reference import Reference, assert_same
from support.requests import Started, arriving_together, ask, assert_no_block_lost, noise, run, turn
from support.tiny import edit_text_config
from support.workloads import mixed_requests
from vergence import Options
from vergence.checkpoint import Checkpoint
from vergence.families import family_of
from vergence.models.decoder.spec import shard
from vergence.runtime.memory import Planner
from vergence.worker.graphs import StepGraphs
from vergence_ckpt import check, plan, prepare

pytestmark = pytest.mark.slow
FAMILIES = ["qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]
PICTURE = noise(230, 170)
FIRST = ask(PICTURE, "What is this, in a few words?")
FOLLOW_UP = [*FIRST, turn("assistant", "Noise."), turn("user", "Sure?")]
# Chunks end anywhere, and replies outgrow the cache.
CRAMPED = {"block_size": 4, "num_blocks": 38, "max_step_tokens": 23}
SHORT = [ask(f"{number}") for number in range(4)]


@pytest.fixture(scope="module")
def expected(tiny):
    """For each of FIRST, FOLLOW_UP and SHORT: transformers' prompt, reply and logits."""

    @functools.cache
    def of(family):
        reference = Reference(tiny(family))
        return [reference.generate(one, 30 if one in SHORT else 6) for one in (FIRST, FOLLOW_UP, *SHORT)]

    return of


def assert_equal(result, expected):
    (reply, logits), (prompt, tokens, their_logits) = result, expected
    assert (reply.prompt_token_ids, reply.token_ids) == (prompt, tokens)
    assert np.abs(logits - their_logits).max() <= 1e-3
    return reply


@pytest.mark.parametrize(("family", "tp"), [*((one, 1) for one in FAMILIES), ("qwen3_vl_moe", 2), ("qwen3_5_moe", 3)])
def test_cold_cached_chunked_batched_and_preempted(start, tiny, expected, family, tp):
    first, follow_up, *short = expected(family)
    with start(tiny(family), tp=tp, **CRAMPED) as engine:
        assert not assert_equal(run(engine, FIRST, max_tokens=6), first).cached_tokens
        cached = assert_equal(run(engine, FOLLOW_UP, max_tokens=6), follow_up).cached_tokens
        assert cached > engine.prepare(FIRST).spans[0].stop + len("What is this, in a few words?") - 4
        with arriving_together(engine):
            batch = [Started(engine, one, max_tokens=30) for one in SHORT]
        for started, theirs in zip(batch, short, strict=True):
            assert_equal(started.result(), theirs)
        assert engine.stats().preemptions
        assert_no_block_lost(engine)


@pytest.fixture(scope="module")
def hybrid(start, tiny):
    with start(tiny("qwen3_5_moe"), max_batch_size=48, num_blocks=64) as engine:
        yield engine


def test_video_and_another_question_about_the_same_picture(hybrid, tiny):
    reference, frames = Reference(tiny("qwen3_5_moe")), [noise(100, 70, seed) for seed in range(9)]
    ours, theirs = {"video": film(frames, rate=4)}, {"frames": frames, "rate": 4}
    ours, theirs = ([{"role": "user", "content": [{"type": "video", **video}]}] for video in (ours, theirs))
    assert_same(hybrid, reference, ours, tokens=3, theirs=theirs)
    questions = [ask(noise(300, 200), text) for text in ("What is in this picture?", "Where?")]
    replies = [assert_same(hybrid, reference, question, tokens=3) for question in questions]
    assert [reply.cached_tokens for reply in replies] == [0, 48]
    assert hybrid.estimate.image((300, 200)).tokens == replies[0].image_tokens  # as the page's preview shows it


def test_padded_steps_leave_the_state_alone(hybrid, expected, monkeypatch):
    """As tests/engine/test_graphs.py does, this runs the graphs' work again where there is nothing to replay it."""
    worker, rows = hybrid._loop.executor.worker, []
    if not worker.graphs:
        if not worker.setup.c_kernels:
            pytest.skip("PyTorch's attention reads its lengths on the host")
        with torch.inference_mode():
            graphs = StepGraphs(worker.decoder, worker.cache, worker.sampler, worker.setup, lambda work: work)
        monkeypatch.setattr(worker, "graphs", graphs)
    forward = worker.graphs.forward
    monkeypatch.setattr(worker.graphs, "forward", lambda *given: rows.append(len(hidden := forward(*given))) or hidden)
    first, follow_up, *short = expected("qwen3_5_moe")
    for messages, theirs in ((FIRST, first), (FOLLOW_UP, follow_up), (FOLLOW_UP, follow_up)):
        assert_equal(run(hybrid, messages, max_tokens=6), theirs)
    assert rows[0] > rows[6] > 48 > rows[12] > 1  # two prefills, and then a few tokens one by one
    for started, theirs in zip([Started(hybrid, one, max_tokens=30) for one in SHORT[:3]], short, strict=False):
        assert_equal(started.result(), theirs)
    assert 3 in rows


def test_equal_bits_whatever_the_batch_the_chunks_the_snapshots_and_the_ranks(start, tiny):
    chance, options = random.Random(0), {"dtype": "bfloat16", "deterministic": True}
    requests = mixed_requests(5, chance, side=100, longest=15)
    with start(tiny("qwen3_5_moe"), **options) as engine:
        alone = results_alone(engine, requests)
    with start(tiny("qwen3_5_moe"), tp=2, **options, **CRAMPED | {"num_blocks": 64}) as engine:
        assert differing_requests(engine, requests, alone, chance) == []


def one_by_one(name, tensor):
    names = ["gate_proj", "up_proj"] if name.endswith("gate_up_proj") else ["down_proj"]
    return {
        f"{name.rpartition('.')[0]}.{index}.{part}.weight": matrix.clone()
        for index, expert in enumerate(tensor)
        for part, matrix in zip(names, expert.chunk(len(names)), strict=True)
    }


LAYOUTS = {
    "fused": lambda name, tensor: {name: tensor.clone()},
    "transposed": lambda name, tensor: {name: tensor.mT.contiguous()},
    "one by one": one_by_one,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_of_the_experts_loads(start, tiny_copy, expected, layout):
    folder = tiny_copy("qwen3_vl_moe")
    fused = {name: tensor for name, tensor in in_transformers(folder).state_dict().items() if ".experts." in name}
    experts = {key: value for pair in fused.items() for key, value in LAYOUTS[layout](*pair).items()}
    rewrite(folder, lambda tensors: {name: one for name, one in tensors.items() if ".experts." not in name} | experts)
    assert not of_level(check(str(folder)), "error")
    with start(folder) as engine:
        assert_equal(run(engine, FIRST, max_tokens=6), expected("qwen3_vl_moe")[0])


def test_the_language_model_saved_alone(start, tiny, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(tiny("qwen3_5")).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tiny("qwen3_5")).save_pretrained(tmp_path)
    with start(tmp_path) as engine:
        assert_same(engine, Reference(tmp_path), SHORT[0], tokens=4)


def test_prepare_keeps_the_drafter_and_what_must_stay_float32(tiny_copy, tmp_path):
    rewrite(folder := tiny_copy("qwen3_5"), lambda tensors: tensors | {"module.mtp.norm.weight": torch.ones(96)})
    prepare(plan(str(folder), out := tmp_path / "out", dtype="bfloat16"))
    wide = {name.split("attn.")[-1] for name, tensor in tensors_of(out).items() if tensor.dtype == torch.float32}
    assert wide == {"A_log", "dt_bias", "norm.weight", "mtp.norm.weight"}
    assert not of_level(report := check(str(out)), "error", "warning")
    assert "leaves 1 tensor named mtp.* unused" in str(report)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"layer_types": ["linear_attention", "sliding_attention", "full_attention"]}, "layer_types"),
        ({"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ({"linear_num_key_heads": 4}, "linear_num_key_heads"),
        ({"num_experts_per_tok": 7}, "more than the 6 experts"),
        ({"quantization_config": {"quant_method": "awq", "group_size": 32}}, "do not divide the delta net width"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tiny_copy, change, cause):
    edit_text_config(folder := tiny_copy("qwen3_5_moe"), **change)
    assert cause in str(*of_level(check(str(folder)), "error"))


def test_where_memory_is_short_fewer_requests_hold_a_state(tiny_copy):
    edit_text_config(folder := tiny_copy("qwen3_5"), linear_key_head_dim=1024, linear_value_head_dim=1024)
    family = family_of(Checkpoint(str(folder)))
    planner = Planner(Options(), family, [shard(family.decoder, 0, 1, False)], ("float32",) * 2, False, False)
    assert planner.state_bytes >= 2 * 6 * 1024 * 1024 * 4
    for spare, slots in ((0, 4), (41, 24), (1000, 144)):
        memory = planner.plan(budget := planner.least_budget + spare * planner.state_bytes, 0)
        assert memory.used <= budget and memory.capacity.most_blocks >= memory.context_blocks
        assert memory.capacity.most_states == pytest.approx(slots, abs=1)
        assert any("requests run at once" in note for note in memory.notes) == (slots < 64)


def test_a_step_costs_only_the_chosen_experts_and_the_state(hybrid):
    costs, size = hybrid.estimate.costs, 4
    expert, state = 3 * 96 * 40 * size, 2 * 6 * (16 * 24 + 3 * (2 * 16 + 24)) * 4
    every = costs.step(0, 1000).bytes - 1000 * 2 * state
    assert every - costs.step(0).bytes == pytest.approx(3 * (6 - 2) * expert - 2 * state, rel=0.1)
