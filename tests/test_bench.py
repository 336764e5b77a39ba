"""`vergence bench`: that each row is there and means what it says. No test judges a speed."""

import itertools
import json
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from huggingface_hub.constants import HF_HOME
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.quantized import dense
from support.servers import serving
from vergence import Engine, Options, SetupError, write_random_checkpoint
from vergence.ceilings import Ceilings, _best_rate, _Probe, measure_ceilings
from vergence.costs import Costs
from vergence_demo.bench import own_server
from vergence_demo.bench.rows import ROWS
from vergence_demo.bench.workload import Workload

ON_CPU = ("--device", "cpu", "--gpu-memory", "2GiB", "--repeats", 1)
TEXT_ROWS = ["text", "text_top_p", "text_penalty", "text_logprobs", "text_schema", "text_max_length"]
TEXT_ROWS += ["text_threads", "wide_text", "wide_top_p"]


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    """Few and short requests, with the rows that only a GPU gets by default, and ceilings that nothing reaches."""
    sizes = {"reply_tokens": 4, "text_batch": 3, "wide_batch": 5, "long_batch": 5, "long_reply_tokens": 9}
    sizes["record_tokens"] = 2
    text = {"text_prompt_tokens": 200, "text_reply_tokens": 9}
    work = replace(Workload.for_any_model(False), **sizes, **text, small_picture=(448, 448))
    monkeypatch.setattr(Workload, "for_any_model", lambda on_gpu: work)
    monkeypatch.setattr("vergence.costs.measure_ceilings", lambda *_: Ceilings(1e13, 1e15))


def rows_of(text):
    return {row["name"]: row for row in json.loads(text)["rows"]}


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(("family", "left_out"), [("gemma3", True), ("smolvlm", False)])
def test_a_limit_says_so_if_it_leaves_out_the_tower(vergence, tiny, family, left_out):
    flags = ("--rows", "first_token", "--no-reference", "--json")
    status, out, _ = vergence("bench", "--model", tiny(family), *ON_CPU, *flags)
    assert (status, any("leave out the vision tower" in note for note in json.loads(out)["notes"])) == (0, left_out)


def test_an_engine_that_computes_in_fp8_is_held_to_that_ceiling(start, tmp_path, monkeypatch):
    dense(tmp_path)
    probed = []
    monkeypatch.setattr("vergence.costs.measure_ceilings", lambda device, dtypes: probed.append(dtypes))
    with start(tmp_path, quantization="fp8") as engine:
        for has_kernels in (False, True):
            loaded = [replace(engine._model.loaded[0], fp8_arithmetic=has_kernels)]
            Costs(replace(engine._model, loaded=loaded)).ceilings()
    assert probed == [{torch.float32}, {torch.float32, torch.float8_e4m3fn}]


def test_text_rows_send_what_their_titles_say(vergence, tiny, monkeypatch):
    stream, sent, replies = Engine.stream, [], []

    def spy(engine, messages, streamed=True, schema=None, **settings):
        if not sent:
            engine.observe(replies.append)
        sent.append((engine.sampling(settings), threading.current_thread(), schema))
        return stream(engine, messages, streamed=streamed, schema=schema, **settings)

    monkeypatch.setattr(Engine, "stream", spy)
    asked = ",".join(row for row in TEXT_ROWS if ROWS[row].baseline)
    status, out, err = vergence("bench", "--model", tiny("qwen2_vl"), *ON_CPU, "--rows", asked, "--json")
    rows = rows_of(out)
    assert (status, list(rows)) == (0, TEXT_ROWS), err
    for row in rows.values():
        assert row["share"] == row["figure"] / (rows[row["baseline"]]["figure"] if row["baseline"] else row["limit"])
        assert row["limit"] is None or row["limit"] >= row["figure"]

    def kind(request):
        s, thread, schema = request
        drawn = "schema" if schema else "greedy" if s.greedy else (s.temperature, s.top_p, max(s.top_k, 0))
        return drawn, s.presence_penalty, s.top_logprobs, thread is threading.main_thread()

    timed = itertools.groupby((request for request in sent if request[0].max_tokens == 9), kind)
    assert [(*key, len(list(group))) for key, group in timed] == [
        ("greedy", 0, 0, True, 3),
        ((0.7, 0.8, 0), 0, 0, True, 3),
        ((0.7, 0.8, 20), 1.5, 0, True, 3),
        ("greedy", 0, 5, True, 3),
        ("schema", 0, 0, True, 6),
        ("greedy", 0, 0, False, 3),
        ("greedy", 0, 0, True, 5),
        ((0.7, 0.8, 0), 0, 0, True, 5),
    ]
    assert {len(reply.prompt_token_ids) for reply in replies} == {json.loads(out)["request"]["text_tokens"]}
    assert len({tuple(reply.prompt_token_ids) for reply in replies}) == len(sent)


@pytest.mark.slow
def test_a_real_tokenizer_gets_120_tokens_and_no_shared_block(skeleton):
    tokenizer = AutoTokenizer.from_pretrained(skeleton("qwen2-vl-2b"))

    def ids(messages):
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    request = Workload(reply_tokens=1, batch=1, text_batch=64).text_requests(lambda messages: len(ids(messages)))
    prompts = [ids(request()) for _ in range(64)]
    assert {len(prompt) for prompt in prompts} == {120}
    assert len({tuple(prompt[:16]) for prompt in prompts}) == 64


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--max-batch-size", 4), "--max-batch-size must be at least 5"),
        (("--num-blocks", 24), "the KV cache must have"),
        (("--max-new-tokens", 8), "--max-new-tokens must be at least 9"),
        (("--max-model-len", 208), "the context must have"),
    ],
)
def test_a_row_without_room_is_skipped_with_those_that_need_it(vergence, tiny, flags, words):
    status, out, err = vergence("bench", "--model", tiny("gpt2"), *ON_CPU, *flags, "--rows", "wide_top_p", "--json")
    assert (status, rows_of(out)) == (0, {}), err
    assert any(note.startswith(f"Skipped wide_text, wide_top_p: {words}") for note in json.loads(out)["notes"])


def test_a_limit_that_was_passed_is_not_shown(vergence, tiny, monkeypatch):
    monkeypatch.setattr("vergence.costs.measure_ceilings", lambda *_: Ceilings(1e3, 1e15))
    _, out, _ = vergence("bench", "--model", tiny("gpt2"), *ON_CPU, "--rows", "decode", "--no-reference", "--json")
    assert [rows_of(out)["decode"][key] for key in ("limit", "share")] == [None, None]
    assert "decode has no limit" in json.loads(out)["notes"][0]


def test_a_ceiling_outlasts_a_disturbance_and_a_slow_probe(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("vergence.ceilings.time.perf_counter", lambda: clock[0])

    def probe(seconds):
        return _Probe(lambda: clock.__setitem__(0, clock[0] + seconds * (2 if clock[0] < 0.3 else 1)), 1)

    assert _best_rate([probe(0.004), probe(0.002)], torch.device("cpu")) == pytest.approx(500)


@pytest.mark.slow
def test_the_probes_run_on_a_cpu(monkeypatch):
    monkeypatch.setattr("vergence.ceilings._SECONDS", 0)
    bandwidth, arithmetic = measure_ceilings(torch.device("cpu"), [torch.float32])
    assert 1e7 < bandwidth < 1e13 and 1e7 < arithmetic < 1e15


def test_costs_agree_with_what_pytorch_counts_in_transformers(tiny):
    with Engine(tiny("gpt2"), device="cpu", dtype="float32", gpu_memory="2GiB", attention="sdpa") as engine:
        costs, prompt = engine.estimate.costs, engine.prepare_completion(list(range(40)))
    model = AutoModelForCausalLM.from_pretrained(tiny("gpt2"), dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        with FlopCounterMode(display=False) as prefill:
            cache = model(torch.tensor([prompt.token_ids]), logits_to_keep=1).past_key_values
        with FlopCounterMode(display=False) as step:
            model(torch.tensor([[1]]), cache)
    masked = prefill.get_flop_counts()["Global"][torch.ops.aten.bmm] / 2  # it also computes the pairs that it masks
    assert costs.prefill(prompt).flop == prefill.get_total_flops() - masked
    assert costs.step(41).flop == step.get_total_flops()
    kept = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert costs.step(41, requests=3).bytes - costs.step(0).bytes == 3 * kept
    assert costs.step(0).bytes <= sum(weight.nbytes for weight in model.parameters())


def test_a_faulty_checkpoint_gets_its_remedy(vergence, tiny_copy):
    (folder := tiny_copy("gpt2")).joinpath("model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    status, out, err = vergence("bench", "--model", folder, *ON_CPU)
    assert (status, out) == (2, "")
    assert "git lfs pull" in err


def test_random_weights_never_overwrite_files(tiny, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(SetupError, match="empty folder"):
        write_random_checkpoint(Options(model=str(tiny("gpt2")), device="cpu"), tmp_path)
    assert (tmp_path / "config.json").read_text() == "mine"


def test_the_first_start_finds_no_kernels_but_the_same_downloads(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(own_server, "_server", contextmanager(lambda options, environment: (yield environment)))
    with own_server.serving(Options()) as warm, own_server.serving(Options(), compiled_kernels=False) as cold:
        assert warm["TRITON_CACHE_DIR"] == str(tmp_path) != cold["TRITON_CACHE_DIR"]
        assert [list(Path(cold[name]).iterdir()) for name in ("TRITON_CACHE_DIR", "XDG_CACHE_HOME")] == [[], []]
        assert cold["HF_HOME"] == HF_HOME


def test_the_plot_draws_limits_and_baselines(vergence, tiny, tmp_path):
    flags = ("--rows", "decode,text_top_p", "--no-reference", "--save", saved := tmp_path / "bench.json")
    _, table, _ = vergence("bench", "--model", tiny("qwen2_vl"), *ON_CPU, *flags)
    assert "% of limit" in table and "% of text" in table
    tool = Path(__file__).parents[1] / "tools" / "plot_bench.py"
    drawn = subprocess.run([sys.executable, tool, f"tiny={saved}"], capture_output=True, check=True).stdout
    words = " ".join(ElementTree.fromstring(drawn).itertext())
    for row in rows_of(saved.read_text()).values():
        assert row["title"] in words and f"{row['share']:.0%}" in words


@pytest.mark.slow
def test_a_server_without_gradio_reads_random_weights_from_files(vergence, tiny_copy, tmp_path, monkeypatch):
    (folder := tiny_copy("qwen2_vl")).joinpath("model.safetensors").unlink()
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    (tmp_path / "gradio.py").write_text("raise ImportError('Gradio is not installed')")
    monkeypatch.chdir(tmp_path)  # `python -m` looks here first

    def only_the_first_is_real(options, compiled_kernels=True):
        return own_server.serving(options) if compiled_kernels else nullcontext(own_server.Started("", "", 12.5))

    monkeypatch.setattr("vergence_demo.bench.run.serving", only_the_first_is_real)
    status, out, err = vergence("bench", "--model", folder, "--random-weights", *ON_CPU, "--no-reference", "--json")
    rows = rows_of(out)
    assert status == 0, err
    assert list(rows) == [row for row in ROWS if not row.startswith("large_")]
    assert rows["first_start"]["figure"] == 12.5
    assert rows["text_http"]["share"] == rows["text_http"]["figure"] / rows["text_top_p"]["figure"]
    assert rows["http"]["share"] == rows["http"]["figure"] / rows["files"]["figure"]
    assert not list(scratch.glob("vergence-*"))


@pytest.mark.slow
def test_a_family_without_a_class_in_transformers_or_a_system_role_has_its_rows(vergence, oracle):
    status, out, _ = vergence("bench", "--model", oracle("minicpm-v-2"), *ON_CPU, "--rows", "first_token,text")
    assert status == 0
    assert "transformers has no class for MiniCPM" in out
    assert "3 text requests, greedy" in out
    assert "transformers' best" not in out


@pytest.mark.slow
def test_an_endpoint_gets_the_requests_and_the_key(vergence, qwen, tiny):
    flags = ("--model", tiny("qwen2_vl"), "--device", "cpu", "--repeats", 1, "--json")
    with serving(qwen, api_key="sesame") as client:
        refused, _, err = vergence("bench", "--endpoint", client.base_url, *flags)
        status, out, _ = vergence("bench", "--endpoint", client.base_url, "--endpoint-key", "sesame", *flags)
    assert (refused, status) == (2, 0)
    assert "401" in err
    assert list(rows_of(out)) == ["decode", "first_token", "small_first_token", "follow_up", "http", "text_http"]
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
        (("--rows", "decode,follow_up", "--reference-rows", "follow_up"), "no row 'follow_up' here. It has: decode"),
        (("--reference-rows", "decode", "--no-reference"), "needs transformers' side"),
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
