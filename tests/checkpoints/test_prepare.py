"""A prepared copy is the same model, in a form that transformers loads too."""

import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import checkpoints
from support.checkpoints import INDEX, fingerprint, logits_of, of_level, rewrite, split, tensors_of, without
from support.tiny import edit_json
from vergence import SetupError
from vergence_ckpt import check, plan, prepare, values

NORM, HEAD, EMBEDDING = "model.norm.weight", "lm_head.weight", "model.embed_tokens.weight"


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that tiny tensors are streamed in several pieces too."""
    monkeypatch.setattr(values, "_CHUNK", 10_000)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def prepared(folder, out, **options):
    before = fingerprint(folder)
    prepare(plan(str(folder), out, **options))
    assert fingerprint(folder) == before
    return out


def everything_at_once(folder):
    rewrite(folder, checkpoints.under_a_trainers_names)
    split(folder, 3, pickled=True)
    (folder / "processor_config.json").unlink()
    edit_json(folder / "config.json", dtype=None, tie_word_embeddings=True)
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    checkpoints.as_editors_save(folder)


def index_of_an_earlier_save(folder):
    earlier = dict.fromkeys(load_file(folder / "model.safetensors"), "model-00001-of-00001.safetensors")
    split(folder, 2)
    edit_json(folder / INDEX, weight_map=earlier)


def index_with_swapped_files(folder):
    first, second = split(folder, 2)
    first.rename(folder / "swap"), second.rename(first), (folder / "swap").rename(second)


def as_links(folder):
    blobs = shutil.move(folder, folder.parent / "blobs")
    folder.mkdir()
    for file in blobs.iterdir():
        (folder / file.name).symlink_to(f"../blobs/{file.name}")
    (folder / "loop").symlink_to("..")


def in_the_oldest_pickle(folder):
    torch.save(tensors_of(folder), folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    (folder / "model.safetensors").unlink()


def tied_under_the_heads_name(folder):
    rewrite(folder, lambda t: without("transformer.wte.weight")(t) | {HEAD: t["transformer.wte.weight"]})


@pytest.mark.parametrize(
    ("family", "damage"),
    [
        ("qwen2_vl", everything_at_once),
        ("qwen2_vl", index_of_an_earlier_save),
        ("smolvlm", index_with_swapped_files),
        ("smolvlm", as_links),
        ("gpt2", in_the_oldest_pickle),
        ("gpt2", tied_under_the_heads_name),
    ],
)
def test_a_repaired_copy_checks_clean_and_gives_the_originals_logits(tiny, tiny_copy, out, family, damage):
    damage(folder := tiny_copy(family))
    prepared(folder, out)
    shutil.rmtree(folder)
    assert not any(path.is_symlink() or path.suffix == ".bin" for path in out.rglob("*"))
    assert [f for f in check(str(out), deep=True).findings if f.fixable or f.level != "note"] == []
    assert logits_of(out).equal(logits_of(tiny(family)))


def test_the_command_prints_its_changes_and_the_manifest_records_them(vergence, tiny, tiny_copy, out):
    everything_at_once(folder := tiny_copy("qwen2_vl"))
    status, planned, _ = vergence("prepare", folder, out, "--dry-run")
    assert (status, os.listdir(out.parent)) == (0, [folder.name])
    status, printed, progress = vergence("prepare", folder, out)
    assert (status, printed) == (0, f"{planned}Wrote {out}\n")
    assert "100%" in progress
    for words in ("published names", "to safetensors", "Write preprocessor_config", "tie_word", "plain UTF-8"):
        assert words in printed

    manifest = json.loads((out / "vergence_manifest.json").read_text())
    assert (manifest["version"], manifest["source"]) == (1, {"model": str(folder)})
    assert [f"- {change}" for change in manifest["changes"]] == planned.splitlines()[1:]
    sums = {file: entry["sha256"] for file, entry in manifest["files"].items()}
    assert sums == without("vergence_manifest.json")(fingerprint(out))
    assert tensors_of(out).keys() == tensors_of(tiny("qwen2_vl")).keys()


def test_smolvlms_processor_files_are_written_for_its_own_tiles(tiny, tiny_copy, out):
    ((folder := tiny_copy("smolvlm")) / "processor_config.json").unlink()
    processor = transformers.AutoProcessor.from_pretrained(prepared(folder, out))
    assert (processor.image_seq_len, dict(processor.image_processor.max_image_size)) == (16, {"longest_edge": 64})
    assert logits_of(out).isfinite().all()


def test_a_sound_checkpoint_is_copied_byte_for_byte(tiny_copy, out):
    folder = tiny_copy("smolvlm")
    edit_json(folder / "generation_config.json", eos_token_id=[256, 257])
    (folder / "notes").mkdir(), (folder / "notes" / "README.md").write_text("Ours.")
    assert plan(str(folder), out).changes == []
    assert without("vergence_manifest.json")(fingerprint(prepared(folder, out))) == fingerprint(folder)
    assert (out / "model.safetensors").stat().st_nlink == 1


def test_a_stored_copy_of_a_tied_head_stays_tied(tiny_copy, out):
    folder = tiny_copy("qwen2_vl")
    rewrite(folder, lambda tensors: tensors | {HEAD: tensors[EMBEDDING].clone()})
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert any("equals the embedding" in note.message for note in of_level(check(str(folder), deep=True), "note"))
    assert json.loads((prepared(folder, out) / "config.json").read_text())["tie_word_embeddings"] is True


@pytest.mark.parametrize(("flag", "dtype"), [("bf16", torch.bfloat16), ("float16", torch.float16)])
def test_dtype_and_shards(tiny, out, flag, dtype):
    prepared(tiny("qwen2_vl"), out, dtype=flag, shard_size="200KB")
    original, converted = tensors_of(tiny("qwen2_vl")), tensors_of(out)
    assert converted.keys() == original.keys()
    assert all(t.dtype == dtype and t.equal(original[name].to(dtype)) for name, t in converted.items())
    files = list(out.glob("*.safetensors"))
    assert len(files) > 4
    assert all(file.stat().st_size <= 200_000 for file in files)
    assert transformers.AutoModelForImageTextToText.from_pretrained(out).dtype == dtype
    assert not of_level(check(str(out), deep=True), "error", "warning")


def test_a_finite_value_never_becomes_infinite(tiny_copy, out):
    folder = tiny_copy("qwen2_vl")
    rewrite(folder, lambda tensors: tensors | {NORM: torch.full((96,), 7e4, dtype=torch.bfloat16)})
    with pytest.raises(SetupError, match=f"{NORM} holds 70144, which would become infinite in float16"):
        prepared(folder, out, dtype="float16")
    assert os.listdir(out.parent) == [folder.name]

    rewrite(folder, lambda tensors: tensors | {NORM: torch.tensor([65504.0, float("inf")] * 48)})
    (finding,) = prepare(plan(str(folder), out, dtype="float16"))
    assert f"infinite values in {NORM}" in finding.message


def test_an_overlay_supplies_what_is_missing_and_has_the_last_word(tiny, tiny_copy, tmp_path, out):
    folder, overlay = tiny_copy("qwen2_vl"), tmp_path / "overlay"
    (overlay / "extra").mkdir(parents=True)
    for file in (folder / "chat_template.jinja", split(folder, 2)[1]):
        file.rename(overlay / file.name)
    (overlay / "generation_config.json").write_text('{"eos_token_id": 256}')
    (overlay / "extra" / "code.py").write_text("raise SystemExit")
    with pytest.raises(SetupError, match=r"(?s)cannot be mended.*00002-of-00002.*no chat template"):
        plan(str(folder), out)
    assert "omits <|im_end|>" in plan(str(folder), out, overlay=overlay).unmended[0].message
    assert fingerprint(overlay).items() <= fingerprint(prepared(folder, out, overlay=overlay)).items()
    assert logits_of(out).equal(logits_of(tiny("qwen2_vl")))


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_is_not_run(tiny_copy, tmp_path, out):
    folder = tiny_copy("gpt2")
    torch.save(tensors_of(folder) | {"x": Planted(tmp_path / "ran")}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(SetupError, match=r"pytorch_model\.bin .* could run code"):
        plan(str(folder), out)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--dtype", "int4"], "Unknown --dtype"),
        (["--shard-size", "big"], "not a size"),
        (["--overlay", "nowhere"], "not a folder"),
        (["--lora", "nowhere"], "adapter_config.json"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(vergence, tiny, out, flags, cause):
    status, printed, err = vergence("prepare", tiny("gpt2"), out, *flags)
    assert (status, printed, len(err.splitlines()), os.listdir(out.parent)) == (2, "", 1, [])
    assert cause in err
