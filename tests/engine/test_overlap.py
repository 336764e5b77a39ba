"""On a GPU, a step is planned before the tokens of the one before it are known. Here a CPU is made to do the same."""

import random

import pytest

from support.determinism import differing_requests, results_alone
from support.executors import Late
from support.forks import forked_ranks  # noqa: F401
from support.requests import Started, assert_no_block_lost, run
from support.schemas import random_schema
from support.workloads import mixed_requests

pytestmark = pytest.mark.slow
CRAMPED = {"num_blocks": 40, "block_size": 8, "max_step_tokens": 41, "max_batch_size": 8}


@pytest.fixture(scope="module")
def plain(start, tiny):
    with start(tiny("qwen2_vl"), deterministic=True) as engine:
        yield engine


@pytest.fixture(scope="module", params=[(1, 0), (1, 0.5), (2, 0)], ids=["never ready", "half ready", "two ranks"])
def overlapping(start, tiny, request):
    tp, readiness = request.param
    with start(tiny("qwen2_vl"), deterministic=True, tp=tp, **CRAMPED) as engine:
        engine._loop.executor = Late(engine._loop.executor, readiness)
        yield engine


@pytest.fixture(autouse=True)
def steps_overlap_and_blocks_return(overlapping):
    before = overlapping._loop.executor.overlapped
    yield
    assert overlapping._loop.executor.overlapped > before + 5
    assert_no_block_lost(overlapping)


def test_the_bits_are_the_same_under_preemption_sampling_and_penalties(plain, overlapping):
    chance = random.Random(0)
    requests = mixed_requests(6, chance, side=130, longest=30)
    settings = {"max_tokens": 70, "ignore_eos": True, "temperature": 1, "frequency_penalty": 0.5}
    requests += [(f"{n}", settings | {"seed": n}) for n in range(5)]
    assert differing_requests(overlapping, requests, results_alone(plain, requests), chance) == []
    assert overlapping.stats().preemptions


def test_a_token_that_was_computed_after_the_stop_reaches_nobody(plain, overlapping):
    """Its request slot and its blocks go to the next request while that step still writes to them."""
    requests = []
    for n in range(20):
        settings = {"temperature": 1, "seed": n, "repetition_penalty": 1.5, "max_tokens": 24}
        stop = run(plain, f"Question {n}", **settings)[0].token_ids[n]
        requests.append((f"Question {n}", settings | {"stop_token_ids": [stop]}))
    expected = results_alone(plain, requests)
    assert {reply.finish_reason for reply, _ in expected} == {"stop"}
    assert differing_requests(overlapping, requests, expected, random.Random(1)) == []


def test_masks_follow_the_tokens_while_the_next_step_is_planned(plain, overlapping):
    chance = random.Random(2)
    asked = [{"schema": random_schema(chance), "min_tokens": 3 * (n % 2)} if n % 4 else {} for n in range(12)]
    asked = [one | {"temperature": 1, "seed": n, "max_tokens": 70, "logprobs": True} for n, one in enumerate(asked)]
    streams = [overlapping.stream(f"Question {n}", **one) for n, one in enumerate(asked)]
    for n, (stream, one) in enumerate(zip(streams, asked, strict=True)):
        reply, expected = list(stream)[-1].reply, plain.chat(f"Question {n}", **one)
        assert (reply.logprobs, reply.confidence) == (expected.logprobs, expected.confidence)


def test_cancelling_with_a_step_in_flight_spares_the_others(plain, overlapping):
    bystander = Started(overlapping, "Go on.", max_tokens=60)
    for n in range(12):
        with overlapping.stream(f"Leave after {n}", ignore_eos=True, presence_penalty=1) as stream:
            for _ in range(n % 4):
                next(stream)
    assert bystander.result()[1].tobytes() == run(plain, "Go on.", max_tokens=60)[1].tobytes()
