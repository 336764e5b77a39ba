"""`prepare` does the copy and patch steps of VITA's demo."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

from support import oracles
from support.checkpoints import LFS_POINTER, of_level, write_sparse
from support.requests import run
from support.tiny import edit_json
from vergence_ckpt import check, plan, prepare

pytestmark = pytest.mark.slow
EXTRACTOR, CMVN = "feature_extractor/preprocessor_config.json", "model.audio_encoder.encoder.global_cmvn."
# What only training reads, the writer's version, and the dtype, which is the checkpoint's own.
NOT_ARCHITECTURE = {
    *(
        "attention_dropout",
        "dropout",
        "drop_path_rate",
        "positional_dropout",
        "initializer_factor",
        "initializer_range",
    ),
    *("_name_or_path", "transformers_version", "use_cache", "use_flash_attn", "sliding_window", "torch_dtype"),
}


def demo_overlay():
    return Path(os.environ["VERGENCE_TEST_MODELS"], "vita-1.5/skeleton/demo_overlay")


def test_a_prepared_copy_passes_its_oracle_elsewhere_with_the_source_deleted(start, oracle, tmp_path):
    source = shutil.copytree(oracle("vita-1.5"), tmp_path / "downloads" / "VITA-1.5", copy_function=os.link)
    (audio,) = source.glob("audio-encoder*")
    tower = (source / "InternViT-300M-448px").rename(source.parent / "InternViT-300M-448px")
    audio = audio.rename(source.parent / "VITA-1.5_AudioEnc")
    config = json.loads((source / "config.json").read_text()) | {"mm_vision_tower": str(tower)}
    (source / "config.json").unlink()
    (source / "config.json").write_text(original := json.dumps(config | {"mm_audio_encoder": str(audio)}))

    prepare(plan(str(source), tmp_path / "out"))
    shutil.rmtree(source.parent)
    moved = (tmp_path / "out").rename(tmp_path / "elsewhere")
    assert (moved / "origin_config.json").read_text() == original
    assert all((moved / file).is_file() for file in ("InternViT-300M-448px/config.json", "audio-encoder/global_cmvn"))
    assert [finding for finding in check(str(moved)).findings if finding.fixable or finding.level == "error"] == []
    expected = oracles.expected("vita-1.5")
    with start(moved, audio_dither=0) as engine:
        for key, case in oracles.cases("vita-1.5").items():
            reply, logits = run(engine, case.messages, max_tokens=16, repetition_penalty=1)
            assert (reply.prompt_token_ids, reply.token_ids) == (case.prompt, case.greedy)
            assert np.abs(logits[0, :2048] - expected[f"{key}.logits"]).max() <= 1e-3


@pytest.fixture
def real_shape(skeleton, tmp_path):
    """Sparse weights, but for the CMVN values, which are the demo's in float16."""
    folder = shutil.copytree(skeleton("vita-1.5"), tmp_path / "source")
    shapes = json.loads((folder / "tensor_shapes.json").read_text())
    shapes = {name: shapes[name] for name in sorted(shapes, key=lambda name: name.startswith(CMVN))}
    write_sparse(file := folder / "model.safetensors", shapes, "F16")
    theirs = json.loads((demo_overlay() / EXTRACTOR).read_text())
    with file.open("r+b") as opened:
        opened.seek(-2 * 2 * 80, os.SEEK_END)
        opened.write(np.array([theirs["cmvn_istds"], theirs["cmvn_means"]], np.float16).tobytes())
    return folder


def written(planned, file):
    content = planned.contents[file]
    return json.loads(content.read_bytes() if isinstance(content, Path) else content)


def test_at_the_real_shapes_the_written_files_agree_with_the_demos(real_shape, tmp_path):
    planned = plan(str(real_shape), tmp_path / "out")
    for file in (EXTRACTOR, "preprocessor_config.json"):
        assert written(planned, file) == json.loads((demo_overlay() / file).read_text())
    ours, theirs = written(planned, "config.json"), json.loads((demo_overlay() / "config.json").read_text())
    for section in ("text_config", "vision_config", "audio_config"):
        mine, demos = ours.pop(section), theirs.pop(section)
        assert mine["torch_dtype"] == "float16"
        assert all(mine[key] == value for key, value in demos.items() if key not in NOT_ARCHITECTURE), section
    assert ours == theirs | {"tokenizer_model_max_length": 6200, "torch_dtype": "float16"}
    assert planned.contents["generation_config.json"] == real_shape / "generation_config.json"
    assert planned.contents["origin_config.json"] == real_shape / "config.json"


def test_the_shards_cmvn_wins_over_a_side_file_that_disagrees(real_shape, tmp_path):
    edit_json(*real_shape.glob("audio-encoder*/global_cmvn"), frame_num=4 * 10**9)
    with safe_open(real_shape / "model.safetensors", "np") as weights:
        assert written(plan(str(real_shape), tmp_path / "out"), EXTRACTOR)["cmvn_means"] == (
            weights.get_tensor(f"{CMVN}mean").tolist()
        )


def test_the_demos_own_files_can_be_laid_on_top(real_shape, tmp_path):
    planned = plan(str(real_shape), tmp_path / "out", overlay=demo_overlay())
    assert all(planned.contents[file] == demo_overlay() / file for file in ("config.json", EXTRACTOR))
    assert planned.contents["origin_config.json"] == real_shape / "config.json"


def test_faulty_side_files_are_named(real_shape):
    (real_shape / "vita_tts_ckpt/decoder/final.pt").write_text(LFS_POINTER)
    torch.save({"weight": torch.ones(999)}, codec := real_shape / "vita_tts_ckpt/codec/final.pt")
    os.truncate(codec, 999)
    pointer, cut_off = of_level(check(str(real_shape)), "error", "warning")
    assert pointer.message.startswith("vita_tts_ckpt/decoder/final.pt is a Git LFS pointer")
    assert cut_off.message == "vita_tts_ckpt/codec/final.pt is cut off. The model runs, but cannot speak."

    next(real_shape.glob("audio-encoder*/train.yaml")).write_text("a: [")
    (finding,) = of_level(check(str(real_shape)), "error")
    assert "train.yaml cannot be read" in finding.message
