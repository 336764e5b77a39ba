import asyncio
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.requests import Started, ask, assert_no_block_lost, eventually, noise, run, turn
from support.workloads import mixed_requests
from vergence import EngineError, Overloaded


@pytest.fixture(scope="module")
def cramped(start, tiny):
    with start(tiny("qwen2_vl"), num_blocks=48, block_size=8, max_step_tokens=37, max_batch_size=12) as engine:
        yield engine


def test_sixteen_requests_under_preemption_give_what_they_give_alone(qwen, cramped):
    requests = mixed_requests(16, random.Random(0))
    alone = [run(qwen, messages, **settings) for messages, settings in requests]
    together = [Started(cramped, messages, **settings) for messages, settings in requests]
    for (expected, expected_logits), started in zip(alone, together, strict=True):
        reply, logits = started.result()
        assert reply.token_ids == expected.token_ids
        assert np.abs(logits - expected_logits).max() <= 1e-3
    assert cramped._core.loop.scheduler.totals["preemptions"] > 0
    assert_no_block_lost(cramped._core)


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
    assert_no_block_lost(cramped._core)


def test_a_closed_stream_ends_with_what_it_had(qwen):
    stream = qwen.stream("Go on.", ignore_eos=True)
    first = next(stream)
    stream.close()
    reply = list(stream)[-1].reply
    assert reply.finish_reason == "cancelled"
    assert reply.token_ids[0] == first.token_ids[0]


def test_a_dropped_stream_is_cancelled(qwen):
    replies = []
    qwen._core.loop.observers.append(replies.append)
    next(qwen.stream("Go on.", ignore_eos=True))
    gc.collect()
    assert eventually(lambda: replies)[-1].finish_reason == "cancelled"
    assert_no_block_lost(qwen._core)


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
    encoded = qwen._core.loop.scheduler.totals["encoded_views"]
    follow_up, logits = run(qwen, second)
    assert follow_up.cached_tokens >= len(reply.prompt_token_ids) - 16
    run(qwen, ask("Other words first.", noise(200, 200, 41)))
    assert qwen._core.loop.scheduler.totals["encoded_views"] == encoded
    with start(tiny("qwen2_vl")) as cold:
        assert np.abs(logits - run(cold, second)[1]).max() <= 1e-3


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
