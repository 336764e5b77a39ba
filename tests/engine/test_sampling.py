from collections import Counter

import pytest
import torch

from support.requests import run
from support.tiny import edit_json
from vergence import RequestError


def test_presence_and_frequency_penalties_count_the_reply_alone(qwen):
    reply, logits = run(qwen, "aaaa bbbb", max_tokens=80, presence_penalty=0.3, frequency_penalty=0.2)
    for index, row in enumerate(logits):
        for token, count in Counter(reply.token_ids[:index]).items():
            row[token] -= 0.3 + 0.2 * count
        assert row.argmax() == reply.token_ids[index]
    assert reply.token_ids != run(qwen, "aaaa bbbb", max_tokens=80)[0].token_ids


def test_logprobs_are_those_of_the_raw_logits(qwen):
    reply, logits = run(qwen, "Hello", temperature=1.4, top_k=9, repetition_penalty=2, seed=1, top_logprobs=4)
    for entry, token, row in zip(
        reply.logprobs, reply.token_ids, torch.tensor(logits).double().log_softmax(-1), strict=True
    ):
        assert (entry.token_id, entry.logprob) == (token, pytest.approx(row[token].item(), abs=1e-5))
        assert [token for token, _ in entry.top] == row.topk(4).indices.tolist()
        assert [logprob for _, logprob in entry.top] == pytest.approx(row.topk(4).values.tolist(), abs=1e-5)


def test_a_seed_repeats_and_no_seed_does_not(qwen):
    replies = [
        run(qwen, "Hello", temperature=1, seed=seed, max_tokens=16)[0].token_ids for seed in (5, 5, 6, None, None)
    ]
    assert replies[0] == replies[1]
    assert len(set(map(tuple, replies))) == 4


def test_unset_settings_come_from_the_generation_config(start, tiny_copy, qwen):
    folder, settings = tiny_copy("qwen2_vl"), {"temperature": 0.8, "top_k": 7, "repetition_penalty": 1.2}
    edit_json(folder / "generation_config.json", do_sample=True, max_new_tokens=9, **settings)
    with start(folder) as engine:
        assert engine.chat("Hi", seed=3).token_ids == qwen.chat("Hi", seed=3, max_tokens=9, **settings).token_ids


@pytest.mark.parametrize(
    "setting",
    [
        *({"temperature": value} for value in (-1, float("nan"), float("inf"), "hot", True)),
        *({"top_p": 1.5}, {"top_k": 1.5}, {"max_tokens": 0}, {"repetition_penalty": 0}, {"top_logprobs": 21}),
        *({"stop": [""]}, {"stop": [1]}, {"stop_token_ids": [10**6]}, {"seed": 2**70}, {"num_beams": 4}),
        *({"max_pixels": -1}, {"min_pixels": "many"}),
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(qwen, setting):
    with pytest.raises(RequestError, match=next(iter(setting))):
        qwen.stream("Hello", **setting)
