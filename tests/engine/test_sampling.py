from collections import Counter

import pytest
import torch

from support.requests import ask, noise, run
from support.tiny import edit_json
from vergence import Probe, RequestError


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


def test_min_p_keeps_the_tokens_that_are_near_the_likeliest(qwen):
    def least_share(**settings):
        reply, logits = run(qwen, "Hello", temperature=2, seed=1, max_tokens=60, **settings)
        chances = (torch.tensor(logits).double() / 2).softmax(-1)
        return (chances[range(60), reply.token_ids] / chances.max(-1).values).min()

    assert least_share() < 0.6 <= least_share(min_p=0.6) < 0.8


def test_a_bias_is_added_to_its_tokens_logit_for_one_request(qwen):
    bias = {token: (token % 7 - 3) / 2 for token in range(200)}
    reply, logits = run(qwen, "Hello", logit_bias={str(token): value for token, value in bias.items()}, max_tokens=20)
    logits[:, :200] += list(bias.values())
    assert reply.token_ids == logits.argmax(1).tolist()
    reply, logits = run(qwen, "Hello", logit_bias={0: 0}, max_tokens=20)  # in the slot that had the others
    assert reply.token_ids == logits.argmax(1).tolist()


def test_no_stop_counts_before_min_tokens(qwen):
    (a,), end = qwen.tokenizer.encode("a"), min(qwen.tokenizer.stop_ids)
    assert qwen.chat("Hi", logit_bias={end: 100, a: 60}, min_tokens=5).token_ids == [a] * 5 + [end]
    assert qwen.chat("Hi", logit_bias={a: 100}, stop="aa", min_tokens=3).text == "aaa"
    assert qwen.chat("Hi", logit_bias={a: 100}, stop="aa", include_stop_str_in_output=True).text == "aa"


def test_prompt_logprobs_are_those_of_a_reply_with_the_same_tokens(start, tiny):
    with start(tiny("qwen2_vl"), max_step_tokens=32, max_batch_size=4) as engine:  # several chunks, each in slices
        ids = engine.tokenize("A prompt that is longer than two steps of this engine, and than several blocks.")
        sampling = engine.sampling({"max_tokens": len(ids) - 1, "top_logprobs": 3, "ignore_eos": True})
        expected = list(engine.submit(engine.prepare_completion(ids[:1]), sampling, Probe(ids[1:])))[-1].reply.logprobs
        prompt, sampling = engine.prepare_completion(ids), engine.sampling({"max_tokens": 2, "prompt_logprobs": 3})
        for first, *_, end in [engine.submit(prompt, sampling) for _ in range(2)]:
            none, *scores = end.reply.prompt_logprobs
            assert none is None and first.prompt_logprobs == end.reply.prompt_logprobs
            assert [one.token_id for one in scores] == ids[1:]
            assert [one.logprob for one in scores] == pytest.approx([one.logprob for one in expected], abs=1e-4)
            assert [dict(one.top) for one in scores] == [pytest.approx(dict(one.top), abs=1e-4) for one in expected]
        plain = engine.chat(messages := ask(noise(56, 56), "What?"), max_tokens=4)
        reply = engine.chat(messages, max_tokens=4, prompt_logprobs=0)
        assert (reply.prompt_logprobs.count(None), reply.token_ids) == (1 + reply.image_tokens, plain.token_ids)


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
        *({"max_pixels": -1}, {"min_pixels": "many"}, {"min_p": 2}, {"prompt_logprobs": True}, {"confidence": 1}),
        *({"logit_bias": bias} for bias in ({"a": 1}, {10**6: 1}, {-1: 1}, {1: 101}, {1: float("nan")}, [1])),
        {"min_tokens": 5, "max_tokens": 4},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(qwen, setting):
    with pytest.raises(RequestError, match=next(iter(setting))):
        qwen.stream("Hello", **setting)
