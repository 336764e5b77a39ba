"""Schemas, tools, thinking, boxes, echo and the tokenizer over HTTP, on scripted and on random replies."""

import dataclasses
import json
import math
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

from support.requests import ask, data_url, noise
from support.servers import metric, script, serving
from support.tools import CALLS, TOOLS, WRITTEN
from vergence import Piece, Sampling, TokenLogprob
from vergence.drafts.costs import StepCosts
from vergence.structured.compiler import GrammarCompiler
from vergence_demo.api.formats import ChatFormat
from vergence_demo.api.schemas import ChatRequest

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
QUESTION = {"model": "tiny", "messages": ask("Hi")}
THINKING = {"reasoning_effort": "low"}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    asleep: bool


@pytest.fixture(scope="module")
def client(engine):
    with serving(engine, served_model_name="tiny") as client:
        yield client


def streamed(official, **request):
    with official.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        return stream.until_done().current_completion_snapshot


def chunks_of(response):
    *events, done = (line.removeprefix("data: ") for line in response.text.split("\n\n") if line)
    assert done == "[DONE]"
    return list(map(json.loads, events))


def test_each_choice_follows_the_schema_and_has_its_own_confidence(official, engine):
    request = QUESTION | {"response_format": Pet, "n": 3, "temperature": 1, "seed": 5}
    whole = official.chat.completions.parse(**request, extra_body={"confidence": True})
    expected = [engine.chat("Hi", schema=Pet, temperature=1, seed=5 + index) for index in range(3)]
    assert [choice.message.parsed for choice in whole.choices] == [reply.parsed for reply in expected]
    assert [choice.confidence for choice in whole.choices] == [pytest.approx(r.confidence, abs=1e-3) for r in expected]
    assert whole.choices[0].logprobs is None
    pieces = streamed(official, **request)
    assert [one.message.content for one in pieces.choices] == [one.message.content for one in whole.choices]
    assert "confidence" not in official.chat.completions.parse(**request).choices[0].to_dict()


def test_a_prediction_changes_no_token_and_is_counted(official, client, engine, monkeypatch):
    monkeypatch.setattr(StepCosts, "worth_checking", lambda self, requests, chances: len(chances))
    words, before = "a" * 16, metric(client, 'vergence_draft_tokens_total{fate="accepted"}')
    only_a = {"logit_bias": {str(*engine.tokenize("a", add_special_tokens=False)): 100}, "max_tokens": 16}
    request = QUESTION | only_a | {"seed": 1, "extra_body": {"draft": "prediction"}}
    parts = [{"type": "text", "text": "a" * 9}, {"type": "text", "text": "b" * 7}]
    for content, is_right in ((words, True), (parts, False)):
        reply = official.chat.completions.create(**request, prediction={"type": "content", "content": content})
        counts = reply.usage.completion_tokens_details
        assert reply.choices[0].message.content == words and counts.accepted_prediction_tokens > 5
        assert (counts.rejected_prediction_tokens == 0) == is_right
    assert metric(client, 'vergence_draft_tokens_total{fate="accepted"}') > before + 10
    refused = client.post(CHAT, json=QUESTION | {"prediction": {"type": "file"}})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "prediction")


def test_findings_come_with_a_choices_last_chunk(client):
    body = {"prompt": "Hi", "structured_outputs": {"json": Pet.model_json_schema()}, "confidence": True, "stream": True}
    for route in (CHAT, COMPLETIONS):
        *earlier, last = (chunk["choices"][0] for chunk in chunks_of(client.post(route, json=body)))
        assert set(last["confidence"]) == {"/kind", "/asleep"}
        assert not any("confidence" in choice for choice in earlier)


def test_a_regex_and_a_choice_bind_both_routes(client):
    (choice,) = client.post(CHAT, json=QUESTION | {"structured_outputs": {"choice": ["yes", "no"]}}).json()["choices"]
    assert choice["message"]["content"] in ("yes", "no")
    body = {"prompt": ["a", "b"], "structured_outputs": {"regex": r"\d{3}-[a-c]"}}
    texts = [choice["text"] for choice in client.post(COMPLETIONS, json=body).json()["choices"]]
    assert len(texts) == 2 and all(re.fullmatch(r"\d{3}-[a-c]", text) for text in texts)


def test_what_cannot_be_enforced_is_a_400_even_in_a_stream(official):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        official.chat.completions.create(**QUESTION, response_format=schema, stream=True)
    with pytest.raises(openai.BadRequestError, match="confidence"):
        official.chat.completions.create(**QUESTION, extra_body={"confidence": True}, stream=True)


def test_others_are_served_while_a_schema_compiles(client, monkeypatch):
    entered, may_go_on, checked = threading.Event(), threading.Event(), GrammarCompiler.checked

    def slowly(*arguments):
        entered.set()
        assert may_go_on.wait(30)
        return checked(*arguments)

    monkeypatch.setattr(GrammarCompiler, "checked", slowly)
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(client.post, CHAT, json=QUESTION | {"structured_outputs": {"choice": ["a"]}})
        assert entered.wait(30)
        assert client.post(CHAT, json=QUESTION | {"max_tokens": 1}).status_code == 200
        assert metric(client, 'vergence_requests{state="running"}') == 0
        may_go_on.set()
        assert slow.result().json()["choices"][0]["message"]["content"] == "a"


def test_thinking_and_parallel_calls_are_alike_streamed_and_whole(official, engine, monkeypatch):
    script(monkeypatch, engine, f"Hmm, 猫.</think>{WRITTEN['json']}")
    request = QUESTION | THINKING | {"tools": TOOLS, "n": 2}
    whole = official.chat.completions.create(**request)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    for reply in (whole, streamed(official, **request)):
        for choice in reply.choices:
            calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
            assert (choice.message.reasoning_content, calls, choice.finish_reason) == ("Hmm, 猫.", CALLS, "tool_calls")
            assert not choice.message.content
        assert len({call.id for choice in reply.choices for call in choice.message.tool_calls}) == 4
        assert 2 * len("Hmm, 猫.") < reply.usage.completion_tokens_details.reasoning_tokens < 50
    assert whole.choices[0].message.content is None


def test_a_streamed_message_goes_back_as_it_is_with_a_picture_for_a_result(official, engine, monkeypatch):
    prompts = script(monkeypatch, engine, WRITTEN["json"])
    message = streamed(official, **QUESTION, tools=TOOLS).choices[0].message
    contents = ["Noted.", ask(data_url(noise(56, 56)))[0]["content"]]
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": content}
        for call, content in zip(message.tool_calls, contents, strict=True)
    ]
    reply = official.chat.completions.create(model="tiny", messages=[*ask("Hi"), message, *results], tools=TOOLS)
    assert reply.usage.prompt_tokens_details.image_tokens == 4
    assert prompts[1].count("<tool_call>") == 2 and "<tool_response>Noted." in prompts[1]


def test_choices_begin_in_their_order_whichever_writes_first(engine):
    form = ChatFormat(ChatRequest(n=3, stream=True), "tiny", engine.tokenizer)
    form.take_prompts([engine.prepare("Hi")], Sampling())
    text = "".join(form.events(index, Piece(word)) for index, word in ((0, ""), (2, "c"), (0, "a")))
    choices = [json.loads(line.removeprefix("data: "))["choices"][0] for line in text.split("\n\n") if line]
    assert [(one["index"], "role" in one["delta"], one["delta"]["content"]) for one in choices] == [
        *((0, True, ""), (1, True, ""), (2, True, "c"), (0, False, "a"))
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_boxes_are_in_the_files_pixels_and_only_on_request(client, engine, monkeypatch, stream):
    def last_choice(**fields):
        body = {"messages": ask(data_url(noise(400, 100)), "Where?"), "stream": stream, **fields}
        response = client.post(CHAT, json=body)
        return (chunks_of(response)[-1] if stream else response.json())["choices"][0]

    script(monkeypatch, engine, '[{"bbox_2d": [250, 100, 500, 1000], "label": "cat"}]')
    assert last_choice(boxes=True)["boxes"] == [{"label": "cat", "image": 0, "box": [100, 10, 200, 100]}]
    assert "boxes" not in last_choice()


def test_the_new_sampling_fields_reach_the_engine(client, engine):
    def reply(**fields):
        return client.post(CHAT, json=QUESTION | fields).json()["choices"][0]["message"]["content"]

    (x,), end = engine.tokenize("x"), min(engine.tokenizer.stop_ids)
    assert reply(logit_bias={x: 100}, max_tokens=3) == "xxx"
    assert reply(logit_bias={x: 50, end: 100}, min_tokens=4) == "xxxx"
    assert reply(logit_bias={x: 100}, stop="xx", include_stop_str_in_output=True) == "xx"
    assert reply(temperature=5, min_p=1, max_tokens=6) == reply(temperature=0, max_tokens=6)


@pytest.mark.parametrize("stream", [False, True])
def test_a_continued_message_is_echoed_on_request(official, engine, monkeypatch, stream):
    prompts = script(monkeypatch, engine, " a time")
    request = {"model": "tiny", "messages": [*ask("Hi"), {"role": "assistant", "content": "Once upon"}]}
    for echo, text in ((False, " a time"), (True, "Once upon a time")):
        request["extra_body"] = {"continue_final_message": True, "echo": echo}
        reply = streamed(official, **request) if stream else official.chat.completions.create(**request)
        assert reply.choices[0].message.content == text
    assert prompts[0].endswith("assistant\nOnce upon")


def test_an_echoed_prompt_is_scored_as_it_was_generated(official, client):
    settings = {"model": "tiny", "logprobs": 2, "extra_body": {"ignore_eos": True, "return_token_ids": True}}
    (written,) = official.completions.create(prompt=[5, 6, 7], max_tokens=4, **settings).choices
    request = settings | {"prompt": [5, 6, 7, *written.token_ids], "echo": True}
    scored = official.completions.create(**request, max_tokens=0)
    ((choice,), usage) = scored.choices, scored.usage
    assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
    assert choice.logprobs.token_logprobs[3:] == pytest.approx(written.logprobs.token_logprobs, abs=1e-4)
    assert choice.text == client.post("/detokenize", json={"tokens": request["prompt"]}).json()["prompt"]
    assert (choice.finish_reason, choice.token_ids, usage.completion_tokens) == ("length", [], 0)

    (whole,) = official.completions.create(**request, max_tokens=3).choices
    chunks = [chunk.choices[0] for chunk in official.completions.create(**request, max_tokens=3, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == whole.text and whole.text.startswith(choice.text)
    assert [token for chunk in chunks for token in chunk.logprobs.tokens] == whole.logprobs.tokens
    assert len(whole.logprobs.tokens) == 10


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("stream", [False, True])
def test_prompt_logprobs_stand_where_vllm_has_them(client, route, stream):
    body = {"prompt": "Hello", "prompt_logprobs": 2, "max_tokens": 3, "return_token_ids": True, "stream": stream}
    response = client.post(route, json=body)
    reply = chunks_of(response)[0] if stream else response.json()
    first, *positions = (reply if route == CHAT else reply["choices"][0])["prompt_logprobs"]
    assert first is None
    for token, position in zip(reply["prompt_token_ids"][1:], positions, strict=True):
        ranked = {entry["rank"]: entry["logprob"] for entry in position.values()}
        assert ranked[1] >= ranked[2] and ranked[1] >= position[str(token)]["logprob"]
        assert sum(map(math.exp, ranked.values())) <= 1


def test_tokenize_gives_the_ids_that_a_request_would_have(client):
    text = "a 猫 <|im_end|>"
    for route, body in (
        (COMPLETIONS, {"prompt": text}),
        (CHAT, {"messages": ask(data_url(noise(56, 56)), text), "tools": TOOLS}),
    ):
        used = client.post(route, json=body | {"max_tokens": 1, "return_token_ids": True}).json()["prompt_token_ids"]
        counted = client.post("/tokenize", json=body).json()
        assert counted == {"count": len(used), "max_model_len": 4096, "tokens": used, "token_strs": None}
        assert text in client.post("/detokenize", json={"tokens": used}).json()["prompt"]
    assert client.post("/tokenize", json={"prompt": "ab", "return_token_strs": True}).json()["token_strs"] == ["a", "b"]
    assert client.post("/tokenize", json={"prompt": "a" * 5000}).json()["count"] == 5000
    assert metric(client, 'vergence_host_memory_bytes{state="used"}') == 0


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("/tokenize", {}, 400, "messages or prompt"),
        ("/tokenize", {"prompt": "a", "tools": TOOLS}, 400, "tools: It goes with messages"),
        ("/tokenize", {"prompt": "a", "model": "gpt-4"}, 404, "runs 'tiny'"),
        ("/tokenize", {"prompt": "a" * 70_000}, 413, "characters"),
        ("/detokenize", {"tokens": [1, 10**30]}, 400, "between 0 and 319"),
        ("/detokenize", {"tokens": ["1"] * 9}, 400, "tokens.0"),
        (COMPLETIONS, {"prompt": 7}, 400, "prompt must be"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 0}, 400, "max_tokens"),
        (CHAT, {"messages": [7], "echo": True}, 400, "messages[0]"),
    ],
)
def test_a_mistake_is_named(client, route, body, status, cause):
    response = client.post(route, json=body)
    assert response.status_code == status and cause in response.json()["error"]["message"]


def test_the_likeliest_tokens_are_kept_packed_and_read_as_a_list(engine):
    (entry,) = engine.chat("Hello", max_tokens=1, logprobs=True, top_logprobs=3).logprobs
    assert isinstance(entry._pairs, bytes) and entry.top[0] == (entry.token_id, entry.logprob)
    assert TokenLogprob(**dataclasses.asdict(entry)) == entry == pickle.loads(pickle.dumps(entry))
    assert len(json.loads(json.dumps(entry.top))) == 3
