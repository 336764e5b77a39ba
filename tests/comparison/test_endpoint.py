"""What servers of all sorts might answer, from a stand-in that alters our own engine's reply."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from safetensors.torch import load_file, save_file

from support.tiny import edit_json
from vergence import ComparisonError, Options, ReferenceOptions, compare_endpoint

pytestmark = pytest.mark.slow
LENGTH = 6


@pytest.fixture(scope="module")
def model(start, tiny, tmp_path_factory):
    """Writes printable ASCII and spaces only, and starts with a space. Returns its folder and its reply."""
    folder = tmp_path_factory.mktemp("ascii")
    for file in tiny("qwen2_vl").iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    weights = load_file(folder / "model.safetensors")
    head = weights["lm_head.weight"]
    head[94:] = 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with start(folder) as engine:
        first, [space] = (
            engine.chat("What?", max_tokens=1, temperature=0).token_ids[0],
            engine.tokenizer.encode(" "),
        )
    head[[first, space]] = head[[space, first]]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "generation_config.json", do_sample=False)
    with start(folder) as engine:
        reply = engine.chat("What?", max_tokens=LENGTH, temperature=0)
    assert reply.text.startswith(" ")
    return folder, reply


@pytest.fixture
def answered(model):
    def compare(content="", status=200, body=None, **choice):
        choice = {"message": {"content": content}, "finish_reason": "length"} | choice
        payload = body or json.dumps({"choices": [choice]}).encode()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                self.rfile.read(int(self.headers["content-length"]))
                self.send_response(status)
                self.end_headers()
                self.wfile.write(payload)

        with HTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            options = Options.parse(model=model[0], max_new_tokens=LENGTH, device="cpu")
            try:
                url = f"http://127.0.0.1:{server.server_port}"
                return compare_endpoint(url, None, "What?", options, ReferenceOptions(), lambda *_: None)
            finally:
                server.shutdown()

    return compare


def test_text_alone_even_stripped_or_in_parts(answered, model):
    text = model[1].text
    for content in (text, text.strip(), [{"type": "text", "text": text}]):
        comparison = answered(content)
        assert (comparison.verdict, comparison.engine.token_ids) == ("identical", model[1].token_ids)
    assert "log-probabilities" in comparison.notes[0]


def test_a_wrong_token_is_found_behind_a_stripped_space(answered, model):
    comparison = answered(model[1].text[1:4] + "\t\t")
    assert (comparison.verdict, comparison.first_stage, comparison.parting) == ("mismatch", "logits", 4)


@pytest.mark.parametrize("kept", [0, 3])
def test_stopping_too_soon_is_a_mismatch(answered, model, kept):
    comparison = answered(model[1].text[:kept], finish_reason="stop")
    assert (comparison.verdict, comparison.first_stage, comparison.parting) == ("mismatch", "logits", kept)


def test_a_reply_that_the_server_cut_short_is_not_called_rounding(answered, model):
    assert "cut off after 3 tokens" in answered(model[1].text[:3], token_ids=model[1].token_ids[:3]).summary


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ({"body": b"<html>"}, "not an OpenAI chat completion"),
        ({"body": b'{"choices": []}'}, "not an OpenAI chat completion"),
        ({"content": "\ud800"}, "not an OpenAI chat completion"),
        ({"content": None}, "reply is empty"),
        ({"status": 401, "body": b"no"}, "401.*VERGENCE_ENDPOINT_KEY"),
        ({"content": "a", "token_ids": [10**6]}, "does not have. Check --model"),
        ({"content": "a", "logprobs": {"content": [{"logprob": float("nan")}]}}, "not finite"),
    ],
)
def test_a_reply_that_cannot_be_judged_is_refused_by_cause(answered, answer, cause):
    with pytest.raises(ComparisonError, match=cause):
        answered(**answer)
