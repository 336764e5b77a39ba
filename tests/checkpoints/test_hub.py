"""Models by hub id, from a stand-in for the hub."""

import json

import pytest

from support.hub import GATE, NAME, local_hub
from support.tiny import edit_json
from vergence import SetupError
from vergence import hub as hub_module
from vergence.checkpoint import Checkpoint
from vergence_ckpt import check, plan, prepare


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with local_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.publish("main", tiny("qwen2_vl"))
        yield hub


def fall_silent(hub, monkeypatch):
    monkeypatch.setattr(hub_module, "WAIT_IF_CACHED", 0.1)
    monkeypatch.setattr(hub_module, "WAIT_OTHERWISE", 0.1)
    hub.silent, hub.requests = True, []


def test_a_cached_model_starts_on_a_silent_network_after_one_wait(hub, start, qwen, monkeypatch, caplog):
    assert hub_module.WAIT_IF_CACHED <= 5
    assert Checkpoint(NAME).tensors
    fall_silent(hub, monkeypatch)
    assert check(NAME).ok
    with start(NAME) as engine:
        assert engine.chat("Hi", max_tokens=4).token_ids == qwen.chat("Hi", max_tokens=4).token_ids
    assert len(hub.requests) <= 1
    assert caplog.text.count("(no answer in 0.1 s). Using the copy in the cache.") == 1


def test_what_is_not_cached_is_refused_on_a_silent_network(hub, monkeypatch):
    Checkpoint(NAME)
    fall_silent(hub, monkeypatch)
    with pytest.raises(SetupError, match=r"no answer in .* network"):
        Checkpoint("maker/other")
    with pytest.raises(SetupError, match=r"no answer in .* network"):
        assert Checkpoint(NAME).tensors


def test_the_hubs_reason_is_kept(hub):
    for name, revision, cause in (
        ("maker/typo", None, "not a folder.*hf auth login"),
        (NAME, "v9", "no revision 'v9'"),
    ):
        with pytest.raises(SetupError, match=cause):
            Checkpoint(name, revision)
    hub.gated = True
    with pytest.raises(SetupError, match=f"is gated .{GATE[:-1]}.*Ask for access"):
        Checkpoint(NAME)


def test_a_revision_reaches_the_engine_check_and_prepare(hub, start, tiny, tiny_copy, tmp_path):
    commit = hub.publish("v2", tiny("gpt2"))
    assert (check(NAME).family, check(NAME, revision="v2").family) == ("Qwen2-VL", "GPT-2")
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    planned = plan(NAME, out := tmp_path / "out", revision="v2")
    edit_json((later := tiny_copy("gpt2")) / "config.json", n_layer=9)
    hub.publish("v2", later)  # the plan keeps to the commit that it was made from
    prepare(planned)
    assert json.loads((out / "vergence_manifest.json").read_text())["source"] == {"model": NAME, "revision": commit}
    with start(NAME, revision=commit) as engine:
        assert engine.info.model.family == "GPT-2"
    with pytest.raises(SetupError, match="--revision does not apply"):
        start(tiny("gpt2"), revision="v2")


def test_a_download_reports_its_bytes_and_brings_a_template_from_its_subfolder(hub, tiny_copy):
    ((folder := tiny_copy("qwen2_vl")) / "additional_chat_templates").mkdir()
    (folder / "chat_template.jinja").rename(folder / "additional_chat_templates/default.jinja")
    hub.publish("main", folder)
    assert check(NAME).ok
    shares = []
    assert Checkpoint(NAME, progress=lambda _, share: shares.append(share)).tensors
    weights = shares[shares.index(min(shares)) :]
    assert weights == sorted(weights)
    assert len(set(weights)) > 10
    assert weights[-1] == 1
