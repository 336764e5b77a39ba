import os

import numpy as np
import pytest
import torch

from support.checkpoints import as_editors_save, rewrite, split, under_a_trainers_names
from support.requests import ask, noise, run
from support.tiny import edit_json
from vergence import SetupError
from vergence.checkpoint import Checkpoint
from vergence.families import family_of
from vergence.models.decoder.spec import shard
from vergence.models.loading import weights

MESSAGES = ask(noise(90, 60), "What?")


def in_shards_under_new_names(folder):
    rewrite(folder, under_a_trainers_names)
    split(folder, 2)


def wrongly_tied(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)


@pytest.mark.parametrize("change", [in_shards_under_new_names, as_editors_save, wrongly_tied])
def test_other_layouts_give_the_same_logits(start, tiny_copy, qwen, change):
    change(folder := tiny_copy("qwen2_vl"))
    with start(folder) as engine:
        assert np.abs(run(engine, MESSAGES)[1] - run(qwen, MESSAGES)[1]).max() <= 1e-4


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            lambda f: rewrite(f, lambda t: {k: v for k, v in t.items() if k != "model.norm.weight"}),
            "missing: model.norm",
        ),
        (lambda f: rewrite(f, lambda t: t | {"extra": torch.ones(1)}), "left over: extra"),
        (
            lambda f: rewrite(f, lambda t: t | {"model.norm.weight": torch.ones(3)}),
            r"is \[3\], where config.json implies \[96\]",
        ),
        (lambda f: os.truncate(f / "model.safetensors", 9999), "model.safetensors is not a whole"),
        (lambda f: (f / "model.safetensors").unlink(), "lacks model.safetensors"),
        (lambda f: (f / "tokenizer.json").unlink(), "no tokenizer.json"),
        (lambda f: (f / "chat_template.jinja").unlink(), "no chat template"),
        (lambda f: (f / "processor_config.json").unlink(), "no preprocessor_config.json"),
        (lambda f: (f / "config.json").write_text('{\n"a": 1,,}'), "config.json cannot be read as JSON.*line 2"),
        (lambda f: edit_json(f / "config.json", quantization_config={"quant_method": "hqq"}), "quantized with hqq"),
        (lambda f: edit_json(f / "config.json", vision_config={"depth": "two"}), "'depth' should be of type int"),
    ],
)
def test_a_fault_is_named_before_any_weight_loads(start, tiny_copy, monkeypatch, damage, cause):
    damage(folder := tiny_copy("qwen2_vl"))
    monkeypatch.delattr(weights, "load")
    with pytest.raises(SetupError, match=cause):
        start(folder)


def test_the_flag_wins_over_the_config_which_wins_over_the_tensors(start, tiny_copy):
    folder = tiny_copy("gpt2")
    rewrite(folder, lambda tensors: {name: tensor.half() for name, tensor in tensors.items()})
    assert (Checkpoint(str(folder)).stored_dtype(), Checkpoint(str(folder)).declared_dtype()) == ("float16", "float32")
    for flag, expected in (("auto", torch.float32), ("bf16", torch.bfloat16), ("half", torch.float16)):
        with start(folder, dtype=flag) as engine:
            assert engine._loop.executor.worker.cache[0].dtype == expected


@pytest.mark.slow
def test_shards_cover_every_head_and_column_once_and_cut_at_group_edges(skeleton):
    spec = family_of(Checkpoint(str(skeleton("qwen2-vl-7b")))).decoder
    for ranks in range(1, spec.heads + 1):
        parts = [shard(spec, rank, ranks, False) for rank in range(ranks)]
        heads, mlps = [part.layers[0].mixer.heads for part in parts], [part.layers[0].feed_forward for part in parts]
        columns, vocabulary = [mlp.columns for mlp in mlps], [part.vocabulary for part in parts]
        for shares, size in ((heads, spec.heads), (columns, spec.mlp_width), (vocabulary, spec.vocabulary)):
            assert [index for share in shares for index in share] == list(range(size))
        assert all(heads)
        assert all((mlp.columns.start + bound) % 128 == 0 for mlp in mlps for bound in mlp.split_bounds)
