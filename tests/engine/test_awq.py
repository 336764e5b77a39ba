"""AWQ checkpoints against transformers, which runs a plain copy that holds the same rounded weights."""

import functools
import json
import os
import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.accuracy import DEVICE
from support.awq import awq_and_plain, change_quantization, fill_as_drawn
from support.determinism import differing_requests, results_alone
from support.forks import forked_ranks  # noqa: F401
from support.reference import Reference
from support.requests import ask, noise, run
from support.tiny import edit_json
from support.workloads import mixed_requests
from vergence import SetupError
from vergence.checkpoint import Checkpoint
from vergence.families import family_of
from vergence.models.decoder.spec import shard
from vergence.models.loading import weights

MESSAGES = ask(noise(84, 56), "What is this?")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return functools.cache(lambda **options: awq_and_plain(tmp_path_factory.mktemp("awq"), **options))


@pytest.fixture
def folder(pair, tmp_path):
    return shutil.copytree(pair()[0], tmp_path / "awq")


@functools.cache
def reference(plain):
    return Reference(plain).generate(MESSAGES, 8)[1:]


def assert_equals_the_plain_copy(engine, plain):
    (reply, logits), (tokens, expected) = run(engine, MESSAGES), reference(plain)
    assert reply.token_ids == tokens
    assert np.abs(logits - expected).max() <= 1e-4


@pytest.mark.parametrize(
    "variant",
    [{}, {"group_size": 32, "scale_dtype": torch.bfloat16}, {"group_size": 64, "spared": ("layers.0", "down_proj")}],
    ids=["usual", "bfloat16 scales", "some matrices left plain"],
)
def test_logits_equal_those_of_the_dequantized_model(start, pair, variant):
    awq, plain = pair(**variant)
    with start(awq) as engine:
        assert_equals_the_plain_copy(engine, plain)


def test_in_float16_the_error_is_that_of_the_dequantized_model(start, pair):
    (tokens, exact), errors, sizes = reference(pair()[1]), [], []
    for folder in pair():
        with start(folder, dtype="float16") as engine:
            errors.append(np.linalg.norm(run(engine, MESSAGES, forced=tokens)[1] - exact))
            sizes.append((engine._model.loaded[0].decoder_bytes, engine._model.decisions.memory.weights))
    assert errors[0] <= 1.5 * errors[1]
    matrices = 2 * 384 * (2 * 384 + 2 * 128 + 3 * 640)
    held, planned = (plain - awq for awq, plain in zip(*sizes, strict=True))
    assert held == planned == matrices * (16 - 4.25) / 8


@pytest.mark.slow
def test_two_ranks_share_three_groups(start, pair):
    with start(pair()[0], tp=2) as engine:
        assert_equals_the_plain_copy(engine, pair()[1])


@pytest.mark.slow
def test_equal_bits_whatever_the_batch_and_the_ranks(start, pair):
    chance = random.Random(0)
    requests = mixed_requests(4, chance, images=False, longest=8)
    with start(pair()[0], deterministic=True) as engine:
        assert_equals_the_plain_copy(engine, pair()[1])
        expected = results_alone(engine, requests)
    with start(pair()[0], deterministic=True, tp=2, max_step_tokens=37) as engine:
        assert differing_requests(engine, requests, expected, chance) == []


def test_random_weights_are_those_of_the_reader(start, pair, folder):
    """The GPU's check at the published shape rests on this."""
    (folder / "model.safetensors").unlink()
    with start(folder, random_weights=True) as engine:
        reply, logits = run(engine, MESSAGES)
    theirs = Reference(pair()[1])
    fill_as_drawn(theirs.model, DEVICE)
    assert np.abs(logits - theirs.forced_logits(MESSAGES, reply.token_ids)).max() <= 1e-4


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("heads", "head_size"), [(12, 128), (14, 64), (8, 80), (12, 96)])
def test_ranks_and_k_splits_meet_on_group_edges(pair, heads, head_size, deterministic):
    spec = family_of(Checkpoint(str(pair()[0]))).decoder
    spec = replace(spec, heads=heads, head_size=head_size, mlp_width=38 * 128, vocabulary=4096)
    most = heads * head_size // int(np.lcm(head_size, 128))
    for ranks in range(1, min(most, 4 if deterministic else 8) + 1):
        parts = [shard(spec, rank, ranks, deterministic) for rank in range(ranks)]
        layers = [part.layers[0] for part in parts]
        assert [head for attention, _ in layers for head in attention.heads] == list(range(heads))
        assert [column for _, mlp in layers for column in mlp.columns] == list(range(spec.mlp_width))
        for attention, mlp in layers:
            assert attention.heads and mlp.columns
            bounds = (attention.heads.start * head_size, mlp.columns.start, *attention.split_bounds, *mlp.split_bounds)
            assert all(bound % 128 == 0 for bound in bounds)
    if most < heads and not deterministic:
        with pytest.raises(SetupError, match=f"split a quantization group.*--tp {most} or less"):
            shard(spec, 0, most + 1, False)


def replace_tensor(folder, old, new, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors[new] = change(tensors.pop(old))
    save_file(tensors, folder / "model.safetensors")


UP, PROJ = "model.layers.1.mlp.up_proj", "visual.blocks.0.attn.proj"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quantized with bitsandbytes, which is not supported"),
        ({"quant_method": None}, "an unnamed method"),
        ({"bits": 8}, "8-bit AWQ"),
        ({"version": "GEMV"}, "AWQ version 'GEMV'"),
        ({"version": None, "format": "marlin"}, "AWQ version 'marlin'"),
        ({"backend": "llm-awq"}, "llm-awq's layout"),
        ({"zero_point": False}, "without zero points"),
        ({"group_size": -1}, "groups of -1"),
        ({"group_size": 64}, r"qzeros is \[5, 48\], where config.json implies \[10, 48\]"),
        ({"modules_to_not_convert": ["k_proj"]}, "k_proj unquantized but not .*q_proj"),
        ({"modules_to_not_convert": [1]}, "should be a list of names"),
        (lambda f: edit_json(f / "config.json", quantization_config=None), "14 tensors are quantized"),
        (lambda f: replace_tensor(f, f"{PROJ}.weight", f"{PROJ}.qweight", torch.Tensor.int), "is quantized.*visual"),
        (lambda f: replace_tensor(f, *[f"{UP}.qweight"] * 2, torch.Tensor.half), "qweight is F16, not I32"),
        (lambda f: replace_tensor(f, *[f"{UP}.scales"] * 2, torch.Tensor.float), "scales is F32, not F16 or BF16"),
    ],
)
def test_what_we_do_not_run_is_refused_by_name(start, folder, monkeypatch, damage, cause):
    damage(folder) if callable(damage) else change_quantization(folder, **damage)
    monkeypatch.delattr(weights, "load")
    with pytest.raises(SetupError, match=cause):
        start(folder)


def test_settings_inside_the_text_config_count_and_must_fit_the_widths(start, tiny_copy):
    config = json.loads((path := tiny_copy("qwen2_vl") / "config.json").read_text())
    edit_json(path, text_config=config["text_config"] | {"quantization_config": {"quant_method": "awq"}})
    with pytest.raises(SetupError, match="groups of 128 do not divide the hidden width, 96"):
        start(path.parent)


def test_the_published_2b_packs_its_layers_into_under_30_percent(skeleton):
    def layers(name):
        family = family_of(Checkpoint(str(skeleton(name))))
        table = family.tables(shard(family.decoder, 0, 1, False))[0]
        return {ours: sources for ours, sources in table.items() if ours[0].isdigit()}

    awq, plain = layers("qwen2-vl-2b-awq"), layers("qwen2-vl-2b")
    assert weights.held_bytes(awq, torch.float16) < 0.3 * weights.held_bytes(plain, torch.float16)
    published = json.loads(Path(os.environ["VERGENCE_TEST_MODELS"], "qwen2-vl-2b", "tensor_shapes.json").read_text())
    packed = [source for sources in awq.values() for source in sources if source.role == "levels"]
    assert len(packed) == 28 * 7
    for source in packed:
        assert [source.shape[1] * 8, source.shape[0]] == published[source.name.replace("qweight", "weight")]
