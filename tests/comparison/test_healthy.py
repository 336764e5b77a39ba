"""No false alarms, whatever the family, the dtypes, the ranks and the reference's habits."""

import re
import sys

import numpy as np
import pytest
import torch

from support.reference import Reference
from support.requests import CAT, GPT2, SMOLVLM, Started, ask, noise, run
from support.tiny import edit_json
from vergence import ComparisonError
from vergence.comparison import run as comparing
from vergence.comparison.reference_process import REFERENCE

pytestmark = pytest.mark.slow


def assert_healthy(comparison):
    assert comparison.verdict in ("identical", "rounding"), comparison.summary
    assert comparison.first_stage is None
    assert (comparison.verdict == "identical") == (comparison.engine.token_ids == comparison.reference.token_ids)
    print(f"largest error over noise: {max(s.error / s.noise for s in comparison.stages if s.noise):.2f}")
    return comparison


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("family", ["qwen2_vl", "smolvlm", "gpt2"])
def test_two_runs_of_each_tiny_model(start, tiny, family, dtype, tp):
    pictures = ask(noise(130, 130), "and", noise(200, 70, 1), "Which?")
    with start(tiny(family), dtype=dtype, tp=tp, max_step_tokens=50) as engine:
        assert_healthy(engine.compare("Once upon a time" if family == "gpt2" else pictures, max_tokens=12))
        assert_healthy(
            engine.compare("Words alone.", max_tokens=12, reference_attention="eager", reference_dtype="fp32")
        )


def test_stages_come_in_order_and_positions_are_measured(qwen, tiny):
    messages = ask(noise(90, 90), "What?")
    comparison = assert_healthy(qwen.compare(messages, max_tokens=8, reference_dtype="bfloat16"))
    names = "tokens pixels positions vision.0 vision.1 projector decoder.0 decoder.1 logits"
    assert [stage.name for stage in comparison.stages] == names.split()
    assert (comparison.engine.settings["dtype"], comparison.reference.settings["dtype"]) == ("float32", "bfloat16")
    assert any("torchvision" in line for line in comparison.defaults)

    forced = [position.token_id for position in comparison.positions]
    ours = torch.tensor(run(qwen, messages, forced=forced, max_tokens=len(forced))[1]).double().log_softmax(-1)
    exact = torch.tensor(Reference(tiny("qwen2_vl")).forced_logits(messages, forced)).double().log_softmax(-1)
    for position, our_row, exact_row in zip(comparison.positions, ours, exact, strict=True):
        assert [one.engine for one in position.candidates] == pytest.approx(
            [our_row[one.token_id].item() for one in position.candidates], abs=1e-4
        )
        assert position.margin == pytest.approx(-np.diff(exact_row.topk(2).values)[0], abs=0.2)
        assert 0 < position.kl < 0.01


@pytest.mark.parametrize("options", [{"vision_dtype": "bfloat16"}, {"deterministic": True}, {"random_weights": True}])
def test_other_engine_options(start, tiny, options):
    with start(tiny("smolvlm"), **options) as engine:
        comparison = assert_healthy(engine.compare(ask(noise(90, 50), "?"), max_tokens=6, max_pixels=4096))
    assert comparison.reference.settings["vision dtype"] == options.get("vision_dtype", "float32")


@pytest.mark.real_weights
@pytest.mark.parametrize(("dtype", "tp"), [("float32", 2), ("bfloat16", 1)])
def test_real_gpt2(start, dtype, tp):
    with start(GPT2, dtype=dtype, tp=tp) as engine:
        assert_healthy(engine.compare("The lighthouse keeper opened the door and", max_tokens=16))


@pytest.mark.real_weights
def test_real_smolvlm_in_bfloat16_parts_from_float32_by_rounding(start):
    questions = ("Describe this image.", "Tell a long story about this.", "Describe every detail, at length.")
    # Most CPUs only emulate bfloat16, in which the tower would take minutes.
    with start(SMOLVLM, dtype="bfloat16", vision_dtype="float32", max_pixels=512 * 512) as engine:
        for question in questions:  # which close call tips over depends on the CPU
            comparison = assert_healthy(engine.compare(ask(CAT, question), max_tokens=96, reference_dtype="float32"))
            if comparison.parting is not None:
                break
    print(comparison.summary)
    assert comparison.verdict == "rounding"
    assert re.match(
        rf"They part at token {comparison.parting + 1}, where .* apart in float\d\d, and rounding moves",
        comparison.summary,
    )
    assert comparison.positions[comparison.parting].margin <= 4 * comparison.positions[comparison.parting].rounding


def test_a_checkpoint_that_defaults_to_beams_and_penalties(start, tiny_copy):
    habits = {"num_beams": 4, "no_repeat_ngram_size": 1, "repetition_penalty": 1.8, "do_sample": True}
    edit_json((folder := tiny_copy("qwen2_vl")) / "generation_config.json", **habits)
    with start(folder) as engine:
        comparison = engine.compare("abc abc abc", max_tokens=40)
    assert comparison.verdict == "identical"
    assert all(
        word in " ".join(comparison.defaults) for word in ("num_beams = 4", "repetition_penalty = 1.8", "samples")
    )


def test_block_by_block_gives_the_same_yardstick(qwen, monkeypatch):
    messages = ask(noise(90, 90), "What?")
    monkeypatch.setattr(comparing, "_grant_memory", lambda *_: {"device": "cpu", "memory": 10**12})
    whole = qwen.compare(messages, max_tokens=4)
    monkeypatch.setattr(comparing, "_grant_memory", lambda *_: {"device": "cpu", "memory": 1000})
    piecewise = qwen.compare(messages, max_tokens=4)
    assert "block by block" in " ".join(piecewise.notes)
    assert [s.noise for s in piecewise.stages] == pytest.approx([s.noise for s in whole.stages], rel=0.3)


# Each test from here on ends the reference's process, which takes seconds to start again.


def test_remote_code_that_needs_an_older_transformers(start, tiny, tiny_copy):
    folder = tiny_copy("gpt2")
    (folder / "own.py").write_text("from transformers.modeling_utils import a_helper_long_gone\n")
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "own.Model"}, transformers_version="4.40.0")
    with start(folder, trust_remote_code=True) as engine:
        with pytest.raises(ComparisonError, match=r"(?s)No verdict.*a_helper_long_gone.*transformers==4\.40\.0"):
            engine.compare("Hello", max_tokens=2)
        assert engine.chat("Hello", max_tokens=2).token_ids


@pytest.fixture
def interpreter(tmp_path):
    """Another Python for the reference, which runs some code first."""

    def with_prelude(code):
        path = tmp_path / "python"
        path.write_text(f"#!{sys.executable}\nimport sys\n{code}\n_, _, start, *sys.argv[1:] = sys.argv\nexec(start)\n")
        path.chmod(0o755)
        return path

    return with_prelude


def test_a_reference_that_ignores_its_pixel_limit_and_dtype_or_generates_wrongly(qwen, interpreter):
    deaf = interpreter("""
import torch, transformers as t
process, load = t.Qwen2VLProcessor.__call__, t.AutoModelForImageTextToText.from_pretrained
t.Qwen2VLProcessor.__call__ = lambda self, size=None, **others: process(self, **others)
t.AutoModelForImageTextToText.from_pretrained = lambda *args, dtype, **rest: load(*args, dtype=torch.float64, **rest)
generate = t.Qwen2VLForConditionalGeneration.generate
t.Qwen2VLForConditionalGeneration.generate = lambda self, **given: generate(
    self, **given | ({"input_ids": given["input_ids"].flip(1)} if "pixel_values" not in given else {})
)
""")
    comparison = qwen.compare(ask(noise(400, 400), "?"), max_tokens=4, max_pixels=112 * 112, reference_python=deaf)
    assert comparison.verdict == "identical"
    for side in (comparison.engine, comparison.reference):
        assert (side.settings["views"], side.settings["dtype"]) == ("1 of 112x112", "float32")
    assert all(words in " ".join(comparison.notes) for words in ("ignored the pixel limit", "ignored the dtype"))

    # Without a picture, this one generates from the prompt backwards.
    astray = qwen.compare("Words alone.", max_tokens=4, reference_python=deaf)
    assert (astray.first_stage, "disagrees with its own forward pass" in astray.summary) == ("logits", True)


def test_chat_goes_on_while_the_reference_dies(qwen, interpreter):
    bystander = Started(qwen, "Go on.", max_tokens=300)
    with pytest.raises(ComparisonError, match="status -9"):
        qwen.compare("Hello", max_tokens=2, reference_python=interpreter("import os; os.kill(os.getpid(), 9)"))
    assert bystander.result()[0].token_ids == run(qwen, "Go on.", max_tokens=300)[0].token_ids
    assert REFERENCE._process is None
