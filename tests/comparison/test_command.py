"""`vergence compare`, against our engine and against servers."""

import json
import socket
import sys

import pytest
from safetensors.torch import load_file, save_file

from support.requests import CAT, eventually
from support.servers import Command, serving

pytestmark = pytest.mark.slow


@pytest.fixture
def damaged(tiny_copy):
    weights = load_file((folder := tiny_copy("qwen2_vl")) / "model.safetensors")
    weights["model.layers.0.mlp.up_proj.weight"] *= 1.02
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_exit_status_json_and_saved_files(vergence, tiny, damaged, tmp_path):
    question = ("compare", "--prompt", "What?", "--image", CAT, "--max-pixels", 20_000, "--max-new-tokens", 5, "--json")
    status, out, _ = vergence(*question, "--model", tiny("qwen2_vl"), "--save", tmp_path / "a.json")
    assert (status, json.loads(out)["verdict"], json.loads(out)["first_stage"]) == (0, "identical", None)
    assert set(json.loads(out)["stages"][0]) == {"name", "error", "noise"}
    assert vergence("compare", "--saved", tmp_path / "a.json", "--json")[:2] == (0, out)

    status, out, _ = vergence(
        *question, "--model", damaged, "--reference", tiny("qwen2_vl"), "--save", tmp_path / "b.json"
    )
    assert (status, json.loads(out)["first_stage"]) == (1, "decoder.0")
    status, out, _ = vergence("compare", "--saved", tmp_path / "a.json", "--saved", tmp_path / "b.json")
    assert (status, "mismatch at decoder.0" in out) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Give --prompt"),
        (["--saved", "README.md"], "not a saved comparison"),
        (["--prompt", "a", "--save", "README.md"], "must be a new file"),
        (["--prompt", "a", "--reference-dtype", "int8"], "--reference-dtype"),
        (["--prompt", "a", "--reference-python", "./none"], "not a program"),
        (["--prompt", "a", "--max-new-tokens", "9999"], "1 to 512"),
        (["--prompt", "a", "--endpoint", "unused", "--tp", "2"], "--tp does not apply"),
    ],
)
def test_a_mistake_gets_one_line(vergence, arguments, cause):
    status, out, err = vergence("compare", *arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err


def against(vergence, url, model, *flags):
    question = ("--prompt", "What?", "--max-new-tokens", 8, "--json", "--model", model)
    status, out, err = vergence("compare", *question, "--endpoint", url, *flags)
    assert status < 2, err
    return json.loads(out)


def test_a_server_that_shows_ids_and_logprobs(vergence, qwen, tiny, damaged, start):
    with serving(qwen, served_model_name="m") as client:
        assert against(vergence, client.base_url, tiny("qwen2_vl"), "--endpoint-model", "m")["verdict"] == "identical"
        report = against(vergence, f"{client.base_url}/v1", damaged, "--endpoint-model", "m")
        assert (report["verdict"], report["first_stage"]) == ("mismatch", "logits")
        assert "does not show pixels" in report["notes"][0]
    with start(tiny("qwen2_vl"), max_pixels=10_000) as engine, serving(engine) as client:
        assert against(vergence, client.base_url, tiny("qwen2_vl"), "--image", CAT)["first_stage"] == "tokens"


def test_transformers_own_server(vergence, tiny_copy):
    weights = load_file((folder := tiny_copy("smolvlm")) / "model.safetensors")
    weights["lm_head.weight"][94:] = 0  # printable ASCII only, since this server shows nothing but text
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    flags = ("--host", "127.0.0.1", "--port", port, "--device", "cpu")
    with Command(sys.executable, "-m", "transformers.cli.transformers", "serve", *flags) as server:

        def is_up():
            assert server.process.poll() is None, server.output
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        eventually(is_up, seconds=120)
        report = against(vergence, f"http://127.0.0.1:{port}", folder, "--image", CAT)
    assert report["verdict"] == "identical", report["summary"]
    assert report["engine"]["prompt_tokens"] == report["reference"]["prompt_tokens"]
    assert "the prompt's token ids" in report["notes"][0]
