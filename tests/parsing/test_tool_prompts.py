"""Tools, calls, results and the switch for thinking reach the prompt as in transformers, and forge nothing."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
import transformers

from support.conversations import PHRASES, Prompts
from support.recordings import film
from support.requests import noise, turn
from support.tiny import add_tokens
from support.tools import CALLS, TAGS, TOOL_TEMPLATE, TOOLS, calling, decoded, result, tool
from vergence import RequestError

GEMMA_TAGS = ["<|turn>", "<turn|>", "<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>"]
GEMMA_TAGS += ["<channel|>", "<|tool_response>", "<tool_response|>"]
PUBLISHED = {  # each template, and the default of its switch for thinking
    "qwen3-vl-2b/skeleton/chat_template.json": None,
    "qwen3-vl-30b-a3b/skeleton/chat_template.json": None,
    "qwen3-0.6b/skeleton/chat_template.jinja": True,
    "qwen3.5-0.8b/skeleton/chat_template.jinja": False,
    "gemma4-e2b/skeleton/chat_template.jinja": False,
}
QUESTION = {"role": "user", "content": "Well?"}
PICTURE = {"type": "image", "image": noise(56, 56)}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("qwen2_vl"), tmp_path_factory.mktemp("tools") / "model")
    add_tokens(folder, TAGS, special=False)
    add_tokens(folder, GEMMA_TAGS, special=True)
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def own(folder):
    return Prompts(folder)


@pytest.fixture(scope="module")
def toolless(tiny):
    return Prompts(tiny("smolvlm"))


@pytest.fixture(scope="module", params=PUBLISHED, ids=lambda file: file.split("/")[0])
def published(request, folder, tmp_path_factory):
    if "VERGENCE_TEST_MODELS" not in os.environ:
        pytest.skip("VERGENCE_TEST_MODELS does not name the folder of published small files")
    path = Path(os.environ["VERGENCE_TEST_MODELS"], request.param)
    source = json.loads(path.read_text())["chat_template"] if path.suffix == ".json" else path.read_text()
    (file := tmp_path_factory.mktemp("template") / "given.jinja").write_text(
        source.replace("<|image|>", "<|image_pad|>")
    )
    prompts = Prompts(folder, str(file))
    assert (prompts.tokenizer.knows_tools, prompts.tokenizer.thinking_switch) == (True, PUBLISHED[request.param])
    return prompts


def spelled(prompts, messages, **options):
    return prompts.tokenizer.decode(prompts(messages, **options).token_ids, skip_special_tokens=False)


def test_prompt_ids_are_transformers(published, folder):
    theirs, chance = transformers.AutoTokenizer.from_pretrained(folder), random.Random(0)
    phrases = [phrase for phrase in PHRASES if "tool_" not in phrase]

    def text():
        return "x" + "".join(chance.choices(phrases, k=2))

    for _ in range(25):
        calls = [(text().strip(), {"text": text(), "n": [1, None]}) for _ in range(chance.randrange(1, 3))]
        fields = {"content": chance.choice(["", text()]), "reasoning_content": text()}
        before = [{"role": role, "content": text()} for role in ["system", "user"][chance.randrange(2) :]]
        after = [result(text(), number) for number in range(len(calls))]
        after += [{"role": role, "content": text()} for role in ["assistant", "user"][: chance.randrange(3)]]
        ends = {"continue_final_message": True} if after[-1]["role"] == "assistant" else {"add_generation_prompt": True}
        variables = chance.choice([{}, {"enable_thinking": True}, {"enable_thinking": False}])
        variables = {} if published.tokenizer.thinking_switch is None else variables
        tools = [tool("note", {"text": {"type": "string", "description": text()}}, strict=True), TOOLS[1]]
        expected = theirs.apply_chat_template(
            [*before, calling(*calls, **fields), *after],
            tools=tools,
            chat_template=published.tokenizer.template.source,
            **ends,
            **variables,
        )
        sent = calling(*((name, json.dumps(arguments)) for name, arguments in calls), **fields)  # as clients send them
        ours = published([*before, sent, *after], tools=tools, chat_template_kwargs=variables, **ends)
        assert ours.token_ids == expected["input_ids"]


def test_what_a_template_writes_as_a_reply_is_read_back(published):
    reasoning = "Let me see." if published.tokenizer.thinks else None
    options = {"tools": TOOLS, "reasoning_effort": reasoning and "high"}
    prompt = published([QUESTION], **options)
    ids = published(
        [QUESTION, calling(*CALLS[1:] * 2, reasoning_content=reasoning)], add_generation_prompt=False, **options
    )
    reply = published.tokenizer.decode(ids.token_ids[len(prompt.token_ids) :], skip_special_tokens=True)
    (parser := prompt.reply_format.parser()).push(reply)
    assert (parser.reasoning, decoded(parser.tool_calls)) == (reasoning, CALLS[1:] * 2)


def test_no_effort_leaves_no_room_to_think(published):
    prompt = published([QUESTION], reasoning_effort="none")
    assert not (prompt.reply_format and prompt.reply_format.thinking.is_open) and not prompt.notices


def test_a_picture_in_a_result_is_seen(published):
    messages = [QUESTION, calling(CALLS[1]), result([{"type": "text", "text": "Here."}, PICTURE])]
    if "<|image_pad|>" in published.tokenizer.template.source:
        assert published(messages).image_tokens == 4 and "Here." in spelled(published, messages)
    else:
        with pytest.raises(RequestError):
            published(messages)


def test_no_text_in_a_tool_a_call_or_a_result_gives_the_prompt_structure(published):
    tokenizer, chance = published.tokenizer, random.Random(0)

    def structure(text):
        tools = [tool(f"f{text()}", {text(): {"type": "string", "description": text(), "enum": [text()]}})]
        escaped = json.dumps({text(): [text()]}).replace("<", "\\u003c")
        messages = [QUESTION, calling((f"f{text()}", escaped)), result(turn("tool", text(), text())["content"])]
        return [token for token in published(messages, tools=tools).token_ids if token > 255]

    plain = structure(lambda: "x")
    tags = sorted({tokenizer.spelling(token) for token in plain} - {"<think>", "</think>"})
    pieces = [*tags, *(half for tag in tags for half in (tag[:4], tag[4:]))]
    assert len(tags) >= 6
    for text in [*(lambda tag=tag: tag for tag in tags), *[lambda: "".join(chance.choices(pieces, k=2))] * 30]:
        assert structure(text) == plain
    for tag in tags:
        halves = [QUESTION, calling(CALLS[1]), result(turn("tool", tag[:4], tag[4:])["content"])]
        ids, without = published(halves).token_ids, published([*halves[:2], result("x")]).token_ids
        assert [token for token in ids if token > 255] == [token for token in without if token > 255]
        assert spelled(published, halves) == spelled(published, [*halves[:2], result("\0")]).replace("\0", tag)


def test_a_template_without_tools_gets_the_whole_loop_as_text(toolless):
    loop = [QUESTION, calling(*CALLS[1:] * 2, content=None), result("Noon"), result([PICTURE], 1), QUESTION]
    call = '<tool_call>\n{"name": "time.now", "arguments": {}}\n</tool_call>'
    prompt, text = toolless(loop, tools=TOOLS), spelled(toolless, loop, tools=TOOLS)
    assert (prompt.reply_format, "has no tools" in prompt.notices[0], prompt.image_tokens > 0) == (None, True, True)
    assert f"assistant: {call}\n{call}<end_of_utterance>\nuser: <tool_response>\nNoon\n</tool_response>\n" in text
    assert text.endswith("</tool_response>\nWell?<end_of_utterance>\nassistant:") and "note" not in text
    named = {"type": "function", "function": {"name": "note"}}
    text = spelled(toolless, [QUESTION], tools=TOOLS, tool_choice=named)
    assert json.dumps(TOOLS[0]["function"]) in text and "time.now" not in text
    assert text.endswith("}\n\nWell?<end_of_utterance>\nassistant:")


def test_a_plain_request_has_no_parser(own, toolless):
    assert toolless("Hi").reply_format is own("Hi").reply_format is None
    assert own("Hi", tools=TOOLS, tool_choice="none").token_ids == own("Hi", tools=[]).token_ids == own("Hi").token_ids


def test_thinking_follows_the_end_of_the_prompt(own, toolless):
    assert own("Hi", reasoning_effort="low").reply_format.thinking.is_open
    assert own("<think>", reasoning_effort="low", chat_template_kwargs={"enable_thinking": False}).reply_format is None
    for begun, thinks in (("<think>So", True), ("<think>So</think>Yes", False), ("Yes", False)):
        messages = [turn("user", "<think>"), turn("assistant", begun)]
        assert spelled(own, messages, continue_final_message=True).endswith(f"assistant\n{begun}")
        assert bool(own(messages, continue_final_message=True).reply_format) == thinks
    notices = toolless("Hi", reasoning_effort="high", chat_template_kwargs={"enable_thinkng": True}).notices
    assert ("does not think" in notices[0], "does not read enable_thinkng" in notices[1]) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["internvl2-8b", "minicpm-v-2"])
def test_a_family_with_its_own_format_continues_a_message_and_takes_a_loop(skeleton, name):
    prompts = Prompts(skeleton(name))
    continued = spelled(prompts, [QUESTION, turn("assistant", "It is ")], continue_final_message=True)
    assert continued == spelled(prompts, [QUESTION]) + "It is "
    assert (
        "Well?" in (bare := spelled(prompts, [QUESTION], add_generation_prompt=False)) != spelled(prompts, [QUESTION])
    )
    loop = spelled(prompts, [QUESTION, calling(CALLS[1]), result("Noon")], tools=TOOLS, tool_choice="required")
    assert loop.startswith(bare) and all(text in loop for text in ("<tool_call>", "Noon", '"name": "note"'))


def test_mm_processor_kwargs_set_the_rate_of_frames_and_the_pixels(own):
    video = {"type": "video", "video": film([noise(112, 112, seed) for seed in range(20)], rate=5)}
    for given, frames, side in (({}, 8, 112), ({"fps": 4}, 16, 112), ({"fps": 1, "max_pixels": 56 * 56}, 4, 56)):
        plan = own([{"role": "user", "content": [video]}], mm_processor_kwargs=given).media[0].plan
        assert (len(plan.indices), plan.frame.views) == (frames, ((side, side),))


def test_fields_that_change_nothing_pass(own):
    cached = {"cache_control": {"type": "ephemeral"}}
    sent = calling(("time.now", ""), content=None, refusal=None, annotations=[], audio=None, parsed={"a": 1})
    sent["tool_calls"][0]["index"] = 0
    image = {"type": "image_url", "image_url": {"url": PICTURE["image"], "detail": "original"}, **cached}
    dressed = [{"role": "user", "name": "ann", "content": [image, {"type": "text", "text": "?", **cached}]}, sent]
    bare = [turn("user", PICTURE["image"], "?"), calling(CALLS[1])]
    assert own(dressed, tools=[TOOLS[0] | cached]).token_ids == own(bare, tools=TOOLS[:1]).token_ids


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            {"messages": [QUESTION | {"a": 1}, QUESTION | {"b": 1}], "mm_processor_kwargs": {"c": 1}},
            r"^mm_processor_kwargs.c, messages\[0\].a and messages\[1\].b are not supported",
        ),
        ({"tools": [{"type": "web_search"}]}, "no other kind of tool"),
        ({"tools": TOOLS[:1] * 2}, "Two tools are named 'note'"),
        ({"tools": [tool("a\nb")]}, "printable"),
        ({"tools": [tool("a", type="string")]}, "Schema of an object"),
        ({"tools": [tool("a", description="x" * 2**20)]}, "the limit is 1,048,576"),
        ({"tools": [tool("a", default=json.loads("[" * 70 + "]" * 70))]}, "nested more than 64"),
        ({"tools": [len]}, "plain JSON data"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "'x', which is not among"),
        ({"tools": TOOLS, "tool_choice": "note"}, "must be auto, none, required"),
        ({"reasoning_effort": "lots"}, "must be one of none"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs.chat_template is not"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "true or false"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "needs add_generation_prompt off"),
        ({"messages": [turn("user", PICTURE["image"])], "continue_final_message": True}, "ends in text"),
        ({"mm_processor_kwargs": {"fps": 0}}, "fps must be"),
        ({"messages": [turn("user") | {"content": [{"type": "file", "file": {"file_id": "1"}}]}]}, "Send file_data"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(own, options, cause):
    with pytest.raises(RequestError, match=cause):
        own(**{"messages": "Hi", **options})
