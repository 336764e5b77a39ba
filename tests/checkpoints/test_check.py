"""Each fault of a checkpoint is named, with a remedy, and none hides another."""

import hashlib
import json
import os
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import INDEX, LFS_POINTER, as_editors_save, of_level, rewrite, split, without
from support.tiny import add_tokens, edit_json, edit_text_config
from vergence import Engine, Options, SetupError
from vergence_ckpt import check, plan, prepare, refuse_faults, values

NORM, UP, HEAD = "model.norm.weight", "model.layers.1.mlp.up_proj.weight", "lm_head.weight"
EMBEDDING = "model.embed_tokens.weight"
NEW_TOKENS = [f"<new{number}>" for number in range(60)]


@pytest.fixture
def folder(tiny_copy):
    """A checkpoint with nothing to warn of."""
    folder = tiny_copy("qwen2_vl")
    edit_json(folder / "generation_config.json", eos_token_id=[256, 258])
    return folder


def tie(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)


def link_to_nowhere(path):
    path.unlink()
    path.symlink_to("../blobs/gone")


def point_outside(folder, name):
    shutil.copy(split(folder, 2)[0], folder.parent / "outside.safetensors")
    places = json.loads((folder / INDEX).read_text())["weight_map"]
    edit_json(folder / INDEX, weight_map=places | {HEAD: name})


def template(text):
    return lambda folder: (folder / "chat_template.jinja").write_text(text)


FAULTS = {
    "no processor file": (
        lambda f: (f / "processor_config.json").unlink(),
        "preprocessor_config.json is missing",
        True,
    ),
    "no shard": (lambda f: split(f, 3)[1].unlink(), "model-00002-of-00003.safetensors is missing", False),
    "no weights": (lambda f: (f / "model.safetensors").unlink(), "no weights: model.safetensors", False),
    "no tensor": (lambda f: rewrite(f, without(NORM)), f"missing: {NORM}", False),
    "no head": (lambda f: rewrite(f, without(HEAD)), f"{HEAD} is missing, and config.json does not set tie", False),
    "only a head": (lambda f: (tie(f), rewrite(f, without(EMBEDDING))), f"stored as {HEAD}", True),
    "extra tensor": (lambda f: rewrite(f, lambda t: t | {"extra": torch.ones(1)}), "left over: extra", False),
    "two names": (lambda f: rewrite(f, lambda t: t | {f"module.{NORM}": t[NORM] + 1}), "two names", False),
    "shape": (lambda f: rewrite(f, lambda t: t | {NORM: torch.ones(3)}), f"{NORM} is [3], where config", False),
    "integers": (lambda f: rewrite(f, lambda t: t | {UP: t[UP].to(torch.int8)}), f"{UP} is I8", False),
    "more layers": (
        lambda f: edit_text_config(f, num_hidden_layers=3, layer_types=None),
        "12 tensors are",
        False,
    ),
    "pointer": (lambda f: split(f, 2)[0].write_text(LFS_POINTER), "00002.safetensors is a Git LFS pointer", False),
    "small pointer": (lambda f: (f / "tokenizer.json").write_text(LFS_POINTER), "tokenizer.json is a Git LFS", False),
    "cut off": (lambda f: os.truncate(f / "model.safetensors", 99_999), "is cut off: it has 99,999 of", False),
    "cut in header": (lambda f: os.truncate(f / "model.safetensors", 99), "model.safetensors is not a whole", False),
    "empty": (lambda f: os.truncate(f / "model.safetensors", 0), "model.safetensors is empty", False),
    "dead link": (lambda f: link_to_nowhere(f / "model.safetensors"), "is a link to ../blobs/gone", False),
    "pickles": (lambda f: split(f, 2, pickled=True), "pickled (pytorch_model-00001", True),
    "no index": (lambda f: (split(f, 2), (f / INDEX).unlink()), f"no {INDEX}", True),
    "bad index": (lambda f: (split(f, 2), (f / INDEX).write_text("{")), f"{INDEX} cannot be read", True),
    "renamed shard": (lambda f: split(f, 2)[0].rename(f / "first.safetensors"), "is stale: the weights are in", True),
    "index leaves": (lambda f: point_outside(f, "../outside.safetensors"), "outside the checkpoint's folder", False),
    "absolute index": (lambda f: point_outside(f, f"{f.parent}/outside.safetensors"), "outside the check", False),
    "no config": (lambda f: (f / "config.json").unlink(), "has no config.json", False),
    "adapter": (lambda f: (f / "config.json").rename(f / "adapter_config.json"), "holds an adapter", False),
    "wrong type": (lambda f: edit_text_config(f, rms_norm_eps="small"), "'rms_norm_eps' should be", False),
    "hqq": (lambda f: edit_json(f / "config.json", quantization_config={"quant_method": "hqq"}), "hqq", False),
    "architecture": (lambda f: edit_json(f / "config.json", model_type="mamba"), "'mamba'", False),
    "sampling": (lambda f: edit_json(f / "generation_config.json", top_p=7), "generation_config.json: top_p", False),
    "banned ids": (
        lambda f: edit_json(f / "generation_config.json", bad_words_ids=[5]),
        "'bad_words_ids' should",
        False,
    ),
    "end id": (lambda f: edit_json(f / "generation_config.json", eos_token_id="x"), "'eos_token_id' should", False),
    "no tokenizer": (lambda f: (f / "tokenizer.json").unlink(), "no tokenizer.json", False),
    "large tokenizer": (lambda f: add_tokens(f, NEW_TOKENS, special=False), "only 320 rows: none for <new57>", False),
    "image id": (lambda f: edit_json(f / "config.json", image_token_id=7), "<|image_pad|> is 261", False),
    "no template": (lambda f: (f / "chat_template.jinja").unlink(), "no chat template", False),
    "template syntax": (template("a\n{% for %}"), "chat_template.jinja has a syntax error in its line 2", False),
    "text template": (template("{% for m in messages %}{{ 'a' + m.content }}{% endfor %}"), "jinja fails", False),
    "blind template": (template("{{ messages[-1].content[-1].text }}"), "no place for an image", False),
}
SOME_REQUESTS_WORK = {"large tokenizer", "image id", "text template", "blind template"}  # so an Engine starts


@pytest.mark.parametrize("fault", FAULTS)
def test_one_fault_gives_one_error_with_a_remedy_which_the_engine_gives_too(folder, fault):
    damage, cause, fixable = FAULTS[fault]
    damage(folder)
    (finding,) = of_level(check(str(folder)), "error", "warning")
    assert cause in finding.message
    assert (finding.level, finding.fixable, bool(finding.remedy)) == ("error", fixable, True)
    if fault not in SOME_REQUESTS_WORK:
        with pytest.raises(SetupError, match=re.escape(finding.remedy)):
            Engine(folder)


def stale_index_beside_one_file(folder):
    shutil.copy(folder / "model.safetensors", folder / "kept")
    for file in split(folder, 2):
        file.unlink()
    (folder / "kept").rename(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "level", "words"),
    [
        (tie, "warning", f"tie_word_embeddings, yet {HEAD} is stored"),
        (stale_index_beside_one_file, "warning", "left from another save"),
        (lambda f: edit_json(f / "generation_config.json", eos_token_id=256), "warning", "omits <|im_end|>"),
        (lambda f: add_tokens(f, NEW_TOKENS, special=True), "warning", "only 320 rows"),
        (lambda f: rewrite(f, lambda t: {f"module.{n}": v for n, v in t.items()}), "note", "differ from the published"),
        (lambda f: rewrite(f, lambda t: {n: v.half() for n, v in t.items()}), "note", "stored as float16"),
        (lambda f: rewrite(f, lambda t: t | {"model.rotary_emb.inv_freq": torch.ones(8)}), "note", "padding"),
    ],
)
def test_an_oddity_is_no_error(folder, change, level, words):
    change(folder)
    report = check(str(folder))
    assert report.ok
    assert len(of_level(report, "warning")) == (level == "warning")
    assert any(words in finding.message for finding in of_level(report, level))


def five_faults(folder):
    rewrite(folder, lambda tensors: without(NORM)(tensors) | {UP: torch.ones(2, 2)})
    shards = split(folder, 6)
    shards[4].write_text(LFS_POINTER)
    os.truncate(shards[0], shards[0].stat().st_size - 1)
    (folder / "processor_config.json").unlink()
    return [NORM, UP, "00005-of-00006.safetensors is a Git", "00001-of-00006.safetensors is cut", "preprocessor_config"]


def five_other_faults(folder):
    edit_text_config(folder, rms_norm_eps="small", attention_bias=True)
    split(folder, 3)[2].unlink()
    (folder / "tokenizer.json").unlink()
    (folder / "generation_config.json").write_text("{,}")
    return ["rms_norm_eps", "attention_bias", "00003-of-00003", "tokenizer.json", "generation_config.json"]


@pytest.mark.parametrize("damage", [five_faults, five_other_faults])
def test_five_faults_are_listed_at_once_by_check_and_by_serve(vergence, folder, damage, monkeypatch):
    causes = damage(folder)
    monkeypatch.delattr(values.Reader, "read")
    status, out, _ = vergence("check", folder, "--json")
    errors = [finding for finding in json.loads(out)["findings"] if finding["level"] == "error"]
    assert (status, len(errors)) == (1, 5)
    assert all(any(cause in error["message"] for error in errors) for cause in causes)
    assert all(error.keys() == {"level", "message", "remedy", "fixable"} for error in errors)

    status, _, err = vergence("serve", "--model", folder, "--port", 0)
    assert status == 2
    assert all(cause in err for cause in causes)


def test_exit_statuses_and_the_printed_list(vergence, folder):
    status, out, err = vergence("check", folder)
    assert (status, err) == (0, "")
    assert "(Qwen2-VL)" in out
    assert out.endswith("0 errors, 0 warnings, 2 notes.\n")
    status, out, _ = vergence("check", folder, "--tp", 7)
    assert (status, "6 attention heads" in out, "-> Lower it." in out) == (1, True, True)
    for arguments in ([folder / "nowhere"], [folder, "--tp", 0], [folder, "--dtype", "int4"]):
        status, out, err = vergence("check", *arguments)
        assert (status, out, len(err.splitlines())) == (2, "", 1)


def test_serve_needs_no_weights_with_random_ones(folder):
    (folder / "model.safetensors").unlink()
    refuse_faults(Options(model=str(folder), random_weights=True))
    assert not check(str(folder)).ok


def test_memory_follows_the_dtype_and_the_ranks(folder):
    stored = sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
    whole, half, shared = (check(str(folder), **given).memory for given in ({}, {"dtype": "bf16"}, {"tp": 2}))
    assert (whole.weights, half.weights) == (stored, stored // 2)
    assert stored / 2 < shared.weights < stored
    assert whole.kv_cache == 2 * shared.kv_cache == 4096 * 2 * 2 * 2 * 16 * 4  # tokens, K and V, layers, heads, size


def test_json_saved_by_editors_gives_the_same_report_and_a_syntax_error_its_line(folder):
    split(folder, 2)
    before = check(str(folder))
    as_editors_save(folder)
    assert check(str(folder)) == before
    for file in sorted(folder.glob("*.json")):
        kept = file.read_bytes()
        file.write_text('{\r\n"a": 1,\r\n"b" 2}', encoding="utf-16")
        (finding,) = of_level(check(str(folder)), "error")
        assert f"{file.name} cannot be read as JSON" in finding.message
        assert "line 3" in finding.message
        file.write_bytes(kept)


def flip_a_bit(file, name):
    tensor, data = load_file(file)[name], bytearray(file.read_bytes())
    data[data.index(tensor.numpy().tobytes()) + 400] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("value", [float("nan"), -float("inf")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_deep_names_the_tensor_that_is_not_finite(folder, value, dtype):
    tensors = {name: tensor.to(dtype) for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors[UP][300, 5] = value
    save_file(tensors, folder / "model.safetensors")
    assert check(str(folder)).ok
    (finding,) = of_level(check(str(folder), deep=True), "error", "warning")
    assert finding.message == f"model.safetensors has NaN or infinite values in {UP}."


def test_deep_finds_unwritten_stretches_and_values_beyond_float16(folder):
    rewrite(folder, lambda tensors: tensors | {UP: 0 * tensors[UP], NORM: 1e5 * tensors[NORM]})
    overflow, zeros = of_level(check(str(folder), deep=True, dtype="float16"), "error", "warning")
    assert f"too large for float16 in {NORM}" in overflow.message
    assert f"only zeros in {UP}" in zeros.message


def test_deep_names_a_changed_bit_by_the_manifest_and_prepare_does_not_vouch_for_it(vergence, folder, tmp_path):
    prepare(plan(str(folder), copy := tmp_path / "copy"))
    as_editors_save(copy)
    (copy / "chat_template.jinja").write_bytes((folder / "chat_template.jinja").read_bytes())
    assert not of_level(check(str(copy), deep=True), "error", "warning")

    flip_a_bit(copy / "model.safetensors", UP)
    assert check(str(copy)).ok
    (finding,) = of_level(check(str(copy), deep=True), "error")
    assert finding.message.startswith("model.safetensors does not have the checksum")
    assert finding.message.endswith(f"the bytes of {UP} differ.")
    status, _, err = vergence("prepare", copy, tmp_path / "second")
    assert (status, UP in err, (tmp_path / "second").exists()) == (2, True, False)


def test_the_manifest_notices_edits_and_a_newer_version(folder, tmp_path):
    prepare(plan(str(folder), copy := tmp_path / "copy"))
    edit_json(copy / "generation_config.json", top_k=3)
    assert [f.message[:34] for f in of_level(check(str(copy)), "warning")] == ["generation_config.json was changed"]
    assert not check(str(copy), deep=True).ok
    edit_json(copy / "vergence_manifest.json", version=2)
    (finding,) = of_level(check(str(copy), deep=True), "error", "warning")
    assert "has version 2" in finding.message


def test_deep_knows_the_checksums_of_the_hubs_cache(folder):
    file = folder / "model.safetensors"
    (blobs := folder.parent / "blobs").mkdir()
    file.symlink_to(file.rename(blobs / hashlib.sha256(file.read_bytes()).hexdigest()))
    assert check(str(folder), deep=True).ok
    flip_a_bit(file, UP)
    (finding,) = of_level(check(str(folder), deep=True), "error")
    assert "model.safetensors does not have the checksum that the hub gave" in finding.message
