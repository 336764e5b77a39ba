"""Published formats and `--quantization`, against transformers on the weights that they stand for."""

import functools
import random
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from support.awq import change_quantization
from support.checkpoints import of_level, rewrite, tensors_of
from support.determinism import differing_requests, results_alone
from support.forks import forked_ranks  # noqa: F401
from support.quantized import (
    by_the_library,
    dense,
    fp8_in_blocks,
    fused_experts,
    gptq,
    hybrid,
    packed_in_activation_order,
)
from support.reference import Reference, assert_same
from support.requests import run
from support.tiny import edit_json
from support.workloads import mixed_requests
from vergence import SetupError
from vergence.checkpoint import Checkpoint
from vergence.comparison.reference_files import for_reference
from vergence.families import family_of
from vergence.models.decoder.spec import shard
from vergence.models.loading.rounding import rounded
from vergence.models.loading.weights import held_bytes
from vergence_ckpt import check, plan, prepare

QUESTION = [{"role": "user", "content": [{"type": "text", "text": "Why is the sky blue?"}]}]
CHOICES = ["int8", "int4", "fp8"]


def library(layout, inputs=None, **weights):
    return dense, partial(by_the_library, weights=weights, layout=f"{layout}-quantized", inputs=inputs)


FORMATS = {
    "W4A16": library("pack", num_bits=4, strategy="group", group_size=128),
    "W4A16 with zero points": library("pack", num_bits=4, strategy="group", group_size=32, symmetric=False),
    "W4A16 in activation order": (dense, packed_in_activation_order),
    "W8A16": library("pack", num_bits=8, strategy="channel"),
    "W8A8": library("int", {"num_bits": 8, "strategy": "token", "dynamic": True}, num_bits=8, strategy="channel"),
    "FP8 by channel": library("float", type="float", strategy="channel"),
    "FP8 by tensor": library("float", {"type": "float", "strategy": "tensor"}, type="float", strategy="tensor"),
    "FP8 by block": library("float", type="float", strategy="block", block_structure=[128, 128]),
    "GPTQ": (dense, partial(gptq, sym=False)),
    "GPTQ in activation order": (dense, partial(gptq, sym=False, desc_act=True)),
    "GPTQ v2 by channel": (dense, partial(gptq, sym=False, less_one=False, checkpoint_format="gptq_v2", group_size=-1)),
    "GPTQ in the routed experts": (hybrid, partial(gptq, only=r"\.experts\.", less_one=False)),
    "FP8 but for the gates": (hybrid, partial(fp8_in_blocks, only=r"language_model.*(_proj|_qkv|_z)\.weight")),
    "FP8 in fused experts": (fused_experts, fp8_in_blocks),
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The quantized folder, and a plain one with the same numbers."""

    @functools.cache
    def folders(name):
        (build, quantize), root = FORMATS[name], tmp_path_factory.mktemp("quantized")
        build(root / "plain")
        quantize(root / "plain", root / "quantized")
        return root / "quantized", root / "plain"

    return folders


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return functools.cache(lambda build: (build(folder := tmp_path_factory.mktemp("plain")), folder)[1])


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_equals_transformers_on_its_dequantized_weights(start, pair, tmp_path, name):
    folder, plain = pair(name)
    reference = Reference(plain)
    for attention in ("sdpa",) if name == "W8A8" else ("sdpa", "auto"):  # the C kernels round W8A8's inputs
        with start(folder, attention=attention) as engine:
            assert_same(engine, reference, QUESTION, tokens=4)
    assert not of_level(check(str(folder), deep=True), "error")
    for_compare = for_reference(Checkpoint(str(folder)), tmp_path / "copy", False).tensors
    for key, values in tensors_of(plain).items():
        assert torch.allclose(load_file(for_compare[key].file)[key].float(), values, atol=1e-7), key


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "choice"),
    [
        *((name, "none") for name in ("W8A8", "GPTQ in the routed experts", "GPTQ in activation order")),
        (dense, "int4"),
        (dense, "fp8"),
        (hybrid, "int8"),
    ],
)
def test_equal_bits_whatever_the_batch_and_the_ranks(start, pair, plain, source, choice):
    folder = plain(source) if callable(source) else pair(source)[0]
    requests = mixed_requests(4, chance := random.Random(0), images=False)
    with start(folder, quantization=choice, deterministic=True) as engine:
        alone = results_alone(engine, requests)
    with start(folder, quantization=choice, deterministic=True, tp=2, max_step_tokens=37) as engine:
        assert differing_requests(engine, requests, alone, chance) == []


@pytest.mark.parametrize(("kind", "most"), [("int8", 0.007), ("int4", 0.095), ("fp8", 0.028)])
def test_rounding_loses_what_its_bits_imply(kind, most):
    weight = torch.randn(64, 640, generator=torch.Generator().manual_seed(0)) * torch.logspace(-6, 3, 64)[:, None]
    weight[5] = 0
    error = (rounded(weight, kind, 64).plain() - weight).norm(dim=1) / weight.norm(dim=1).clamp(min=1e-30)
    assert error[5] == 0 and error.mean() <= most


@pytest.mark.parametrize("choice", CHOICES)
def test_a_prepared_copy_runs_alike_here_and_in_the_formats_own_library(start, plain, tmp_path, choice):
    prepare(plan(str(plain(dense)), tmp_path / "copy", quantization=choice))
    assert not of_level(check(str(tmp_path / "copy"), deep=True), "error")
    unpacked = transformers.CompressedTensorsConfig(run_compressed=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "copy", quantization_config=unpacked)
    name = "model.layers.1.mlp.down_proj.weight"
    expected = rounded(tensors_of(plain(dense))[name], choice, 128).plain()
    assert torch.allclose(model.get_parameter(name).float(), expected, rtol=2**-8)
    with start(tmp_path / "copy") as engine:
        assert_same(engine, Reference(plain(dense), model=model), QUESTION, tokens=4)


def test_a_prepared_hybrid_keeps_its_tower_its_routers_and_its_gates_plain(start, plain, tmp_path):
    prepare(plan(str(plain(hybrid)), tmp_path / "copy", quantization="int8"))
    logits = []
    for folder in (plain(hybrid), tmp_path / "copy"):
        with start(folder) as engine:
            logits.append(run(engine, QUESTION, max_tokens=1)[1])
    assert 0 < np.linalg.norm(logits[1] - logits[0]) < 0.1 * np.linalg.norm(logits[0])
    declared = family_of(Checkpoint(str(tmp_path / "copy")))  # which has seen no tensor
    assert declared.sources().keys() == {name for name in tensors_of(tmp_path / "copy") if "_shape" not in name}


@pytest.mark.slow
@pytest.mark.parametrize(("build", "choice"), [(dense, "int4"), (hybrid, "int8"), (fused_experts, "fp8")])
def test_compare_runs_the_same_rounded_weights_and_allows_for_rounded_inputs(start, plain, build, choice):
    with start(plain(build), quantization=choice) as engine:
        assert engine.compare(QUESTION, max_tokens=4).first_stage is None
        if build is dense:
            assert (
                "Only one side is quantized"
                in engine.compare(QUESTION, max_tokens=2, reference=str(plain(build))).summary
            )


def test_a_model_that_does_not_fit_is_told_the_choice_that_does(start, plain, tmp_path):
    with start(plain(dense), max_batch_size=1) as engine:
        sizes = [engine.estimate.weights(quantization=choice) for choice in ("none", "int8", "int4")]
    assert sizes[1] < 0.3 * sizes[0] and sizes[2] < 0.2 * sizes[0]
    large = {"random_weights": True, "gpu_memory": "1GiB", "max_batch_size": 1, "max_model_len": 64}
    edit_json(shutil.copytree(plain(dense), tmp_path / "deep") / "config.json", num_hidden_layers=600, layer_types=None)
    with pytest.raises(SetupError, match="Try --quantization int8, with which it fits"):
        start(tmp_path / "deep", **large)


def changed(name, change):
    return lambda folder: rewrite(folder, lambda tensors: tensors | {name: change(tensors[name])})


DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("GPTQ in the routed experts", {"desc_act": True}, "not supported for experts"),
        ("GPTQ", changed(f"{DOWN}.g_idx", lambda groups: groups // 2), "not all of one size"),
        ("GPTQ", changed("model.layers.0.mlp.up_proj.g_idx", lambda groups: groups.flip(0)), "run as one matrix"),
        ("GPTQ", changed(f"{DOWN}.bias", lambda zeros: zeros + 1), "left over: .*bias"),
        ("GPTQ", {"sym": True}, "holds other zero points"),
        ("GPTQ", {"bits": 3}, "3-bit GPTQ"),
        ("GPTQ", {"checkpoint_format": "marlin"}, "layout 'marlin'"),
        ("GPTQ", {"dynamic": {"-:(": {}}}, "not a pattern"),
        ("W4A16", {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("W4A16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("FP8 in fused experts", {"weight_block_size": [128, 64]}, "blocks of"),
    ],
)
def test_what_would_give_other_weights_is_refused(start, pair, tmp_path, name, damage, cause):
    folder = shutil.copytree(pair(name)[0], tmp_path / "copy")
    damage(folder) if callable(damage) else change_quantization(folder, **damage)
    with pytest.raises(SetupError, match=cause):
        start(folder)


def test_the_flag_is_refused_where_it_cannot_apply(start, pair, tiny):
    with pytest.raises(SetupError, match="in GPTQ already"):
        start(pair("GPTQ")[0], quantization="int8")
    with pytest.raises(SetupError, match="groups of 32 do not divide the MLP width, 200"):
        start(tiny("qwen2"), quantization="int8")


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [("qwen3-vl-30b-a3b-fp8", 31.2), ("qwen3-vl-32b-w4a16", 19.2), ("qwen3.5-35b-a3b-gptq", 21.5)],
)
def test_published_configs_give_decoders_of_about_their_stored_size(skeleton, tmp_path, name, gigabytes):
    shutil.copytree(skeleton("qwen3-vl-2b"), tmp_path, dirs_exist_ok=True)  # for its processor
    shutil.copy(skeleton(name) / "config.json", tmp_path)
    family = family_of(Checkpoint(str(tmp_path)))
    table = family.tables(shard(family.decoder, 0, 1, False))[0]
    assert gigabytes <= held_bytes(table, torch.bfloat16) / 1e9 <= 1.04 * gigabytes
