"""Scripted replies, cut everywhere, come apart alike streamed and whole."""

import random

import pytest

from support.tools import CALLS, TOOLS, WRITTEN, decoded
from vergence.parsing.call_formats import CALL_FORMATS, call_format_in
from vergence.parsing.parser import THINKING_FORMATS, ReplyParser
from vergence.parsing.tools import Tool

FORMATS = dict(zip(("xml", "gemma", "json"), CALL_FORMATS, strict=True))
THINK, CHANNEL = THINKING_FORMATS
BY_NAME = {one["function"]["name"]: Tool(one["function"]["name"], one["function"]["parameters"]) for one in TOOLS}
NOW = '<tool_call>\n{"name": "time.now", "arguments": {}}\n</tool_call>'


def parse(text, form="json", thinking=THINK, anywhere=True):
    """The answer, the thinking and the calls, once they are found to be the same however the text is cut."""

    def in_pieces(pieces):
        parser = ReplyParser(thinking, FORMATS.get(form, form), BY_NAME, anywhere)
        deltas = [*map(parser.push, pieces[:-1]), parser.finish(pieces[-1])]
        parts = [part for delta in deltas for part in delta.tool_calls]
        assert "".join(delta.reasoning for delta in deltas) == (parser.reasoning or "")
        for index, call in enumerate(parser.tool_calls):
            first, *later = (part for part in parts if part.index == index)
            assert (first.id, first.name) == (call.id, call.name) and not any(p.id or p.name for p in later)
            assert "".join(part.arguments for part in (first, *later)) == call.arguments
        assert len({call.id for call in parser.tool_calls}) == len(parser.tool_calls)
        calls = [(call.name, call.arguments) for call in parser.tool_calls]
        return ("".join(delta.text for delta in deltas), parser.reasoning, calls), parser

    whole, parser = in_pieces([text])
    for pieces in ([*text, ""], *([text[:at], text[at:]] for at in range(len(text) + 1))):
        assert in_pieces(pieces)[0] == whole, pieces
    return *whole[:2], parser.tool_calls


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("opened", [False, True])
def test_thinking_an_answer_and_parallel_calls(form, opened):
    thinking = (CHANNEL if form == "gemma" else THINK)._replace(is_open=opened)
    start = "" if opened else f"{thinking.opening}\n"
    text, reasoning, calls = parse(f"{start}1 < 2\n{thinking.closing}\n\n Look.\n\n{WRITTEN[form]}\n", form, thinking)
    assert (text, reasoning, decoded(calls)) == (" Look.", "1 < 2", CALLS)
    text, reasoning, calls = parse(WRITTEN[form], form, None, anywhere=False)
    assert (text, reasoning, decoded(calls)) == ("", None, CALLS)


@pytest.mark.parametrize(
    ("reply", "text", "reasoning", "calls"),
    [
        ("\n Plain <b> <think> </think> <tool \n", None, None, 0),
        ("<think>cut off </thi", "", "cut off </thi", 0),
        ("<think>\n\n</think>\n\nYes", "Yes", None, 0),
        (f"<think>never closed\n{NOW}", "", "never closed", 1),
        ("<think>a <tool_call> tag</think>No", "No", "a <tool_call> tag", 0),
        (f"Before\n{NOW}\nAfter", "Before\nAfter", None, 1),
        ('<tool_call>{"arguments": "{}", "name": "time.now"}</tool_call>', "", None, 1),
        ('<tool_call>{"name": "time.now"}', "", None, 1),
        ('<tool_call>{"name": "time.now", "arguments": {}</tool_call>', "", None, 1),
        ("See <tool_call>\n{no JSON}\n</tool_call>.", None, None, 0),
        ('<tool_call>{"name": "\\ud800"}</tool_call>', None, None, 0),
        ('<tool_call>\n{"na', None, None, 0),
    ],
)
def test_odd_replies_lose_nothing(reply, text, reasoning, calls):
    found = parse(reply)
    assert (*found[:2], decoded(found[2])) == (reply if text is None else text, reasoning, [CALLS[1]] * calls)


def test_under_a_schema_tags_in_the_answer_are_text():
    assert parse(f'<think>{NOW}</think>\n\n"{NOW}"', anywhere=False) == (f'"{NOW}"', NOW, [])


def test_text_and_json_arguments_come_as_they_are_written():
    parser = ReplyParser(THINK, FORMATS["json"], BY_NAME, True)
    assert [parser.push(text).reasoning for text in ("<think>", "\n", "Hm", "m", "</think>")] == ["", "", "Hm", "m", ""]
    assert (parser.push("\n\nSo").text, parser.reasoning_tokens) == ("So", 5)
    opened = parser.push('<tool_call>\n{"name": "note", "arguments": {"te').tool_calls
    assert [(part.name, part.arguments) for part in opened] == [("note", ""), (None, '{"te')]


@pytest.mark.parametrize("form", FORMATS)
def test_any_jumble_parses_alike_streamed_and_whole(form):
    chance, call = random.Random(form), WRITTEN[form]
    pieces = ["<think>", "</think>", "\n", " " * 20, "a", '"', "\\", "}", FORMATS[form].opening, FORMATS[form].closing]
    pieces += [call[:45], call[-40:], call[call.rindex(FORMATS[form].opening) :]]
    for _ in range(40):
        parse("".join(chance.choices(pieces, k=5)), form, anywhere=chance.random() < 0.8)


def test_another_format_is_read_through_the_checkpoints_response_template():
    calls = {"open": "[CALL]", "close": "[END]", "content": "json", "repeats": True}
    calls["transform"] = {"type": "function", "function": {"name": "{content.f}", "arguments": "{content.with}"}}
    declared = {"start_anchor": "assistant\n", "fields": {"tool_calls": calls, "content": {"content": "text"}}}
    assert call_format_in("[CALL]") is None
    text, _, found = parse('So. [CALL]{"f": "note", "with": {"n": 1}}[END]', call_format_in("[CALL]", declared))
    assert (text, decoded(found)) == ("So.", [("note", {"n": 1})])
