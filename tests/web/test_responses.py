"""The Responses route gives what the same chat completion gives, in the types of OpenAI's client."""

import json
import re

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support.requests import ask, data_url, noise
from support.servers import script, serving
from support.tools import CALLS, TOOLS, WRITTEN
from vergence.worker.encoder import Encoder

ROUTE = "/v1/responses"
FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
PICTURE = data_url(noise(56, 56))
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def client(engine):
    with serving(engine, served_model_name="tiny") as client:
        yield client


def events_of(client, **request):
    """Each is checked against OpenAI's type for it."""
    found = re.findall(r"event: (.*)\ndata: (.*)\n\n", client.post(ROUTE, json=request | {"stream": True}).text)
    events = [EVENT.validate_json(data) for _, data in found]
    assert [(event.type, event.sequence_number) for event in events] == [(one[0], at) for at, one in enumerate(found)]
    return events


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


def test_it_is_the_same_request_as_a_chat_completion(official):
    messages = [{"role": "system", "content": "Be brief."}, *ask(PICTURE, "What?")]
    chat = official.chat.completions.create(model="tiny", messages=messages, max_tokens=9, top_logprobs=2)
    content = [{"type": "input_image", "image_url": PICTURE, "detail": "auto"}, {"type": "input_text", "text": "What?"}]
    response = official.responses.create(
        model="tiny",
        instructions="Be brief.",
        input=[{"role": "user", "content": content}],
        max_output_tokens=9,
        top_logprobs=2,
        include=["message.output_text.logprobs", "reasoning.encrypted_content"],
        metadata={"job": "7"},
        store=True,
    )
    Response.model_validate(response.to_dict())
    assert response.output_text == chat.choices[0].message.content
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 9)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.metadata, response.store) == ({"job": "7"}, False)
    expected = [entry.logprob for entry in chat.choices[0].logprobs.content]
    assert [entry.logprob for entry in response.output[0].content[0].logprobs] == pytest.approx(expected, abs=1e-4)


def test_a_stream_builds_the_items_of_the_whole_response(official, client, engine, monkeypatch):
    script(monkeypatch, engine, f"Hmm.</think>One 猫.\n{WRITTEN['json']}")
    request = {"model": "tiny", "input": "Hi", "tools": FUNCTIONS, "reasoning": {"effort": "low", "summary": "auto"}}
    whole, events = official.responses.create(**request), events_of(client, **request)
    thought, message, *calls = whole.output
    assert (thought.content[0].text, message.content[0].text.strip()) == ("Hmm.", "One 猫.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert without_ids(events[-1].response) == without_ids(whole)
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    written = [
        "".join(event.delta for event in events if event.type.endswith(".delta") and event.output_index == index)
        for index in range(4)
    ]
    assert written == ["Hmm.", whole.output_text, *(call.arguments for call in calls)]
    with official.responses.stream(**request) as stream:
        assert stream.get_final_response().output_text == whole.output_text


def test_its_output_goes_back_as_one_assistant_turn(official, engine, monkeypatch):
    prompts = script(monkeypatch, engine, f"Hmm.</think>Wait.{WRITTEN['json']}")
    request = {"model": "tiny", "tools": FUNCTIONS, "reasoning": {"effort": "low"}}
    output = official.responses.parse(input="Hi", **request).output
    results = list(zip(output[2:], ("Noted.", [{"type": "input_image", "image_url": PICTURE}]), strict=True))
    items = [{"type": "function_call_output", "call_id": call.call_id, "output": given} for call, given in results]
    official.responses.create(input=[{"role": "user", "content": "Hi"}, *output, *items], **request)

    request = {"model": "tiny", "tools": TOOLS, "reasoning_effort": "low"}
    message = official.chat.completions.create(messages=ask("Hi"), **request).choices[0].message
    contents = ("Noted.", ask(PICTURE)[0]["content"])
    results = [{"role": "tool", "tool_call_id": "any", "content": content} for content in contents]
    official.chat.completions.create(messages=[*ask("Hi"), message, *results], **request)
    assert prompts[1] == prompts[3] and prompts[1].count("<|image_pad|>") == 4


def test_an_empty_reply_is_an_empty_message(official, engine, monkeypatch):
    script(monkeypatch, engine, "")
    with official.responses.stream(model="tiny", input="Hi") as stream:
        assert [item.content[0].text for item in stream.get_final_response().output] == [""]


def test_a_failure_ends_the_stream_in_both_of_openais_ways(official, client, monkeypatch):
    rows = Encoder.rows
    monkeypatch.setattr(Encoder, "rows", lambda *arguments: rows(*arguments) * float("nan"))
    given = [{"role": "user", "content": [{"type": "input_image", "image_url": data_url(noise(40, 40, 98))}]}]
    *_, error, failed = events_of(client, input=given)
    assert (error.type, failed.response.status) == ("error", "failed") and "NaN" in failed.response.error.message
    with pytest.raises(openai.APIError, match="NaN"):
        list(official.responses.create(model="tiny", input=given, stream=True))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (
            {"previous_response_id": "r", "conversation": "c"},
            ["previous_response_id", "conversation", "stores nothing"],
        ),
        ({"background": True, "truncation": "auto", "n": 2}, ["background", "truncation", " n "]),
        ({"input": [{"id": "msg_1"}], "tools": [{"type": "web_search"}]}, ["item_reference", "'web_search'"]),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]}, ["content[0].file_id"]),
        ({"input": [{"role": "user", "content": "a", "odd": 1}], "instructions": "b"}, ["input[0].odd"]),
        ({"input": [7, {"type": "reasoning", "content": 7}, {"type": ["x"]}]}, ["input[0]", "input[1]", "input[2]"]),
        ({"input": 7}, ["input:"]),
        ({"input": []}, ["input must"]),
        ({"text": {"format": {"type": "yaml"}}}, ["text.format"]),
        ({"max_output_tokens": 0}, ["max_output_tokens"]),
    ],
)
def test_a_refusal_names_the_routes_own_fields(client, fields, named):
    response = client.post(ROUTE, json={"input": "Hi"} | fields)
    assert response.status_code == 400
    assert [name for name in named if name not in response.json()["error"]["message"]] == []


def test_no_response_can_be_fetched(official):
    with pytest.raises(openai.NotFoundError, match="stores nothing"):
        official.responses.retrieve("resp_1")
