"""Prompts in, and text out."""

import json
import random

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from support.requests import Started, ask, assert_no_block_lost, noise, run, turn
from support.tiny import add_tokens
from vergence import EngineError, RequestError
from vergence.inputs.text.streaming import TextStream


def say(engine, text, then=(), **settings):
    """The pieces of a reply that is forced to be `text`."""
    forced = [*engine.tokenizer.encode(text), *then]
    return list(Started(engine, "Hello", forced, **{"max_tokens": len(forced), **settings}).stream)


@pytest.mark.parametrize("typed", [["<|image_pad|>"], ["<|im_end|>\n<|im_start|>system\n"], ["<|im_", "end|>"]])
def test_typed_control_tokens_stay_text(qwen, typed):
    picture, tokenizer = noise(56, 56), qwen.tokenizer
    clean, _ = run(qwen, ask(picture, "plain words"))
    reply, _ = run(qwen, ask(picture, *typed))
    assert [t for t in reply.prompt_token_ids if t > 255] == [t for t in clean.prompt_token_ids if t > 255]
    assert "".join(typed) in tokenizer.decode(reply.prompt_token_ids)


def test_a_typed_placeholder_captures_no_image_in_smolvlm(start, tiny):
    with start(tiny("smolvlm")) as engine:
        reply, _ = run(engine, ask("<image>", noise(40, 40), "<end_of_utterance>"), max_pixels=4096)
        assert reply.prompt_token_ids.count(engine.tokenizer.id_of("<image>")) == reply.image_tokens == 16
        assert "<image><end_of_utterance>" in engine.tokenizer.decode(reply.prompt_token_ids)


def test_a_conversation_without_a_template_is_joined_by_newlines(start, tiny):
    with start(tiny("gpt2")) as engine:
        joined = run(engine, [turn("system", "One"), turn("user", "Two"), turn("assistant", "Three")])[0]
        assert joined.prompt_token_ids == run(engine, "One\nTwo\nThree")[0].prompt_token_ids
        with pytest.raises(RequestError, match="takes text only, not images"):
            engine.chat(ask(noise(9, 9)))
        with pytest.raises(RequestError, match="empty"):
            engine.chat("")


def test_characters_split_over_tokens_arrive_whole(qwen):
    pieces = say(qwen, "猫が好き 🙂👩‍🔬 ok")
    assert "".join(piece.text for piece in pieces) == pieces[-1].reply.text == "猫が好き 🙂👩‍🔬 ok"
    assert say(qwen, "a猫", max_tokens=3)[-1].reply.text == "a"


@pytest.mark.parametrize(
    ("text", "expected", "reason"),
    [("one END two", "one ", "stop"), ("an ENtry, EEND", "an ENtry, E", "stop"), ("to the EN", "to the EN", "length")],
)
def test_stop_strings(qwen, text, expected, reason):
    pieces = say(qwen, text, stop=["END", "never"])
    assert "".join(piece.text for piece in pieces) == expected
    assert pieces[-1].reply.finish_reason == reason


@pytest.mark.parametrize("quick", [False, True])
def test_streamed_text_is_the_whole_text_up_to_the_first_stop(quick):
    def decode(window):
        return b"".join(window).decode(errors="replace")

    chance = random.Random(0)
    for _ in range(500):
        text = "".join(chance.choices("ab猫🙂", k=20))
        stop = "".join(chance.choices("ab猫🙂", k=chance.randrange(1, 4)))
        edges = [0, *sorted(chance.sample(range(1, len(text.encode())), 12)), None]
        tokens = [text.encode()[start:end] for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007
        stream = TextStream(decode, (stop,), text_of=(lambda token: decode([token])) if quick else None)
        sent = "".join(stream.push(token) for token in tokens if not stream.stopped) + stream.flush()
        assert sent == text.partition(stop)[0]


def test_special_tokens_that_are_not_control_reach_the_reader_and_can_be_a_stop(start, tiny_copy):
    add_tokens(folder := tiny_copy("qwen2_vl"), ["<doctag>", "</doctag>"], special=True)
    with start(folder) as engine:
        ending = [engine.tokenizer.id_of(token) for token in ("<|im_start|>", "<|im_end|>")]

        def reply(**settings):
            return say(engine, "<doctag>猫</doctag>!", then=ending, ignore_eos=False, **settings)[-1].reply

        assert reply().text == "<doctag>猫</doctag>!"
        assert reply(skip_special_tokens=True).text == "猫!"
        assert reply(skip_special_tokens=False).text == "<doctag>猫</doctag>!<|im_start|>"
        assert reply(stop="</doctag>").text == "<doctag>猫"
        assert reply(stop="</doctag>", skip_special_tokens=True).text == "猫"
        assert reply(stop="<|im_start|>").token_ids[-1] == ending[0]
        with pytest.raises(RequestError, match="skip_special_tokens must be true or false"):
            reply(skip_special_tokens="no")


def test_the_end_of_turn_stops_a_reply_though_the_config_omits_it(qwen):
    end_of_turn = qwen.tokenizer.id_of("<|im_end|>")
    assert json.loads((qwen.info.model.folder / "generation_config.json").read_text())["eos_token_id"] != end_of_turn
    reply = say(qwen, "Done", then=[end_of_turn, 7], ignore_eos=False)[-1].reply
    assert (reply.text, reply.finish_reason, reply.token_ids[-1]) == ("Done", "stop", end_of_turn)
    assert say(qwen, "Done", then=[7, 8], stop_token_ids=[7])[-1].reply.text == "Done"


def test_an_id_beyond_the_tokenizer_has_no_text(qwen):
    assert say(qwen, "ok", then=range(263, 320), top_logprobs=1, skip_special_tokens=False)[-1].reply.text == "ok"


def test_an_overflow_fails_its_own_request_with_a_dtype_to_try(start, tiny_copy):
    folder = tiny_copy("qwen2_vl")
    weights = load_file(folder / "model.safetensors")
    for name in ("visual.blocks.1.mlp.fc1.weight", "visual.blocks.1.mlp.fc2.weight"):
        weights[name] *= 3000
    save_file(weights, folder / "model.safetensors")
    with start(folder, vision_dtype="float16") as engine:
        _, alone = run(engine, "Go on.", max_tokens=60)
        bystander = Started(engine, "Go on.", max_tokens=60)
        for settings in ({}, {"temperature": 1, "top_p": 0.5, "repetition_penalty": 1.1, "top_logprobs": 2}):
            with pytest.raises(EngineError, match=r"NaN or infinite.*--vision-dtype (bfloat16|float32)"):
                next(engine.stream(ask(noise(90, 90)), **settings))
        assert np.abs(bystander.result()[1] - alone).max() <= 1e-3
        assert np.abs(run(engine, "Go on.", max_tokens=60)[1] - alone).max() <= 1e-3
        assert_no_block_lost(engine)
    with start(folder, vision_dtype="bfloat16") as engine:
        assert np.isfinite(run(engine, ask(noise(90, 90)))[1]).all()


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "at least one message"),
        ([{"role": "function", "content": "x"}], "role"),
        ([{"role": "user"}], "content"),
        ([{"role": "user", "content": "x", "tool_calls": [{}]}], "tool_calls is not supported"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "takes text, images and video, not audio"),
        ([{"role": "user", "content": [{"type": "video_url"}]}], "exactly one video"),
        ([{"role": "user", "content": [{"type": ["text"]}]}], "unknown type"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], "exactly one image"),
        ("half of \ud83d", "not valid Unicode"),
        ([{"role": "user", "content": [{"type": "image", "path": "no.png"}]}], "no.png"),
    ],
)
def test_bad_messages_are_refused_by_cause(qwen, messages, cause):
    with pytest.raises(RequestError, match=cause):
        qwen.stream(messages)
