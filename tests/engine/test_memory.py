import re

import numpy as np
import pytest
import torch

from support.requests import Started, ask, assert_no_block_lost, noise, run, saved
from vergence import EngineError, RequestError, SetupError
from vergence.limits import GIB
from vergence.models.encoders import connectors, vision
from vergence.models.loading import weights


def test_nothing_loads_before_that_refusal(start, tiny, monkeypatch):
    monkeypatch.delattr(weights, "load")
    with pytest.raises(SetupError, match="a higher --gpu-memory"):
        start(tiny("qwen2_vl"), gpu_memory="2MiB")


def test_an_image_beyond_the_plan_is_scaled_with_a_notice(start, tiny):
    with start(tiny("qwen2_vl"), device="cpu", gpu_memory="45MiB", max_batch_size=2, max_pixels=10**7) as engine:
        reply, _ = run(engine, ask(noise(2000, 1500), "?"))
        assert 256 < reply.image_tokens <= engine._model.decisions.memory.image_tokens < 3000
        assert "the most that fits in memory" in reply.notices[-1]


def test_encoding_in_chunks_changes_nothing(start, tiny, qwen, monkeypatch):
    messages = ask(noise(400, 300, 70), noise(90, 200, 71), "?")
    _, whole = run(qwen, messages)
    for module in (vision, connectors):
        monkeypatch.setattr(module, "CHUNK", 36)
    with start(tiny("qwen2_vl")) as engine:
        assert np.abs(run(engine, messages)[1] - whole).max() <= 1e-4


@pytest.mark.slow
def test_the_pool_grows_on_demand_and_keeps_what_it_held(start, tiny, qwen, monkeypatch):
    monkeypatch.setattr("vergence.runtime.memory._FIRST_CPU_TOKENS", 32)
    with start(tiny("qwen2_vl"), device="cpu") as engine:
        _, logits = run(engine, "Grow.", max_tokens=150)
        assert np.abs(logits - run(qwen, "Grow.", max_tokens=150)[1]).max() <= 1e-3
        grown = engine._loop.scheduler.cache.pool.size
        for index in range(30):
            run(engine, f"{index} is another prompt, which takes blocks that were only cached.")
        assert 11 <= grown == engine._loop.scheduler.cache.pool.size == engine._loop.executor.worker.blocks < 20


@pytest.mark.slow
def test_the_pool_shrinks_and_regrows_while_serving(start, tiny, qwen):
    with start(tiny("qwen2_vl"), num_blocks=200, max_model_len=320) as engine:
        prompts = [f"Request {index}" for index in range(4)]
        running = [Started(engine, prompt, max_tokens=150) for prompt in prompts]
        next(running[-1].stream)
        with engine.lending_memory(GIB) as lent:
            assert lent == 180 * engine._model.decisions.memory.block_bytes
            assert engine._loop.executor.worker.cache[0].shape[1] == 320
            results = [running[0].result()]
        assert engine._loop.executor.worker.cache[0].shape[1] == 3200
        results += [started.result() for started in running[1:]]
        for prompt, (reply, _) in zip(prompts, results, strict=True):
            assert reply.token_ids == run(qwen, prompt, max_tokens=150)[0].token_ids
        assert_no_block_lost(engine)


def test_a_pool_that_cannot_regrow_serves_on_with_less(start, tiny, monkeypatch):
    with start(tiny("gpt2"), num_blocks=160, max_model_len=320) as engine:
        executor, reset = engine._loop.executor, engine._loop.executor.reset

        def within_100_blocks(order):
            if order.blocks > 100:
                raise torch.OutOfMemoryError
            reset(order)

        with engine.lending_memory(GIB):
            monkeypatch.setattr(executor, "reset", within_100_blocks)
        assert len(engine.chat("Hello", max_tokens=3, ignore_eos=True).token_ids) == 3
        assert sum(engine.stats().kv_blocks.values()) == 90


@pytest.mark.parametrize(
    "place", ["vergence.models.encoders.vision.Tower.encode", "vergence.worker.encoder.Encoder.rows"]
)
def test_a_failed_allocation_fails_only_the_request_involved(qwen, monkeypatch, place):
    messages = ask(noise(100, 100, len(place)), "?")
    expected = run(qwen, "Go on.", max_tokens=200)[0].token_ids
    bystander = Started(qwen, "Go on.", max_tokens=200)
    next(bystander.stream)
    with monkeypatch.context() as patch:
        patch.setattr(place, lambda *_: torch.empty(2**50, device=qwen.info.device_type))
        with pytest.raises(EngineError, match="Memory ran out"):
            qwen.chat(messages)
    assert bystander.result()[0].token_ids == expected
    assert np.isfinite(run(qwen, messages)[1]).all()
    assert_no_block_lost(qwen)


def test_a_failed_allocation_while_recomputing_leaves_nothing_in_the_cache(start, tiny, monkeypatch):
    messages = ask(noise(280, 280), "?")
    with start(tiny("qwen2_vl"), max_step_tokens=32) as engine:
        running = engine.stream(messages, ignore_eos=True)
        next(running)
        with monkeypatch.context() as patch:
            patch.setattr(vision.Tower, "encode", lambda *_: np.empty(2**50))
            engine._loop.resize(engine._model.decisions.memory.capacity.most_blocks)
            with pytest.raises(EngineError, match="Memory ran out"):
                list(running)
        assert np.isfinite(run(engine, messages)[1]).all()


@pytest.mark.slow
def test_caches_stay_bounded_over_ever_new_images(start, tiny, qwen, monkeypatch):
    monkeypatch.setattr("vergence.runtime.memory._MOST_ENCODER_ROWS", 300)
    with start(tiny("qwen2_vl")) as engine:
        for index in range(200):
            run(engine, ask(saved(noise(30 + index, 250 - index, index)), "?"), max_tokens=1)
        assert engine._loop.scheduler.encoder_cache.rows <= 300
        several = ask(*(noise(440, 440, seed) for seed in range(5)), "Each fits; together they do not.")
        assert np.abs(run(engine, several)[1] - run(qwen, several)[1]).max() <= 1e-3


def test_images_that_fill_the_context_are_refused_with_both_counts(qwen):
    with pytest.raises(RequestError) as refusal:
        qwen.stream(ask(*[noise(448, 448)] * 17, "?"))
    assert re.search(r"has \d\d text tokens and 4352 image tokens.*context of 4096", str(refusal.value))


def test_huge_settings_are_held_to_the_limits(start, tiny):
    with start(tiny("qwen2_vl"), max_new_tokens=5) as engine:
        reply = engine.chat(ask(noise(30, 30)), min_pixels=10**400, max_tokens=10**30, ignore_eos=True)
    assert (reply.image_tokens, len(reply.token_ids), reply.finish_reason) == (256, 5, "length")
    assert "held to 200,704 pixels" in reply.notices[1]
    assert "held to 5 tokens" in reply.notices[2]
