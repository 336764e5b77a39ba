"""`vergence bench`: that each row is there and means what it says. No test judges a speed."""

import json
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.servers import serving

ON_CPU = ("--device", "cpu", "--gpu-memory", "2GiB", "--repeats", 1)


def rows_of(text):
    return {row["name"]: row for row in json.loads(text)["rows"]}


@pytest.mark.parametrize("family", ["smolvlm", "gpt2"])
def test_rows_stand_beside_transformers_and_the_limit(vergence, tiny, tmp_path, family):
    flags = ("--rows", "decode,first_token,batch", "--json", "--save", saved := tmp_path / "bench.json")
    status, out, err = vergence("bench", "--model", tiny(family), *ON_CPU, *flags)
    rows = rows_of(out)
    assert (status, list(rows), saved.read_text()) == (0, ["decode", "first_token", "batch"], out)
    assert json.loads(out)["reference"]["dtype"] == "float32"
    for name, row in rows.items():
        assert row["ratio"] == row["figure"] / row["transformers"]
        assert row["share"] == pytest.approx((row["figure"] / row["limit"]) ** (1 if name == "decode" else -1))
        assert f"{name}: " in err


def test_a_server_without_gradio_reads_random_weights_from_files(vergence, tiny_copy, tmp_path, monkeypatch):
    (folder := tiny_copy("qwen2_vl")).joinpath("model.safetensors").unlink()
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    (tmp_path / "gradio.py").write_text("raise ImportError('Gradio is not installed')")
    monkeypatch.chdir(tmp_path)  # `python -m` looks here first
    status, out, err = vergence("bench", "--model", folder, "--random-weights", *ON_CPU, "--no-reference", "--json")
    rows = rows_of(out)
    assert status == 0, err
    assert list(rows) == ["decode", "first_token", "batch", "follow_up", "prepare", "files", "http", "ready"]
    assert rows["http"]["share"] == rows["http"]["figure"] / rows["files"]["figure"]
    assert not list(scratch.glob("vergence-*"))


def test_a_family_that_transformers_lacks_has_no_column(vergence, oracle):
    status, out, _ = vergence("bench", "--model", oracle("internvl2-8b"), *ON_CPU, "--rows", "first_token")
    assert status == 0
    assert "transformers has no class for InternVL" in out
    assert "transformers' best" not in out


def test_an_endpoint_gets_the_requests_and_the_key(vergence, qwen, tiny):
    flags = ("--model", tiny("qwen2_vl"), "--device", "cpu", "--repeats", 1, "--json")
    with serving(qwen, api_key="sesame") as client:
        refused, _, err = vergence("bench", "--endpoint", client.base_url, *flags)
        status, out, _ = vergence("bench", "--endpoint", client.base_url, "--endpoint-key", "sesame", *flags)
    assert (refused, status) == (2, 0)
    assert "401" in err
    assert list(rows_of(out)) == ["decode", "first_token", "follow_up", "http"]
    assert "sesame" not in out


@contextmanager
def plain_server():
    """Knows only OpenAI's own fields, and reports no usage."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(400 if "ignore_eos" in body else 200)
            self.end_headers()
            for delta in ({"role": "assistant", "content": ""}, *[{"content": "a"}] * min(3, body["max_tokens"])):
                self.wfile.write(f"data: {json.dumps({'choices': [{'delta': delta}]})}\r\n\r\n".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_an_endpoint_that_refuses_extensions_is_measured_without_them(vergence):
    with plain_server() as url:
        status, out, _ = vergence("bench", "--endpoint", url, "--endpoint-model", "[any]", "--device", "cpu")
    assert status == 0
    assert all(words in out for words in ("[any]", "only without ignore_eos", "no usage", "4 streaming clients"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--rows", "decode,speed"), "no row 'speed'"),
        (("--compile", "some"), "none, decode, all"),
        (("--endpoint-key", "k"), "need --endpoint"),
        (("--endpoint", "nowhere"), "must be an address"),
        (("--endpoint", "nowhere", "--tp", 2), "only --model and --device"),
    ],
)
def test_bad_flags_are_refused(vergence, flags, words):
    status, _, err = vergence("bench", *flags)
    assert status == 2
    assert words in err
