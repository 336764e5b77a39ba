"""Whatever a call format's grammar lets a model write is read back as valid calls, and good calls are let through."""

import json
import random
import shutil

import jsonschema
import numpy as np
import pytest

from support.conversations import Prompts
from support.requests import ask, noise
from support.tiny import add_tokens
from support.tools import CALLS, HARD_TEXT, TAGS, TOOL_TEMPLATE, TOOLS, WRITTEN, decoded, result, tool
from vergence import Probe, RequestError, TooLarge
from vergence.inputs.host_memory import unlimited
from vergence.structured.compiler import GrammarCompiler
from vergence.structured.constraint import parse_constraint

STARTS = {"json": "<tool_call>", "xml": "<tool_call><function=", "gemma": "<|tool_call>call:"}
SHORT = {"type": "string", "maxLength": 3}
NODE = {"type": "object", "properties": {"v": SHORT, "next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}}
PROPERTIES = {
    "text": {"type": "string"},
    "code": {"type": "string", "pattern": "^[a-c/]{2}-[0-9]$"},
    "word": {"type": "string", "minLength": 2, "maxLength": 4, "description": "?"},
    "unit": {"enum": ["1", "null", "°C", 2, True]},
    "count": {"type": "integer", "minimum": 3, "maximum": 40},
    "share": {"type": ["number", "null"], "minimum": 0, "maximum": 1},
    "on": {"type": "boolean"},
    "either": {"anyOf": [SHORT, {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 3}]},
    "chain": {"$ref": "#/$defs/node"},
    "map": {"type": "object", "additionalProperties": {"const": 1}},
}
STRICT = [
    tool(
        "all",
        PROPERTIES,
        ["code", "unit", "count"],
        strict=True,
        additionalProperties=False,
        **{"$defs": {"node": NODE}},
    ),
    tool("all.none", strict=True),
]


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("qwen2_vl"), tmp_path_factory.mktemp("calls") / "model")
    add_tokens(folder, TAGS, special=False)
    add_tokens(folder, ["<|tool_call>", "<tool_call|>", '<|"|>'], special=True)
    for name, start in STARTS.items():
        (folder / f"{name}.jinja").write_text(TOOL_TEMPLATE.replace("<tool_call>", start))
    return folder


class Writer:
    """Stands in for a model under a request's grammar."""

    def __init__(self, folder, form):
        self.prompts = Prompts(folder, str(folder / f"{form}.jinja"))
        self.tokenizer, self.form = self.prompts.tokenizer, form
        self._compiler = GrammarCompiler(self.tokenizer, 320)

    def prepare(self, schema=None, **options):
        answer, lease = parse_constraint(schema), unlimited()
        checked = answer and self._compiler.checked(answer, lease)
        return self._compiler.constrain(self.prompts("Hi", **options), answer, checked, lease)

    def allows(self, text, **options):
        matcher = self.prepare(**options).matcher.result()
        return matcher.consume_tokens(self.tokenizer.encode(text)) and matcher.is_accepting()

    def babble(self, prompt, chance):
        """Random allowed tokens, with a liking for those that bring things to an end."""
        matcher, ids = prompt.matcher.result().deep_copy(), []
        texts = [self.tokenizer.decode([token], False) for token in range(320)]
        weights = np.array([12 if text in '",]}1[{' or len(text) > 1 else 1 for text in texts])
        while not (matcher.is_accepting() and (matcher.is_stopped() or chance.random() < 0.6)):
            ending = self.tokenizer.encode(chance.choice(["\n</parameter>", "</think>", "null"]))
            if chance.random() > 0.15 or matcher.validate_tokens(ending) < len(ending):
                allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:320])
                allowed = [token for token in allowed.tolist() if token not in self.tokenizer.stop_ids]
                ending = chance.choices(allowed, weights[allowed])
            assert matcher.consume_tokens(ending), matcher.get_error()
            ids += ending
        return self.tokenizer.decode(ids)


@pytest.fixture(scope="module", params=STARTS)
def writer(request, folder):
    return Writer(folder, request.param)


@pytest.mark.slow
def test_every_reply_under_the_grammar_is_valid_calls(writer):
    chance, schemas = random.Random(0), {one["function"]["name"]: one["function"]["parameters"] for one in STRICT}
    prompts = [
        writer.prepare(tools=STRICT, tool_choice="required", reasoning_effort=effort) for effort in (None, "low")
    ]
    seen = set()
    for prompt in prompts * 12:
        parser, reply = prompt.reply_format.parser(), writer.babble(prompt, chance)
        assert not parser.finish(reply).text and parser.tool_calls, reply
        for name, arguments in decoded(parser.tool_calls):
            jsonschema.validate(arguments, schemas[name])
            seen |= {name, *arguments}
    assert seen == {*schemas, *PROPERTIES}


def test_what_each_choice_allows(writer):
    both = WRITTEN[writer.form].replace(HARD_TEXT, "so\n")
    first, now = both[: (at := both.rindex(STARTS[writer.form][:11]))].strip(), both[at:]
    wrong, named = first.replace("-4", "[]"), {"type": "function", "function": {"name": "time.now"}}
    strict = [{**one, "function": {**one["function"], "strict": True}} for one in TOOLS]
    replies = {"both": both, "now": now, "wrong": wrong, "text": "Hello", "mixed": f"So.\n{first}", "answer": "[1]"}
    for options, expected in (
        ({"tool_choice": "required"}, "both now"),
        ({"tool_choice": "required", "parallel_tool_calls": False}, "now"),
        ({"tool_choice": named}, "now"),
        ({"tools": strict}, "both now text mixed answer"),
        ({"parallel_tool_calls": False}, "now text mixed answer"),
        ({"schema": {"type": "array"}}, "both now answer"),
    ):
        allowed = [name for name, reply in replies.items() if writer.allows(reply, **{"tools": TOOLS, **options})]
        assert allowed == expected.split(), options
    assert not hasattr(writer.prepare(tools=TOOLS), "matcher")


def test_a_schema_binds_only_the_answer(writer):
    options = {"schema": {"type": "array"}, "reasoning_effort": "high"}
    assert writer.allows("Any {thing\n</think>\n\n[1]", **options)
    assert not any(writer.allows(reply, **options) for reply in ("[1]", "So</think>\n\nNo"))


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(writer):
    properties = {"x": {"type": "array", "uniqueItems": True}, "y": {"type": "string", "not": {"const": "a"}}}
    prompt = writer.prepare(tools=[tool("f", properties, ["x"])], tool_choice="required")
    (parser := prompt.reply_format.parser()).finish(writer.babble(prompt, random.Random(0)))
    assert parser.tool_calls[0].name == "f"
    with pytest.raises(RequestError, match=r"tools\[0\].function.parameters.*(uniqueItems|not)"):
        writer.prepare(tools=[tool("f", properties, strict=True)])


def test_references_without_end_are_refused(folder):
    chain = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(400)}
    with pytest.raises(TooLarge, match="too deep"):
        Writer(folder, "gemma").prepare(tools=[tool("f", {"x": chain["d0"]}, strict=True, **{"$defs": chain})])


def test_through_the_engine_a_reply_comes_apart_alike_streamed_and_whole(start, folder):
    box = json.dumps({"bbox_2d": [0, 0, 500, 1000], "label": "left"})
    with start(folder, chat_template=folder / "json.jinja") as engine:
        messages = ask(noise(100, 60), "Well?")
        prompt = engine.prepare(messages, tools=TOOLS, reasoning_effort="high")
        ids = [*engine.tokenizer.encode(f"猫?\n</think>\n\n{box}\n{WRITTEN['json']}"), *engine.tokenizer.stop_ids]
        for streamed in (False, True):
            pieces = list(engine.submit(prompt, None, Probe(ids), streamed=streamed))
            reply = pieces[-1].reply
            assert (reply.reasoning, reply.text, decoded(reply.tool_calls)) == ("猫?", box, CALLS)
            assert (reply.finish_reason, reply.boxes[0].box) == ("tool_calls", (0, 0, 50, 60))
        assert ["".join(getattr(piece, field) for piece in pieces) for field in ("reasoning", "text")] == ["猫?", box]
        arguments = "".join(part.arguments for piece in pieces for part in piece.tool_calls)
        assert arguments == "".join(call.arguments for call in reply.tool_calls)
        assert engine.chat([*messages, reply.message, result("Done")], tools=TOOLS, max_tokens=1).token_ids


def test_a_model_that_knows_no_tools_calls_one_when_it_must(qwen):
    tools = [tool("set", {"on": {"type": "boolean"}, "word": SHORT}, ["on"])]
    reply = qwen.chat("Hi", tools=tools, tool_choice="required", parallel_tool_calls=False, temperature=1, seed=0)
    ((name, arguments),) = decoded(reply.tool_calls)
    assert (name, type(arguments["on"]), reply.text, reply.finish_reason) == ("set", bool, "", "tool_calls")
    after = qwen.chat([*ask("Hi"), reply.message, result("Done")], tools=tools, max_tokens=3)
    assert not after.tool_calls and "has no tools" in after.notices[0]
