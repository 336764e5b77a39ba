"""Replies under a schema, a regex, a choice or a grammar. The weights are random, so only the masks make them valid."""

import json
import math
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from support.forks import forked_ranks  # noqa: F401
from support.requests import eventually
from support.schemas import random_schema
from support.tiny import edit_json
from vergence import Cancelled, Probe, RequestError, TooLarge, check_schema, limits, read_schema
from vergence.structured.confidence import leaf_tokens
from vergence.structured.library import llguidance

PRICE = {"type": "integer", "minimum": 100, "maximum": 999}
ORDER = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "prices": {"type": "array", "items": PRICE, "minItems": 2, "maxItems": 3},
    },
    "required": ["name", "prices"],
}


def favouring(engine, text, bias):
    return {engine.tokenizer.encode(character)[0]: bias for character in text}


def last(stream):
    return list(stream)[-1].reply


def scripted(engine, text, settings=None, **asked):
    """The reply of a model that writes `text`, and then whatever the grammar lets it."""
    sampling = engine.sampling({"max_tokens": 200} | (settings or {}))
    return last(engine.submit(engine.prepare("Hi", **asked), sampling, Probe(engine.tokenizer.encode(text))))


def test_replies_to_generated_schemas_validate(qwen):
    chance = random.Random(17)
    schemas = [random_schema(chance) for _ in range(200)]
    settings = {"temperature": 1, "max_tokens": 150, "logit_bias": favouring(qwen, '"]},', 3), "streamed": False}
    streams = [qwen.stream("Hi", schema=schema, seed=seed, **settings) for seed, schema in enumerate(schemas)]
    replies = list(map(last, streams))
    for schema, reply in zip(schemas, replies, strict=True):
        if reply.finish_reason == "stop":
            validator = jsonschema.Draft202012Validator
            validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(reply.text))
            assert reply.parsed == json.loads(reply.text)
            assert set(reply.confidence) == set(pointers(reply.parsed))
        else:
            assert (reply.finish_reason, reply.parsed, reply.confidence) == ("length", None, None)
    assert sum(reply.finish_reason == "stop" for reply in replies) >= 180


def pointers(value, path=""):
    if not (value and isinstance(value, dict | list)):
        return [path]
    steps = value.items() if isinstance(value, dict) else enumerate(value)
    return [
        one
        for key, inner in steps
        for one in pointers(inner, f"{path}/{str(key).replace('~', '~0').replace('/', '~1')}")
    ]


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"^\d{3}/[a-cé]{2}$"}, "[0-9]{3}/[a-cé]{2}"),
        ({"choice": ['a "b"', "中文", "c|d\n"]}, r'a "b"|中文|c\|d\n'),
        ({"grammar": 'start: "(" WORD ("," WORD)? ")"\nWORD: /[xy]{2}/'}, r"\([xy]{2}(,[xy]{2})?\)"),
        ({"grammar": 'root ::= "SELECT " column\ncolumn ::= "a" | "b"'}, "SELECT [ab]"),
        ({"json": '{"type": "boolean"}'}, "true|false"),
    ],
    ids=["regex", "choice", "lark", "gbnf", "json"],
)
def test_each_kind_of_constraint_holds_in_a_chat_and_in_a_completion(qwen, form, pattern):
    for prompt in (qwen.prepare("Hi", structured_outputs=form), qwen.prepare_completion("Hi", structured_outputs=form)):
        streams = [qwen.submit(prompt, qwen.sampling({"temperature": 5, "seed": seed})) for seed in range(4)]
        assert all(re.fullmatch(pattern, last(stream).text) for stream in streams)


def test_a_class_gives_an_instance_unless_its_own_validator_objects(qwen):
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]
        lives: int = pydantic.Field(ge=1, le=9)

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"]

        @pydantic.field_validator("kind")
        @classmethod
        def unwelcome(cls, kind):
            raise ValueError("no dogs")

    class Home(pydantic.BaseModel):
        pet: Cat | Dog = pydantic.Field(discriminator="kind")

    assert scripted(qwen, '{"pet": {"kind": "cat", "lives": 7', schema=Home).parsed == Home(
        pet=Cat(kind="cat", lives=7)
    )
    reply = scripted(qwen, '{"pet": {"kind": "d', schema=Home)
    assert reply.parsed is None and "no dogs" in reply.notices[-1]


def test_an_object_gets_other_keys_only_if_its_schema_says_so(qwen):
    schema, settings = {"properties": {"a": {"const": 1}}}, {"logit_bias": favouring(qwen, ",", 100), "max_tokens": 20}
    assert scripted(qwen, '{"a":1', settings, schema=schema).parsed == {"a": 1}
    for opened in (schema | {"additionalProperties": True}, {"allOf": [schema, {"required": ["b"]}]}):
        assert scripted(qwen, '{"a":1', settings, schema=opened).text.startswith('{"a":1,')


def test_properties_without_a_type_mean_an_object(qwen):
    schema = {"properties": {"a": {"const": 1}}, "required": ["a"]}
    assert qwen.chat("Hi", schema=schema, logit_bias=favouring(qwen, "7", 50)).parsed == {"a": 1}


def test_a_reply_cannot_fill_up_with_whitespace(qwen):
    bias = favouring(qwen, "\n\r", 100) | favouring(qwen, " \t", 60)
    reply = qwen.chat("Hi", schema={"type": "array", "items": PRICE, "minItems": 2, "maxItems": 2}, logit_bias=bias)
    assert reply.finish_reason == "stop" and reply.text == reply.text.strip()
    assert {len(gap) for gap in re.findall(r"\s+", reply.text)} == {1 + limits.JSON_INDENT}


def test_a_reply_that_is_cut_off_says_so_and_has_no_value(qwen):
    number = scripted(qwen, "125", {"max_tokens": 2}, schema={"type": "integer"})
    assert (number.text, number.finish_reason, number.parsed, number.confidence) == ("12", "length", None, None)
    assert "max_tokens" in number.notices[-1]
    stopped = qwen.chat("Hi", schema=ORDER, stop="prices")
    assert (stopped.finish_reason, stopped.parsed) == ("stop", None) and "stop string" in stopped.notices[-1]


def test_confidence_is_the_probability_of_a_value_among_those_that_the_schema_allows(qwen):
    schema = {
        "prefixItems": [{"type": "boolean"}, {"enum": [1, 12, 13]}, {"const": "é"}],
        "items": False,
        "minItems": 3,
    }
    text, encode = '[true,1,"é"]', qwen.tokenizer.encode  # a token is a byte here
    prompt, probe = qwen.prepare("Hi", schema=schema), Probe(encode(text))
    reply = last(qwen.submit(prompt, qwen.sampling({"temperature": 2, "repetition_penalty": 3}), probe))

    def share(place, others):
        weights = np.exp(probe.logits[place].astype(float))
        return weights[encode(text[place])].sum() / weights[encode(text[place] + others)].sum()

    blanks = " \n"
    expected = {
        "/0": share(1, "f" + blanks),
        "/1": share(6, blanks) * share(7, "23" + blanks),  # the comma says that it is not 12 or 13
        "/2": 1,  # whether a blank or the quote comes first is not about the value
    }
    assert (reply.confidence, reply.logprobs) == (pytest.approx(expected, rel=1e-4), [])
    assert scripted(qwen, text, {"confidence": False}, schema=schema).confidence is None


def test_a_token_that_straddles_two_values_counts_for_both():
    tokens = [b"<think>[1]</think>", b'{"a/b', b'":[', b'"\xe4', b'\xb8\xad",1', b"2", b",{", b" }]}", b"<|im_end|>"]
    spans = leaf_tokens('{"a/b":["中",12,{ }]}', tokens)
    assert spans == {"/a~1b/0": slice(3, 5), "/a~1b/1": slice(4, 7), "/a~1b/2": slice(6, 8)}


def deep(levels):
    schema = {}
    for _ in range(levels):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"properties": {"a": {"not": {"type": "null"}}}}}, '"not"'),
        ({"schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"schema": {"type": "string", "format": "colour"}}, "format"),
        ({"schema": {"type": "string", "pattern": "(?=a)b"}}, "pattern"),
        ({"schema": {"$ref": "#/$defs/missing"}}, "/$defs/missing"),
        ({"schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "minimum"),
        ({"schema": {"x-guidance": {"lenient": True}, "not": {}}}, "x-guidance"),
        ({"schema": {"title": "string", "total": "number"}}, '"total" is no keyword'),
        ({"schema": {"type": "object", "properties": {"total": "number"}}}, '"total" needs a schema'),
        ({"schema": {"name": "order", "schema": ORDER}}, "wraps a schema"),
        ({"schema": {"enum": ["x" * limits.SCHEMA_CHARACTERS]}}, "limit is 200,000"),
        ({"schema": deep(limits.SCHEMA_DEPTH)}, "100 levels"),
        ({"schema": deep(5000)}, "100 levels"),
        ({"schema": {"const": "\ud800"}}, "Unicode"),
        ({"schema": {"const": math.nan}}, "not JSON"),
        ({"schema": "order.json"}, "must be a JSON Schema"),
        ({"schema": ORDER, "response_format": {"type": "json_object"}}, "schema and response_format"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema", "json_schema": ORDER}}, "json_schema.properties"),
        ({"structured_outputs": {"regex": "(a"}}, "structured_outputs.regex"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"grammar": "start: missing"}}, "missing"),
        ({"structured_outputs": {"grammar": "no grammar"}}, "structured_outputs.grammar"),
        ({"structured_outputs": {"structural_tag": "x"}}, "structural_tag"),
        ({"structured_outputs": {"regex": "a"}, "confidence": True}, "confidence"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_by_name(qwen, asked, named):
    with pytest.raises(RequestError, match=re.escape(named)) as refusal:
        qwen.stream("Hi", **asked)
    assert refusal.value.param.startswith(tuple(asked))
    assert qwen.host_memory.used == 0


def test_a_grammar_that_outgrows_the_parser_fails_its_own_request(qwen):
    rules = [f'r{n}: r{(n + 1) % 80} r{(n + 7) % 80} | "a"' for n in range(80)]
    ambiguous = {"grammar": "\n".join(["start: r0", *rules])}
    other = qwen.stream("Hi", schema=ORDER)
    with pytest.raises(RequestError, match=r"structured_outputs\.grammar"):
        qwen.chat("Hi", structured_outputs=ambiguous, min_tokens=200, max_tokens=200)
    jsonschema.validate(last(other).parsed, ORDER)


def test_a_long_chain_of_references_does_not_end_the_process(qwen):
    chain = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(4000)}
    assert qwen.prepare("Hi", schema={"$ref": "#/$defs/0", "$defs": chain | {"4000": {}}}).token_ids


@pytest.mark.slow
def test_a_grammar_that_would_compile_for_minutes_is_refused(qwen):
    doubling = ["start: A0", *(f"A{n}: A{n + 1} A{n + 1}" for n in range(15)), "A15: /a?b?/"]
    with pytest.raises(RequestError, match="within 2 seconds"):
        qwen.stream("Hi", structured_outputs={"grammar": "\n".join(doubling)})


def test_other_requests_are_served_while_a_grammar_compiles(qwen, monkeypatch):
    library, go_on, replies, schema = llguidance(), threading.Event(), [], ORDER | {"title": "Not seen before"}
    real = library.LLParserLimits
    monkeypatch.setattr(library, "LLParserLimits", lambda **options: go_on.wait(30) and real(**options))
    (slow := threading.Thread(target=lambda: replies.append(qwen.chat("Hi", schema=schema)))).start()
    eventually(lambda: qwen._preparation.compiler.compiling)
    assert qwen.chat("Hi", max_tokens=2).token_ids and not replies
    go_on.set()
    slow.join()

    go_on.clear()  # the schema is now known to be sound, so its requests are queued while it compiles
    kept, dropped = qwen.stream("Hi", schema=schema), qwen.stream("Hi", schema=schema)
    dropped.close()
    assert qwen.chat("Hi", max_tokens=2).token_ids
    assert (qwen.stats().waiting, qwen.stats().running) == (1, 0)
    go_on.set()
    for reply in (*replies, last(kept)):
        jsonschema.validate(reply.parsed, ORDER)


def test_long_schemas_take_turns_while_a_short_one_passes_and_a_wait_can_be_cancelled(qwen):
    compiler, long = qwen._preparation.compiler, ORDER | {"description": "long " * 5000}
    with ThreadPoolExecutor() as threads, qwen.host_memory.lease() as lease:
        with compiler._long_turn:
            kept = threads.submit(qwen.chat, "Hi", schema=long)
            dropped = threads.submit(qwen.prepare, "Hi", schema=long, lease=lease)
            eventually(lambda: compiler.compiling == 2)
            jsonschema.validate(qwen.chat("Hi", schema=ORDER).parsed, ORDER)
            lease.cancel()
            assert isinstance(dropped.exception(30), Cancelled) and not kept.done()
        jsonschema.validate(kept.result().parsed, ORDER)


def test_a_schema_file_is_read_as_editors_save_it(tmp_path):
    file, schema = tmp_path / "schema.json", {"enum": ["größe"]}
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        file.write_text(json.dumps(schema, ensure_ascii=False, indent=1), encoding, newline="\r\n")
        assert read_schema(file) == schema
    wrapped = {"type": "json_schema", "json_schema": {"name": "size", "schema": schema}}
    for form in (wrapped, {"response_format": wrapped}, wrapped["json_schema"]):
        file.write_text(json.dumps(form))
        assert read_schema(file) == schema
    for data, cause in ((b'{"type": "object",}', "line 1"), (b'{"const": "\xe9"}', "utf-8"), (b'{"if": {}}', '"if"')):
        file.write_bytes(data)
        with pytest.raises(RequestError, match=cause):
            read_schema(file)
    with pytest.raises(TooLarge):
        check_schema(deep(200))


def test_a_mistyped_keyword_in_a_file_is_pointed_out(tmp_path, caplog):
    (file := tmp_path / "schema.json").write_text('{"items": {"maxlength": 3, "title": "", "colour": 1}}')
    read_schema(file)
    (warning,) = caplog.messages
    assert '"maxlength"' in warning and '"maxLength"' in warning


def test_the_command_line_takes_a_schema(vergence, tiny, tmp_path):
    (file := tmp_path / "order.json").write_text(json.dumps(ORDER))
    flags = ("chat", "--model", tiny("qwen2_vl"), "--gpu-memory", "1GiB", "--prompt", "Hi", "--schema", file)
    status, out, _ = vergence(*flags)
    assert status == 0
    jsonschema.validate(json.loads(out), ORDER)
    status, _, error = vergence(*flags, "--max-tokens", 3)
    assert status == 1 and "cut off" in error


def test_banned_tokens_stay_banned_unless_the_grammar_leaves_no_other(start, tiny_copy, qwen):
    folder = tiny_copy("qwen2_vl")
    edit_json(folder / "generation_config.json", suppress_tokens=qwen.tokenizer.encode("012345678x"))
    with start(folder) as engine:
        assert engine.chat("Hi", structured_outputs={"regex": "x[0-9]{1,4}"}, min_tokens=9).text == "x9999"


def seeded_replies(engine, seeds):
    settings = {"temperature": 1, "max_tokens": 300, "logit_bias": favouring(engine, "\n", -100)}
    streams = [
        engine.stream(
            f"Order {seed}",
            schema=ORDER if seed % 3 else None,
            seed=seed,
            **settings | ({} if seed % 3 else {"max_tokens": 20}),
        )
        for seed in seeds
    ]
    return [(reply.token_ids, reply.confidence) for reply in map(last, streams)]


@pytest.mark.slow
def test_a_seeded_reply_is_the_same_alone_preempted_and_on_two_ranks(start, tiny):
    crowded = {"num_blocks": 12, "max_model_len": 160}
    with start(tiny("qwen2_vl"), deterministic=True, **crowded) as engine:
        alone = [one for seed in range(6) for one in seeded_replies(engine, [seed])]
        assert seeded_replies(engine, range(6)) == alone and engine.stats().preemptions
        scores = engine.chat("Hello", prompt_logprobs=2, max_tokens=1).prompt_logprobs
    with start(tiny("qwen2_vl"), deterministic=True, tp=2, **crowded) as engine:
        assert seeded_replies(engine, range(6)) == alone
        assert engine.chat("Hello", prompt_logprobs=2, max_tokens=1).prompt_logprobs == scores
    assert sum(confidence is not None for _, confidence in alone) == 4
