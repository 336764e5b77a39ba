import base64
import json
from pathlib import Path

import pytest

from support.requests import ask, noise, saved
from vergence import Comparison, ComparisonError

pytestmark = pytest.mark.slow
PICTURE = saved(noise(120, 80), "JPEG")
MESSAGES = ask(PICTURE, "```What```<b>?")


@pytest.fixture(scope="module")
def comparison(qwen):
    return qwen.compare(MESSAGES, max_tokens=24)


def test_a_file_holds_everything_and_is_never_overwritten(comparison, tmp_path):
    comparison.save(path := tmp_path / "one.json")
    assert Comparison.load(path) == comparison
    assert base64.b64decode(comparison.inputs.images[0]) == PICTURE
    assert {"hardware", "torch", "transformers", "dtype"} <= comparison.engine.settings.keys()
    with pytest.raises(ComparisonError, match="exists"):
        comparison.save(path)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1, sort_keys=True), "utf-16", newline="\r\n")
    assert Comparison.load(path) == comparison


def test_a_file_of_version_one_opens():
    old = Comparison.load(Path(__file__).with_name("version_1.json"))
    assert (old.verdict, old.engine.name, len(old.positions)) == ("identical", "Vergence", 2)
    assert old.against(old).verdict == "identical"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-99], "is damaged"),
        (lambda text: text.replace('"identical"', '"mismatch"'), "checksum"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "has version 2.*Update Vergence"),
        (lambda text: "[]", "not a saved comparison"),
        (lambda text: "", "not a saved comparison"),
    ],
)
def test_a_damaged_or_newer_file_is_refused_by_cause(comparison, tmp_path, damage, cause):
    (tmp_path / "bad.json").write_text(damage(comparison.to_bytes().decode()))
    with pytest.raises(ComparisonError, match=f"bad.json.*{cause}"):
        Comparison.load(tmp_path / "bad.json")


def test_markdown_keeps_the_users_words_inside_code(comparison):
    assert "````text\nuser: [image]```What```<b>?\n````" in comparison.to_markdown()


def test_two_files_show_why_two_engines_differ(comparison, start, tiny, qwen):
    with start(tiny("qwen2_vl"), dtype="bfloat16") as engine:
        narrower = comparison.against(engine.compare(MESSAGES, max_tokens=24))
        first, second = engine._loop.executor.worker.decoder.layers
        second.feed_forward.output = first.feed_forward.output
        broken = comparison.against(engine.compare(MESSAGES, max_tokens=24))
    assert narrower.verdict != "mismatch"
    assert "dtype (float32 and bfloat16)" in narrower.summary
    assert (broken.verdict, broken.first_stage) == ("mismatch", "decoder.1")
    assert comparison.against(qwen.compare(MESSAGES, max_tokens=2, max_pixels=3136)).first_stage == "tokens"
    with pytest.raises(ComparisonError, match="different prompts"):
        comparison.against(qwen.compare("Another", max_tokens=2))
