"""The API, through the official client wherever that can express the request."""

import functools
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

from support.requests import ask, assert_no_block_lost, data_url, eventually, noise, saved
from support.servers import metric, openai_client, serving
from vergence import Probe
from vergence.worker.encoder import Encoder

CHAT = "/v1/chat/completions"
PICTURE = noise(280, 280)
MESSAGES = ask("Look:", data_url(PICTURE), "What is it?")
LONG = {"ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def official(client):
    return openai_client(client)


def test_a_whole_reply_is_the_engines(official, qwen):
    expected = qwen.chat(MESSAGES, max_tokens=20, ignore_eos=True, top_logprobs=3)
    reply = official.chat.completions.create(
        model="tiny", messages=MESSAGES, max_completion_tokens=20, logprobs=True, top_logprobs=3, extra_body=LONG
    )
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    (choice,) = reply.choices
    assert (choice.message.content, choice.token_ids) == (expected.text, expected.token_ids)
    assert (choice.finish_reason, reply.prompt_token_ids, reply.notices) == ("length", expected.prompt_token_ids, [])
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(expected.prompt_token_ids), 20)
    for entry, ours in zip(choice.logprobs.content, expected.logprobs, strict=True):
        assert entry.logprob == pytest.approx(ours.logprob, abs=1e-4)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx([p for _, p in ours.top], abs=1e-4)


def test_streamed_choices_join_to_the_whole_ones(official):
    settings = {"model": "tiny", "messages": MESSAGES, "max_tokens": 25, "n": 3, "seed": 7, "temperature": 1}
    whole = official.chat.completions.create(**settings, extra_body=LONG)
    with official.chat.completions.stream(
        **settings, extra_body=LONG, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot
    texts = [choice.message.content for choice in whole.choices]
    assert [choice.message.content for choice in streamed.choices] == texts
    assert len(set(texts)) == 3
    assert [choice.message.role for choice in streamed.choices] == ["assistant"] * 3
    assert streamed.usage.completion_tokens == whole.usage.completion_tokens == 75


def test_completions_take_text_ids_and_lists(official, qwen):
    ids = qwen.tokenizer.encode_plain("Once <|im_end|>")
    settings = {"model": "tiny", "max_tokens": 9, "logprobs": 2, "extra_body": LONG}
    reply = official.completions.create(prompt="Once <|im_end|>", **settings)
    assert reply.prompt_token_ids == ids
    assert len(ids) == len("Once <|im_end|>")
    assert len(reply.choices[0].logprobs.token_logprobs) == 9
    several = official.completions.create(prompt=[[1, 2], ids], **settings)
    assert several.choices[1].token_ids == reply.choices[0].token_ids != several.choices[0].token_ids
    chunks = official.completions.create(prompt=ids, stream=True, **settings)
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[0].text


def test_logprobs_are_bounded(client, monkeypatch):
    monkeypatch.setattr("vergence_demo.api.intake.LOGPROB_ENTRIES", 60)
    reply = client.post(CHAT, json={"prompt": "Hi", "n": 2, "top_logprobs": 9, **LONG}).json()
    assert reply["usage"]["completion_tokens"] == 6
    assert "held to 3 tokens" in reply["notices"][0]


def test_token_bytes_spell_split_characters(qwen):
    tokenizer = qwen.tokenizer
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode_plain("a 猫\n🙂"))) == "a 猫\n🙂".encode()


@pytest.mark.parametrize("route", [CHAT, "/v1/completions"])
def test_skip_special_tokens_reaches_the_engine(client, qwen, route, monkeypatch):
    submit, forced = qwen.submit, [*qwen.tokenizer.encode("a"), qwen.tokenizer.id_of("<|im_start|>")]
    monkeypatch.setattr(qwen, "submit", functools.partial(submit, probe=Probe(forced)))
    for skip, text in ((None, "a"), (True, "a"), (False, "a<|im_start|>")):
        (choice,) = client.post(route, json={"prompt": "Hi", "max_tokens": 2, "skip_special_tokens": skip}).json()[
            "choices"
        ]
        assert (choice["message"]["content"] if route == CHAT else choice["text"]) == text


def test_a_bare_prompt_on_the_short_route_needs_no_model(client, qwen):
    reply = client.post("/chat/completions", json={"prompt": "Hello", "max_tokens": 6}).json()
    assert reply["choices"][0]["message"]["content"] == qwen.chat("Hello", max_tokens=6).text


def test_models_docs_and_metrics(official, client):
    assert [model.id for model in official.models.list()] == [official.models.retrieve("tiny").id] == ["tiny"]
    described = client.get("/openapi.json")
    assert "top_k" in json.dumps(described.json()["paths"][CHAT])
    assert "$defs" not in described.text
    assert client.get("/docs").status_code == 200
    client.post(CHAT, json={"prompt": "Hello", "max_tokens": 1})
    before = metric(client, 'vergence_tokens_total{kind="generated"}')
    client.post(CHAT, json={"prompt": "Hello", "max_tokens": 6, "ignore_eos": True})
    assert metric(client, 'vergence_tokens_total{kind="generated"}') == before + 6


@pytest.mark.parametrize(
    ("inside", "beside", "overall", "tokens"),
    [
        ({"max_pixels": 16 * 784}, {}, {}, 16),
        ({}, {"max_pixels": 25 * 784}, {"max_pixels": 784}, 25),
        ({}, {}, {"max_pixels": 36 * 784}, 36),
        ({"min_pixels": 144 * 784}, {}, {}, 144),
        ({}, {}, {"min_pixels": 10**12, "max_pixels": 10**13}, 256),
    ],
)
def test_pixel_limits_in_each_place(client, inside, beside, overall, tokens):
    part = {"type": "image_url", "image_url": {"url": data_url(PICTURE), **inside}, **beside}
    body = {"messages": [{"role": "user", "content": [part]}], "mm_processor_kwargs": overall, "max_tokens": 1}
    reply = client.post(CHAT, json=body).json()
    assert reply["usage"]["prompt_tokens_details"]["image_tokens"] == tokens
    assert "resized from 280x280" in reply["notices"][0]


@pytest.mark.parametrize(
    "field",
    [
        *({"tools": [{"type": "function"}]}, {"response_format": {"type": "yaml"}}, {"logit_bias": {"1": 500}}),
        *({"modalities": ["audio"]}, {"best_of": 2}, {"min_p": 2}, {"made_up": 1}, {"temperature": "1"}, {"n": 0}),
        *({"mm_processor_kwargs": {"do_resize": False}}, {"top_logprobs": 99}, {"prompt": "besides messages"}),
    ],
    ids=lambda field: next(iter(field)),
)
def test_a_field_that_is_unsupported_or_wrong_is_named(official, field):
    with pytest.raises(openai.BadRequestError, match=next(iter(field))) as refusal:
        official.chat.completions.create(model="tiny", messages=ask("Hi"), extra_body=field)
    assert refusal.value.type == "invalid_request_error"


def test_a_refusal_names_all_its_fields_at_once(client):
    body = {"prompt": "Hi", "functions": [{}], "best_of": 2, "stream_options": {"odd": 1}, "top_p": "1", "n": 0}
    error = client.post(CHAT, json=body).json()["error"]
    assert all(name in error["message"] for name in ("functions", "best_of", "stream_options.odd", "top_p:", "n:"))
    assert "Use tools" in error["message"]
    crowd = client.post(CHAT, json={"prompt": "Hi"} | {f"field{number}": 1 for number in range(20_000)})
    assert crowd.status_code == 400 and len(crowd.text) < 2000


def test_fields_that_ask_for_nothing_pass(client):
    neutral = {"tools": [], "tool_choice": "none", "logit_bias": {}, "user": "a", "audio": None, "stop": None}
    neutral |= {"store": True, "service_tier": "flex", "prompt_cache_retention": "24h", "verbosity": "medium"}
    neutral |= {"stream_options": {"include_obfuscation": False}, "cache_control": {"type": "ephemeral"}}
    history = [*ask("Hi"), {"role": "assistant", "content": "Yes?", "tool_calls": None, "annotations": []}, *ask("Hi")]
    assert client.post(CHAT, json={"messages": history, "max_tokens": 1, **neutral}).status_code == 200


def test_typed_errors(official, client):
    with pytest.raises(openai.NotFoundError, match="runs 'tiny'"):
        official.chat.completions.create(model="gpt-4", messages=ask("Hi"))
    with pytest.raises(openai.BadRequestError, match="text tokens and 4352 image tokens") as refusal:
        official.chat.completions.create(model="tiny", messages=ask(*[data_url(noise(448, 448))] * 17), stream=True)
    assert refusal.value.code == "context_length_exceeded"
    for response in (client.get(CHAT), client.post("/v1/embeddings"), client.post(CHAT, content=b"{")):
        assert 400 <= response.status_code < 500
        assert set(response.json()["error"]) == {"message", "type", "param", "code"}


def test_a_failure_after_acceptance_is_a_typed_error_too(official, monkeypatch):
    rows = Encoder.rows
    monkeypatch.setattr(Encoder, "rows", lambda *arguments: rows(*arguments) * float("nan"))
    request = {"model": "tiny", "messages": ask("Poisoned", data_url(noise(40, 40, 99)))}
    with pytest.raises(openai.InternalServerError, match="NaN"):
        official.chat.completions.create(**request)
    with pytest.raises(openai.APIError, match="NaN"):
        list(official.chat.completions.create(**request, stream=True))


def test_a_full_queue_answers_429(start, tiny):
    with start(tiny("qwen2_vl"), max_batch_size=1, max_queue=1) as engine, serving(engine) as client:
        official = openai_client(client)
        one, two = (engine.stream(words, ignore_eos=True) for words in ("One", "Two"))
        with one, two, pytest.raises(openai.RateLimitError, match="queue is full"):
            official.completions.create(model=str(tiny("qwen2_vl")), prompt="Three")
        assert_no_block_lost(engine)
        assert client.post(CHAT, json={"prompt": "Never fits", "n": 3}).status_code == 400
        assert client.post(CHAT, json={"prompt": "Four", "max_tokens": 1}).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_its_generation(client, qwen, stream):
    replies, body = [], json.dumps({"prompt": "Go on.", "ignore_eos": True, "stream": stream, "n": 2})
    qwen.observe(replies.append)
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: qwen.stats().running == 2)
    assert_no_block_lost(qwen)
    assert [reply.finish_reason for reply in eventually(lambda: replies[1:] and replies)] == ["cancelled"] * 2


@pytest.fixture
def picture_host():
    """Serves a picture, and at /to/URL a redirect. Yields its host:port and the paths that were asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path.startswith("/to/") else 200)
            self.send_header("Location", self.path.removeprefix("/to/"))
            self.end_headers()
            self.wfile.write(saved(PICTURE))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_addresses_and_paths_need_the_operators_leave(client, qwen, picture_host, tmp_path):
    def fetch(client, url):
        content = [{"type": "image_url", "image_url": {"url": str(url)}}]
        reply = client.post(CHAT, json={"messages": [{"role": "user", "content": content}], "max_tokens": 4, **LONG})
        return reply.json()["error"]["message"] if reply.is_error else reply.json()["choices"][0]["token_ids"]

    (host, asked), folder = picture_host, tmp_path / "open"
    folder.mkdir()
    for path in (folder / "a.png", tmp_path / "private.png"):
        PICTURE.save(path)
    (folder / "link.png").symlink_to(tmp_path / "private.png")
    assert "--allow-media-host" in fetch(client, f"http://{host}/a.png")
    assert "--allow-media-folder" in fetch(client, folder / "a.png")
    assert not asked

    expected = fetch(client, data_url(PICTURE))
    with serving(qwen, media_hosts=(host,), media_folders=(folder,)) as lenient:
        for url in (
            f"http://{host}/a",
            f"http://{host}/to/http://{host}/b",
            folder / "a.png",
            (folder / "a.png").as_uri(),
        ):
            assert fetch(lenient, url) == expected
        other_name = host.replace("127.0.0.1", "localhost")
        assert "--allow-media-host" in fetch(lenient, f"http://{host}/to/http://{other_name}/secret")
        assert "/secret" not in asked
        for path in (tmp_path / "private.png", folder / ".." / "private.png", folder / "link.png"):
            assert "--allow-media-folder" in fetch(lenient, path)
