"""OpenAI's own client, unchanged, against the default model with its real weights."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from support.requests import CAT, SMOLVLM, ask, data_url
from support.servers import openai_client, serving

pytestmark = [pytest.mark.real_weights, pytest.mark.slow]

PICTURE, WHICH = data_url(CAT.read_bytes()), "Which animal is in the picture?"
CHAT = {"model": SMOLVLM, "max_tokens": 60}
RESPONSES = {"model": SMOLVLM, "max_output_tokens": 60}
INPUT = [{"type": "input_image", "image_url": PICTURE, "detail": "auto"}, {"type": "input_text", "text": WHICH}]
WEATHER, REPORT = "What is the weather in Paris?", "It is snowing in Paris."


class Animal(pydantic.BaseModel):
    animal: Literal["dog", "horse", "cat", "bird"]


class GetWeather(pydantic.BaseModel):
    """Tells the weather in a city."""

    city: Literal["London", "Paris", "Rome"]


@pytest.fixture(scope="module")
def official(start):
    with start(SMOLVLM, max_pixels=512 * 512) as engine, serving(engine) as client:  # one view, encoded once
        yield openai_client(client)


@pytest.fixture(params=["whole", "streamed"])
def complete(request, official):
    def streamed(**fields):
        with official.chat.completions.stream(**fields) as stream:
            return stream.get_final_completion()

    return official.chat.completions.parse if request.param == "whole" else streamed


@pytest.fixture(params=["whole", "streamed"])
def respond(request, official):
    def streamed(**fields):
        with official.responses.stream(**fields) as stream:
            return stream.get_final_response()

    return official.responses.parse if request.param == "whole" else streamed


def test_a_picture_is_read_into_a_class(complete):
    (choice,) = complete(**CHAT, messages=ask(PICTURE, WHICH), response_format=Animal).choices
    assert choice.message.parsed == Animal(animal="cat")


def test_a_reply_that_is_cut_off_is_not_parsed(complete):
    with pytest.raises(openai.LengthFinishReasonError):
        complete(**CHAT | {"max_tokens": 2}, messages=ask(PICTURE, WHICH), response_format=Animal)


def test_a_tool_is_called_and_its_result_is_used(complete):
    request, messages = CHAT | {"tools": [openai.pydantic_function_tool(GetWeather)]}, ask(WEATHER)
    (choice,) = complete(**request, messages=messages, tool_choice="required", parallel_tool_calls=False).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments) == ("tool_calls", GetWeather(city="Paris"))
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": REPORT}]
    assert "snow" in complete(**request, messages=messages).choices[0].message.content.lower()


def test_a_response_is_created_whole_and_streamed(official):
    request = RESPONSES | {"input": [{"role": "user", "content": INPUT}]}
    whole, events = official.responses.create(**request), list(official.responses.create(**request, stream=True))
    assert "cat" in whole.output_text.lower()
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text


def test_a_response_is_parsed(respond):
    response = respond(**RESPONSES, input=[{"role": "user", "content": INPUT}], text_format=Animal)
    assert response.output_parsed == Animal(animal="cat")


def test_a_response_calls_a_tool_and_uses_its_result(respond):
    request, given = (
        RESPONSES | {"tools": [openai.pydantic_function_tool(GetWeather)]},
        [{"role": "user", "content": WEATHER}],
    )
    (call,) = respond(**request, input=given, tool_choice={"type": "function", "name": "GetWeather"}).output
    assert json.loads(call.arguments) == {"city": "Paris"}
    given += [call, {"type": "function_call_output", "call_id": call.call_id, "output": REPORT}]
    assert "snow" in respond(**request, input=given).output_text.lower()
