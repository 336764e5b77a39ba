import asyncio
import gc
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from support.forks import forked_ranks  # noqa: F401
from support.requests import Started, arriving_together, ask, assert_no_block_lost, eventually, noise, run, turn
from support.workloads import mixed_requests
from vergence import EngineError, Overloaded


@pytest.fixture(scope="module")
def cramped(start, tiny):
    with start(tiny("qwen2_vl"), num_blocks=48, block_size=8, max_step_tokens=37, max_batch_size=12) as engine:
        yield engine


def test_sixteen_requests_under_preemption_give_what_they_give_alone(qwen, cramped):
    requests = mixed_requests(16, random.Random(0))
    alone = [run(qwen, messages, **settings) for messages, settings in requests]
    with arriving_together(cramped):
        together = [Started(cramped, messages, **settings) for messages, settings in requests]
    for (expected, expected_logits), started in zip(alone, together, strict=True):
        reply, logits = started.result()
        assert reply.token_ids == expected.token_ids
        assert np.abs(logits - expected_logits).max() <= 1e-3
    assert cramped.stats().preemptions > 0
    assert_no_block_lost(cramped)


def test_cancelling_at_any_point_frees_the_blocks_and_spares_the_others(qwen, cramped):
    def client(index, messages, settings):
        with cramped.stream(messages, **settings) as stream:
            if index % 3 == 0:
                return [token for piece in stream for token in piece.token_ids]
            for _ in range(index % 5):
                next(stream, None)

    requests = mixed_requests(24, random.Random(1))
    with ThreadPoolExecutor(24) as clients:
        results = list(clients.map(client, range(24), *zip(*requests, strict=True)))
    for (messages, settings), tokens in list(zip(requests, results, strict=True))[::3]:
        assert tokens == qwen.chat(messages, **settings).token_ids
    assert_no_block_lost(cramped)


def test_a_closed_stream_ends_with_what_it_had(qwen):
    stream = qwen.stream("Go on.", ignore_eos=True)
    first = next(stream)
    stream.close()
    reply = list(stream)[-1].reply
    assert reply.finish_reason == "cancelled"
    assert reply.token_ids[0] == first.token_ids[0]


def test_a_dropped_stream_is_cancelled(qwen):
    replies = []
    qwen.observe(replies.append)
    next(qwen.stream("Go on.", ignore_eos=True))
    gc.collect()
    assert eventually(lambda: replies)[-1].finish_reason == "cancelled"
    assert_no_block_lost(qwen)


def test_a_stream_can_be_awaited(qwen):
    async def read():
        return [piece async for piece in qwen.stream("Hello", max_tokens=20, ignore_eos=True)]

    assert (
        "".join(piece.text for piece in asyncio.run(read())) == qwen.chat("Hello", max_tokens=20, ignore_eos=True).text
    )


def test_a_follow_up_pays_for_neither_its_image_nor_its_history(start, tiny, qwen):
    first = ask(noise(200, 200, 41), "What is this?")
    second = [*first, turn("assistant", "Noise."), turn("user", "Sure?")]
    reply, _ = run(qwen, first)
    encoded = qwen.stats().encoded_views
    follow_up, logits = run(qwen, second)
    assert follow_up.cached_tokens >= len(reply.prompt_token_ids) - 16
    run(qwen, ask("Other words first.", noise(200, 200, 41)))
    assert qwen.stats().encoded_views == encoded
    with start(tiny("qwen2_vl")) as cold:
        assert np.abs(logits - run(cold, second)[1]).max() <= 1e-3


@pytest.mark.slow
def test_a_cache_key_covers_the_picture_and_its_limits(start, tiny, qwen):
    cases = [(noise(112, 112, 50), None), (noise(112, 112, 51), None), (noise(112, 112, 50), 56 * 56)]
    cases += [(noise(112, 56).point(lambda _: 9), None), (noise(56, 112).point(lambda _: 9), None)]  # equal bytes
    warm = [run(qwen, ask(picture, "The same long words each time."), max_pixels=most)[1] for picture, most in cases]
    for (picture, most), logits in zip(cases, warm, strict=True):
        with start(tiny("qwen2_vl")) as cold:
            expected = run(cold, ask(picture, "The same long words each time."), max_pixels=most)[1]
        assert np.abs(logits - expected).max() <= 1e-3
        assert sum(np.abs(logits - other).max() <= 1e-3 for other in warm) == 1


def test_a_full_queue_refuses_and_closing_ends_open_requests(start, tiny):
    engine = start(tiny("qwen2_vl"), max_batch_size=1, max_queue=1)
    streams = [engine.stream("Go on.", ignore_eos=True) for _ in range(2)]
    with pytest.raises(Overloaded, match="queue is full"):
        engine.stream("One more.")
    engine.close()
    for attempt in (lambda: list(streams[1]), lambda: engine.chat("Anyone?")):
        with pytest.raises(EngineError, match="closed"):
            attempt()


@pytest.fixture(scope="module", params=[1, 2])
def slicing(start, tiny, request):
    with start(tiny("qwen2_5_vl"), tp=request.param) as engine:
        yield engine


def in_slices(engine, tokens=64):
    """By default, a 256-token view then takes 16."""
    engine._loop.scheduler.encoder_cache.slice_tokens = tokens
    engine._loop.scheduler.capacity = replace(engine._loop.scheduler.capacity, slice_tokens=tokens)


def test_replies_flow_while_a_large_view_is_encoded_and_its_answer_is_the_same(slicing, monkeypatch):
    messages = ask(noise(60, 60, 80), noise(448, 448, 81), noise(448, 448, 82), noise(60, 60, 83), "?")
    in_slices(slicing, 256)
    _, expected = run(slicing, messages)
    loop, steps = slicing._loop, []
    in_slices(slicing)
    loop.resize(loop.scheduler.capacity.most_blocks)  # empties the caches
    launch = loop.executor.launch
    monkeypatch.setattr(loop.executor, "launch", lambda step: (steps.append(step), launch(step)))
    with slicing.stream("Go on.", ignore_eos=True) as bystander:
        next(bystander)
        _, logits = run(slicing, messages)
    assert np.abs(logits - expected).max() <= 1e-4
    slices = [step for step in steps if 0 < step.encoder.slice_until < 1]
    assert len(slices) == 30
    assert all(len(step.batch.sampled_rows) for step in slices)
    assert_no_block_lost(slicing)


def test_a_view_that_is_left_half_encoded_is_never_read(slicing, monkeypatch):
    first, second = (ask(noise(448, 448, seed), "?") for seed in (84, 85))
    in_slices(slicing, 256)
    expected = [run(slicing, messages)[1] for messages in (first, second)]
    loop, launch = slicing._loop, slicing._loop.executor.launch
    in_slices(slicing)

    def cancel_halfway(step):
        if step.encoder.slice_until == 0.5:
            loop.cancel(loop.scheduler.running[0])
        launch(step)

    for order in ([0, 1], [1, 0]):  # it is taken up again, or it gives way and starts anew
        loop.resize(loop.scheduler.capacity.most_blocks)
        with monkeypatch.context() as patch:
            patch.setattr(loop.executor, "launch", cancel_halfway)
            assert slicing.chat(first).finish_reason == "cancelled"
        for index in order:
            assert np.abs(run(slicing, (first, second)[index])[1] - expected[index]).max() <= 1e-4
