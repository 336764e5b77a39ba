"""The published and re-saved layouts, at their real shapes, and the hub's real models."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from support.awq import awq_and_plain
from support.checkpoints import INDEX, fingerprint, of_level, tensors_of, write_sparse
from support.requests import GPT2, SMOLVLM
from vergence import Options
from vergence_ckpt import check, plan, prepare

pytestmark = pytest.mark.slow
SHAPES = {
    **{name: f"{name}/tensor_shapes.json" for name in ("qwen2-vl-2b", "qwen2-vl-7b", "qwen2.5-vl-3b", "qwen3-vl-2b")},
    **{name: f"{name}/oracle/real_shapes.json" for name in ("minicpm-v-2", "minicpm-v-2.6")},
    **{f"resaved-{name}": f"{name}/tensor_shapes.json" for name in ("qwen2-vl-7b", "qwen2.5-vl-3b")},
    "internvl2-8b": "internvl2-8b/tensor_shapes.json",
    "vita-1.5": "vita-1.5/skeleton/reconstructed/tensor_shapes.json",
}
KNOWN_FAULTS = {"minicpm-v-2": ["preprocessor_config.json is missing"], "vita-1.5": ["final.pt"]}


def published(file):
    return json.loads(Path(os.environ["VERGENCE_TEST_MODELS"], file).read_text())


def assert_only(report, causes):
    findings = of_level(report, "error", "warning")
    assert len(findings) == len(causes), findings
    assert all(cause in finding.message for cause, finding in zip(causes, findings, strict=True)), findings


@pytest.mark.parametrize("name", ["qwen2-vl-2b-awq", "resaved-qwen3-vl-8b", "minicpm-v-2"])
def test_a_layout_without_weights_lacks_only_those(skeleton, name):
    assert_only(check(str(skeleton(name))), ["has no weights", *KNOWN_FAULTS.get(name, [])])


@pytest.mark.parametrize("name", SHAPES)
def test_with_headers_of_the_real_shapes_it_checks_clean(skeleton, tmp_path, name):
    folder, shapes = shutil.copytree(skeleton(name), tmp_path / name), published(SHAPES[name])
    places = dict.fromkeys(shapes, "model.safetensors")
    places = json.loads((folder / INDEX).read_text())["weight_map"] if (folder / INDEX).exists() else places
    for file in set(places.values()):
        write_sparse(folder / file, {tensor: shapes[tensor] for tensor in places if places[tensor] == file})
    report = check(str(folder), tp=2)
    assert_only(report, KNOWN_FAULTS.get(name, []))
    assert report.ok


def test_minicpm_v_2_gets_the_processor_file_that_it_was_published_without(oracle, tmp_path):
    (overlay := tmp_path / "overlay").mkdir()
    for module in ("processing_minicpmv.py", "image_processing_minicpmv.py"):
        (overlay / module).write_text("# the user's own")
    alone, with_code = (plan(str(oracle("minicpm-v-2")), tmp_path / "out", overlay=given) for given in (None, overlay))
    theirs = published("minicpm-v-2/repair/preprocessor_config.json")
    assert json.loads(with_code.contents["preprocessor_config.json"]) == theirs
    del theirs["auto_map"]
    assert json.loads(alone.contents["preprocessor_config.json"]) == theirs
    assert "transformers also needs" in str(alone)


@pytest.mark.parametrize("name", ["qwen2-vl-2b", "qwen2.5-vl-3b", "qwen3-vl-2b", "minicpm-v-2.6"])
def test_written_processor_files_equal_the_published_ones(skeleton, tmp_path, name):
    from vergence_ckpt.draft import Draft
    from vergence_ckpt.processor_files import supply_processor_files

    shutil.copy(skeleton(name) / "config.json", tmp_path)
    supply_processor_files(draft := Draft(str(tmp_path)))
    for file in skeleton(name).glob("*preprocessor_config.json"):
        theirs = json.loads(file.read_text().replace("ProcessorFast", "Processor"))
        assert draft.fields(file.name).values == {key: value for key, value in theirs.items() if key != "auto_map"}


def test_a_dtype_change_leaves_packed_tensors_and_scales_byte_for_byte(tmp_path):
    source, _ = awq_and_plain(tmp_path)
    prepare(plan(str(source), out := tmp_path / "out", dtype="bfloat16"))
    before, after = tensors_of(source), tensors_of(out)
    packed = [name for name in before if name.endswith((".qweight", ".qzeros", ".scales"))]
    assert (len(packed), after.keys()) == (2 * 7 * 3, before.keys())
    assert all(after[name].view(torch.uint8).equal(before[name].view(torch.uint8)) for name in packed)
    assert {tensor.dtype for name, tensor in after.items() if name not in packed} == {torch.bfloat16}
    assert not of_level(check(str(out), deep=True, tp=2), "error", "warning")


@pytest.mark.real_weights
@pytest.mark.parametrize("model", [GPT2, SMOLVLM, Options.DEFAULT_MODELS["cpu"]])
def test_the_real_models_check_clean_from_the_hubs_headers_alone(model, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache := tmp_path / "cache"))
    report = check(model)
    assert_only(report, [])
    assert not any("not checked" in finding.message for finding in report.findings)
    assert plan(model, tmp_path / "out").changes[0].startswith("Download model.safetensors")
    assert any(file.endswith("/config.json") for file in fingerprint(cache))
    assert not list(cache.rglob("*.safetensors"))
