import random

import numpy as np
import pytest

from support.determinism import differing_requests, results_alone
from support.forks import forked_ranks  # noqa: F401
from support.workloads import mixed_requests
from vergence import SetupError


@pytest.mark.parametrize(
    ("family", "dtype", "ranks"),
    [("qwen2_vl", "float32", (1, 2, 3, 4)), ("smolvlm", "bfloat16", (1, 2, 4)), ("gpt2", "float32", (1, 2))],
)
@pytest.mark.slow
def test_equal_bits_whatever_the_batch_the_chunks_the_caches_and_the_ranks(start, tiny, family, dtype, ranks):
    chance = random.Random(family)
    requests = mixed_requests(6, chance, images=family != "gpt2", side=130, longest=20)
    # Short to start with and long in the end: these outgrow the cache together.
    requests += [(f"{n}", {"max_tokens": 44, "ignore_eos": True, "temperature": 1, "seed": n}) for n in range(9)]
    options = {"dtype": dtype, "deterministic": True, "max_pixels": None if family == "gpt2" else 5 * 64 * 64}
    with start(tiny(family), **options) as engine:
        expected = results_alone(engine, requests)
    preemptions = 0
    for tp in ranks:
        block_size = chance.choice([4, 8, 16])
        varied = {"block_size": block_size, "num_blocks": 320 // block_size, "max_step_tokens": chance.randrange(9, 90)}
        with start(tiny(family), tp=tp, max_batch_size=chance.randrange(10, 16), **options, **varied) as engine:
            assert differing_requests(engine, requests, expected, chance) == []
            preemptions += engine.stats().preemptions
    assert preemptions


@pytest.mark.slow
def test_pytorchs_kernels_give_equal_bits_too(start, tiny):
    chance = random.Random(1)
    requests = mixed_requests(5, chance, side=130, longest=20)
    options = {"device": "cpu", "attention": "sdpa", "deterministic": True}
    with start(tiny("qwen2_vl"), **options) as engine:
        expected = results_alone(engine, requests)
    with start(tiny("qwen2_vl"), tp=2, max_step_tokens=23, **options) as engine:
        assert differing_requests(engine, requests, expected, chance) == []


def test_the_comparison_notices_another_order_of_summation(start, tiny, monkeypatch):
    requests = mixed_requests(2, random.Random(0), longest=9)
    with start(tiny("qwen2_vl"), deterministic=True) as engine:
        expected = results_alone(engine, requests)
    monkeypatch.setattr("vergence.models.decoder.parts.K_SPLITS", 2)
    with start(tiny("qwen2_vl"), deterministic=True) as engine:
        assert differing_requests(engine, requests, expected, random.Random(0))
        for (_, logits), (_, expected_logits) in zip(results_alone(engine, requests), expected, strict=True):
            assert np.abs(logits - expected_logits).max() <= 1e-3


def test_it_computes_the_same_model(start, tiny, qwen):
    requests = mixed_requests(4, random.Random(3), longest=15)
    with start(tiny("qwen2_vl"), deterministic=True) as engine:
        for fixed, fast in zip(results_alone(engine, requests), results_alone(qwen, requests), strict=True):
            assert np.abs(fixed[1] - fast[1]).max() <= 1e-3


def test_more_ranks_than_k_splits_are_refused(start, tiny):
    with pytest.raises(SetupError, match=r"--deterministic.*--tp 4 or less"):
        start(tiny("qwen2_vl"), tp=5, deterministic=True)
