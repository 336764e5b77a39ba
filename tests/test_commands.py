"""The commands, as users type them."""

import importlib.metadata
import shutil
import socket
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from support.processes import ranks_of
from support.requests import CAT, GPT2, ROOT, ask, data_url
from support.servers import Command, app, client_of
from support.tiny import edit_json
from vergence import Options
from vergence.checkpoint import Checkpoint
from vergence.families import family_of
from vergence.models.decoder.spec import shard
from vergence.models.loading.weights import parameters


def test_chat_prints_the_answer_alone_on_standard_output(vergence, tiny, qwen):
    flags = ("--model", tiny("qwen2_vl"), "--max-new-tokens", 12, "--max-pixels", 50_000, "--dtype=fp32")
    status, out, err = vergence("chat", "--prompt", "What?", "--image", CAT, *flags)
    assert (status, out) == (0, qwen.chat(ask(CAT, "What?"), max_tokens=12, max_pixels=50_000).text + "\n")
    assert all(line in err for line in ("Attention: ", "Memory: ", "KV cache", "Image 1 was resized"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model", "not a hub id"], "'not a hub id' is not a folder"),
        (["--model", "./nowhere"], "no folder ./nowhere"),
        (["--image", "nowhere.png"], "nowhere.png"),
        (["--image", "README.md"], "README.md is not an image"),
        (["--prediction", "nowhere.txt"], "--prediction nowhere.txt cannot be read"),
        (["--dtype", "int4"], "Unknown --dtype 'int4'"),
        (["--tp", "two"], "Invalid value for '--tp'"),
        (["--tp", "0"], "--tp must be"),
        (["--gpu-memory", "8"], "neither a fraction"),
        (["--device", "cpu", "--attention", "flash-attn"], "flash-attn needs a CUDA GPU"),
        (["--max-model-len", "99999"], "4096 positions"),
        (["--min-pixels", "9000", "--max-pixels", "8000"], "--min-pixels 9000 is above"),
        (["--audio", "a.wav"], "a.wav cannot be read"),
        (["--audio", "tests/oracles/vita-1.5/inputs/question.wav"], "not audio"),
        (["--audio-dither", "0"], "takes no audio"),
        (["--frobnicate"], "--frobnicate"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(vergence, tiny, arguments, cause):
    status, out, err = vergence("chat", "--prompt", "Hi", "--model", tiny("qwen2_vl"), *arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1), err
    assert cause in err


def test_an_unsupported_architecture_is_named(vergence, tiny_copy):
    edit_json((folder := tiny_copy("gpt2")) / "config.json", model_type="mamba")
    status, _, err = vergence("serve", "--model", folder, "--port", 0)
    assert (status, len(err.splitlines())) == (2, 1)
    assert "'mamba'" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["./one", "--model", "./other"], "Two models are named"),
        (["./nowhere"], "no folder ./nowhere"),
        (["--log-level", "loud"], "Unknown --log-level"),
        (["--allow-origin", "app.example"], "--allow-origin takes"),
        (["--allow-origin", "https://app.example/path"], "--allow-origin takes"),
        (["--drain-timeout", "-1"], "--drain-timeout must"),
        (["--api-key", "a", "--api-key", " "], "--api-key is empty"),
        (["--api-key-file", "nowhere"], "cannot be read"),
        (["--host-memory", "lots"], "is not a size"),
    ],
)
def test_a_mistake_in_serving_gets_one_line_and_status_2(vergence, arguments, cause):
    status, out, err = vergence("serve", "--port", 0, *arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1), err
    assert cause in err


@pytest.mark.parametrize("command", [[], ["serve"]])
def test_the_version(vergence, command):
    assert vergence(*command, "--version") == (0, f"vergence {importlib.metadata.version('vergence')}\n", "")


def test_a_key_from_the_environment_is_one_key(vergence, monkeypatch):
    sites = []
    monkeypatch.setenv("VERGENCE_API_KEY", "open sesame")
    monkeypatch.setattr("vergence_demo.server.serve_until_stopped", lambda _, site, *__: sites.append(site))
    vergence("serve")
    vergence("serve", "--api-key", "a", "--api-key", "b")
    assert [site.api_keys for site in sites] == [{"key-1": "open sesame"}, {"key-1": "a", "key-2": "b"}]


def test_a_busy_port_is_named_before_the_model_is_looked_at(vergence):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        status, _, err = vergence("serve", "--model", "./nowhere", "--port", busy.getsockname()[1])
    assert status == 2
    assert "Choose another --host or --port" in err


@pytest.mark.slow
@pytest.mark.real_weights
def test_gpt2_on_two_ranks_starts_with_the_blocks_that_fit():
    flags = ("--num-blocks", 1024, "--block-size", 256, "--max-batch-size", 32, "--max-new-tokens", 512)
    with app("--model", GPT2, "--tp", 2, *flags, "--gpu-memory", "6GiB") as server, client_of(server.url()) as client:
        reply = client.post("/chat/completions", json={"prompt": "tell me a story", "stream": False, "max_tokens": 50})
        assert reply.json()["usage"]["completion_tokens"] == 50
        assert "of the 1,024 blocks asked for fit in memory" in server.output


@pytest.mark.slow
@pytest.mark.real_weights
def test_the_default_model_answers_about_a_photograph_on_two_cpu_ranks():
    with app("--tp", 2, "--device", "cpu") as server, client_of(server.url()) as client:
        question = {"messages": ask(data_url(CAT.read_bytes()), "What animal is this?"), "max_tokens": 16}
        reply = client.post("/v1/chat/completions", json=question | {"mm_processor_kwargs": {"max_pixels": 512**2}})
        assert "cat" in reply.json()["choices"][0]["message"]["content"].lower()
        assert len(ranks_of(server.process.pid)) == 2


@pytest.mark.slow
@pytest.mark.real_weights
@pytest.mark.parametrize("model", [GPT2, Options.DEFAULT_MODELS["cpu"]])
@pytest.mark.parametrize("deterministic", [False, True])
def test_each_of_two_ranks_holds_at_most_60_percent_of_the_decoder(model, deterministic):
    family = family_of(Checkpoint(model))
    places = [(0, 1), (0, 2), (1, 2)]
    whole, *halves = (parameters(family.tables(shard(family.decoder, *at, deterministic))[0]) for at in places)
    assert max(halves) <= 0.6 * whole


@pytest.mark.slow
def test_an_installed_copy_answers(tiny, tmp_path, monkeypatch):
    """The new environment borrows this one's libraries, but not its editable link to the checkout."""

    def call(*command, cwd=tmp_path):
        return subprocess.run(list(map(str, command)), cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout

    monkeypatch.delenv("PYTHONPATH", raising=False)
    copy, environment = tmp_path / "copy", tmp_path / "environment"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist"))
    call(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, copy)
    for step in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@example.org", "commit", "-m."]):
        call("git", *step, cwd=copy)
    call(sys.executable, "-m", "venv", "--without-pip", environment)
    python = environment / "bin/python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", f"git+{copy.as_uri()}")
    shutil.rmtree(copy)
    (packages,) = environment.glob("lib/*/site-packages")
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:  # so what holds for this copy holds for the wheel
        built = {name: wheel.read(name) for name in wheel.namelist() if not name.endswith("/RECORD")}
    installed = [file for file in packages.glob("vergence*/**/*.*") if file.suffix != ".pyc"]
    assert {file.name for file in installed} - {Path(name).name for name in built} == {"direct_url.json"}
    assert [name for name, content in built.items() if (packages / name).read_bytes() != content] == []
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = call(python, "-c", "import vergence_kernels; print(vergence_kernels.__file__)")
    assert Path(where.strip()).is_relative_to(environment)

    command, flags = environment / "bin/vergence", ("--model", tiny("smolvlm"), "--max-new-tokens", 8)
    printed = call(command, "chat", "--prompt", "What?", "--image", CAT, *flags)
    with Command(command, "serve", "--port", 0, *flags, cwd=tmp_path) as server, client_of(server.url()) as client:
        reply = client.post("/v1/chat/completions", json={"messages": ask(data_url(CAT.read_bytes()), "What?")}).json()
        assert reply["choices"][0]["message"]["content"] + "\n" == printed
        assert "Vergence" in client.get("/").text
