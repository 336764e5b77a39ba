"""Padded steps with their lengths on the device. A CPU has no CUDA graphs, so there a replay runs the work again."""

import numpy as np
import pytest

from support.architectures import Canonical
from support.executors import with_graphs
from support.reference import assert_same
from support.requests import Started, arriving_together, ask, noise, run, turn
from vergence.worker.batching import count_decodes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def graphed(start, tiny):
    with start(tiny("qwen2_vl"), max_batch_size=48, num_blocks=256) as engine:
        yield with_graphs(engine)


@pytest.fixture
def replayed(graphed, monkeypatch):
    """The rows of each step that a graph took."""
    graphs, rows = graphed._loop.executor.worker.graphs, []
    forward = graphs.forward

    def noting(batch, splice):
        hidden = forward(batch, splice)
        rows.extend([] if hidden is None else [len(hidden)])
        return hidden

    monkeypatch.setattr(graphs, "forward", noting)
    return rows


def test_a_short_prefill_and_its_follow_up_give_the_same_logits(graphed, qwen, replayed):
    first = ask(noise(100, 150, 86), "What is this, in a few words?")
    for messages in (first, [*first, turn("assistant", "Noise."), turn("user", "Sure?")]):
        replayed.clear()
        reply, logits = run(graphed, messages)
        assert replayed == [len(reply.prompt_token_ids) - reply.cached_tokens, *[1] * 7]
        assert np.abs(logits - run(qwen, messages)[1]).max() <= 1e-3
    assert 1 < replayed[0] <= 48  # taken token by token


def test_a_padded_batch_samples_what_each_request_does_alone(graphed, qwen, replayed):
    settings = {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "presence_penalty": 1, "ignore_eos": True}
    requests = [settings | {"seed": n, "max_tokens": 9 + n, "top_logprobs": 2} for n in range(7)]
    streams = [graphed.stream(f"Count to {n}", **request) for n, request in enumerate(requests)]
    for n, (stream, request) in enumerate(zip(streams, requests, strict=True)):
        reply, (expected, _) = list(stream)[-1].reply, Started(qwen, f"Count to {n}", **request).result()
        assert reply.token_ids == expected.token_ids
        assert [one.logprob for one in reply.logprobs] == pytest.approx(
            [e.logprob for e in expected.logprobs], abs=1e-3
        )
    assert {3, 5} & set(replayed)


@pytest.mark.parametrize(("family", "prompts"), [("qwen2_vl", 6), ("gemma3", 6), ("qwen3_5", 2)])
def test_prompts_join_running_replies_in_a_graph(start, tiny, family, prompts, monkeypatch):
    requests = [ask(f"{n}: go on. " * n) for n in range(1, prompts + 2)] + [ask(noise(60, 90), "Well?")]
    with start(tiny(family), max_batch_size=9, max_step_tokens=1024, num_blocks=256, deterministic=True) as engine:
        alone = [run(engine, messages, max_tokens=30)[1] for messages in requests]
        engine._loop.resize(256)  # which empties the caches
        graphs, mixes = with_graphs(engine)._loop.executor.worker.graphs, []

        def noting(batch, splice, forward=graphs.forward):
            if (hidden := forward(batch, splice)) is not None:
                mixes.append((count_decodes(batch), len(batch.extents) - count_decodes(batch)))
            if mixes[-1] == (2, 0) and len(started) == 2:  # on the engine's thread, so they arrive together
                started.extend(Started(engine, messages, max_tokens=30) for messages in requests[2:])
            return hidden

        monkeypatch.setattr(graphs, "forward", noting)
        with arriving_together(engine):
            started = [Started(engine, messages, max_tokens=30) for messages in requests[:2]]
        for one, expected in zip(started, alone, strict=True):
            assert np.array_equal(one.result()[1], expected)
    assert (2, prompts) in mixes


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_windows_and_two_way_pictures_in_padded_steps(start, tiny, family):
    with start(tiny(family), max_batch_size=2, num_blocks=64) as engine:
        assert_same(with_graphs(engine), Canonical(tiny(family)), ask("Look:", noise(60, 90), "Well?"), tokens=40)


def test_padding_reads_a_block_that_the_windows_smaller_pool_has_too(start, tiny):
    with start(tiny("gemma3"), max_batch_size=4, max_step_tokens=64, num_blocks=256) as engine:
        expected = [engine.chat(f"Count to {n}", max_tokens=5).token_ids for n in range(3)]
        engine._loop.resize(256)  # which empties the caches
        # A long prompt takes the low ids, and the prefix cache keeps them.
        filled = len(with_graphs(engine).chat("Some words. " * 150, max_tokens=1).prompt_token_ids)
        setup = engine._loop.executor.worker.setup
        assert filled > setup.window_blocks * setup.block_size
        with arriving_together(engine):
            streams = [engine.stream(f"Count to {n}", max_tokens=5, draft="off") for n in range(3)]
        assert [list(stream)[-1].reply.token_ids for stream in streams] == expected
