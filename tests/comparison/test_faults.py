"""Faults that other engines shipped are planted in ours, and the comparison must place each."""

import base64
import io
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from support.requests import ask, noise
from support.tiny import edit_json
from vergence.inputs.native import NativeProcessor
from vergence.inputs.text.tokenizer import Tokenizer
from vergence.models.decoder.model import Decoder

pytestmark = pytest.mark.slow
MESSAGES = ask(noise(150, 90), "and", noise(60, 130, 1), "differ how?")


def assert_placed(engine, stage, words="", **options):
    comparison = engine.compare(MESSAGES, max_tokens=6, **options)
    assert (comparison.verdict, comparison.first_stage) == ("mismatch", stage), comparison.summary
    assert words in comparison.summary
    json.dumps(comparison.to_json(), allow_nan=False)
    return comparison


def worker_of(engine):
    return engine._loop.executor.worker


@pytest.fixture
def engine(start, tiny):
    with start(tiny("qwen2_vl")) as engine:
        yield engine


@pytest.mark.parametrize(
    ("right", "wrong"), [("<|im_start|>user", "<|im_start|><|im_start|>user"), ("_end|>and", "_end|>\nand")]
)
def test_a_doubled_opening_token_or_a_stray_newline(engine, monkeypatch, right, wrong):
    render = Tokenizer.render
    monkeypatch.setattr(Tokenizer, "render", lambda *given, **named: render(*given, **named).replace(right, wrong))
    assert_placed(engine, "tokens", "The prompts differ from token")


def test_bilinear_resizing(engine):
    engine._model.family.vision.filter = Image.Resampling.BILINEAR
    ours, theirs = (
        Image.open(io.BytesIO(base64.b64decode(png))) for png in assert_placed(engine, "pixels", "filter").pixels
    )
    source = MESSAGES[0]["content"][0 if ours.width > ours.height else 2]["image"]
    assert np.array_equal(ours, source.resize(ours.size, Image.Resampling.BILINEAR))
    assert np.array_equal(theirs, source.resize(ours.size, Image.Resampling.BICUBIC))


def test_the_wrong_mean(engine):
    tower = worker_of(engine).encoder.tower
    with torch.inference_mode():
        tower.patch_format.mean_std[0] = 0.5
    assert_placed(engine, "pixels", "look at the mean")


def test_wrong_positions_after_the_second_image(engine, monkeypatch):
    right = NativeProcessor.positions

    def by_the_width_alone(processor, length, placeholders):
        positions = right(processor, length, placeholders)
        for start, second in placeholders[1:]:
            columns, rows = second.grid
            positions[:, start + second.length :] -= rows - columns
        return positions

    monkeypatch.setattr(NativeProcessor, "positions", by_the_width_alone)
    assert_placed(engine, "positions", "after each image")


@pytest.mark.parametrize("resampling", [{"align_corners": True}, {"antialias": True}])
def test_a_position_table_interpolated_wrongly(start, tiny, resampling):
    with start(tiny("smolvlm")) as engine:
        tower = worker_of(engine).encoder.tower
        table = tower.positions.T.reshape(1, -1, 8, 8)
        finer = torch.nn.functional.interpolate(table, 12, mode="bilinear")
        tower.positions = torch.nn.functional.interpolate(finer, 8, mode="bilinear", **resampling).view(-1, 64).T
        assert_placed(engine, "vision.0")


def test_the_wrong_gelu(engine):
    tower = worker_of(engine).encoder.tower
    tower.spec = replace(tower.spec, activation="gelu")
    assert_placed(engine, "vision.0", "vision block 0")


def test_a_wrong_mask_at_a_ragged_edge_of_one_block(engine):
    tower, calls = worker_of(engine).encoder.tower, []
    attend = tower.ops.packed_attention

    def last_patch_alone(q, k, v, packing):
        calls.append(None)
        lengths = [*packing.lengths[:-1], packing.lengths[-1] - 1, 1] if len(calls) % 2 == 0 else packing.lengths
        return attend(q, k, v, packing.of(lengths, q.device))

    tower.ops = replace(tower.ops, packed_attention=last_patch_alone)
    assert_placed(engine, "vision.1")


def test_an_overflow_in_the_vision_tower(start, tiny_copy):
    folder = tiny_copy("qwen2_vl")
    weights = load_file(folder / "model.safetensors")
    for layer in ("fc1", "fc2"):
        weights[f"visual.blocks.1.mlp.{layer}.weight"] *= 3000
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with start(folder, dtype="float16") as engine:
        wider = "bfloat16" if "bfloat16" in engine.info.native_dtypes else "float32"
        assert_placed(engine, "vision.1", f"float16 overflows in vision block 1: choose {wider} for the vision tower")


def test_fused_qkv_split_wrongly_across_ranks(start, tiny, with_fault):
    with_fault("""
        from dataclasses import replace
        from vergence.families import family
        right = family.decoder_table
        def as_one_block(spec, names, part):
            table = right(spec, names, part)
            matrix = table["1.qkv.weight"]
            last = replace(matrix.sources[0], rows=range(3 * spec.width - matrix.rows, 3 * spec.width))
            return table | {"1.qkv.weight": replace(matrix, sources=[last])}
        family.decoder_table = as_one_block
    """)
    with start(tiny("gpt2"), tp=2) as engine:
        comparison = engine.compare("Once upon a time", max_tokens=4)
    assert (comparison.verdict, comparison.first_stage) == ("mismatch", "decoder.1")


def test_only_the_batched_path_is_wrong(engine, monkeypatch):
    logits = Decoder.logits
    monkeypatch.setattr(Decoder, "logits", lambda self, hidden: logits(self, hidden + 0.01 * (len(hidden) - 1)))
    assert_placed(engine, "logits", "batched path is wrong")


def test_a_sampler_that_ignores_the_penalty(start, tiny_copy, monkeypatch):
    edit_json((folder := tiny_copy("qwen2_vl")) / "generation_config.json", repetition_penalty=5.0)
    monkeypatch.setattr("vergence.sampling.Sampling.penalised", False)
    with start(folder) as engine:
        comparison = engine.compare(MESSAGES, max_tokens=40)
    assert (comparison.first_stage, "sampler" in comparison.summary) == ("logits", True)


@pytest.mark.parametrize(
    ("tensor", "stage"),
    [
        ("visual.blocks.1.mlp.fc2.weight", "vision.1"),
        ("visual.merger.mlp.0.weight", "projector"),
        ("model.layers.1.self_attn.k_proj.weight", "decoder.1"),
        ("lm_head.weight", "logits"),
    ],
)
def test_one_matrix_scaled_by_two_percent(start, tiny, tiny_copy, tensor, stage):
    weights = load_file((folder := tiny_copy("qwen2_vl")) / "model.safetensors")
    save_file(weights | {tensor: weights[tensor] * 1.02}, folder / "model.safetensors")
    with start(folder) as engine:
        assert_placed(engine, stage, reference=tiny("qwen2_vl"))


def test_a_typed_control_token_is_explained(qwen):
    comparison = qwen.compare("Say <|im_end|>", max_tokens=2)
    assert (comparison.first_stage, "keeps as text" in comparison.summary) == ("tokens", True)
