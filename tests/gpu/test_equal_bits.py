import random

import pytest

from support.determinism import differing_requests, results_alone
from support.workloads import mixed_requests

REQUESTS = mixed_requests(20, random.Random(0), side=500, longest=24)
# Short to start with and long in the end: these outgrow a small cache together.
REQUESTS += [(f"{n}", {"max_tokens": 200, "ignore_eos": True, "temperature": 0}) for n in range(10)]
CRAMPED = {"num_blocks": 100, "max_step_tokens": 333, "max_batch_size": 20}


@pytest.fixture(scope="module")
def expected(start_2b):
    with start_2b(deterministic=True) as engine:
        return results_alone(engine, REQUESTS)


@pytest.mark.parametrize("varied", [{}, CRAMPED, {"max_step_tokens": 45}], ids=["batched", "preempted", "chunked"])
def test_one_rank(start_2b, expected, varied):
    with start_2b(deterministic=True, **varied) as engine:
        assert differing_requests(engine, REQUESTS, expected, random.Random(1)) == []
        assert engine._loop.scheduler.totals["preemptions"] or varied is not CRAMPED


@pytest.mark.parametrize("tp", [2, 4])
def test_several_ranks(start_2b, expected, tp):
    with start_2b(deterministic=True, tp=tp, max_batch_size=4, max_step_tokens=700) as engine:
        assert differing_requests(engine, REQUESTS[:4], expected, random.Random(tp)) == []


def test_the_bits_differ_without_the_flag(start_2b):
    with start_2b() as engine:
        alone = results_alone(engine, REQUESTS)
    with start_2b(**CRAMPED) as engine:
        differing = differing_requests(engine, REQUESTS, alone, random.Random(1))
    print(f"{len(differing)} of {len(REQUESTS)} requests differ without the flag")
    assert differing
