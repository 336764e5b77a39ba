"""Qwen3.5 and the mixtures of experts at their published widths, with four layers, so that float32 fits as well."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from support.accuracy import DEVICE, ON_GPU, needs_gpu
from support.determinism import differing_requests, results_alone
from support.reference import Reference
from support.requests import CAT, Started, ask, noise, run, turn
from support.workloads import mixed_requests
from vergence import Engine
from vergence.checkpoint import Checkpoint
from vergence.families import family_of
from vergence.models.loading import weights

pytestmark = needs_gpu
FIRST = ask(noise(1280, 1024), "What is this?")  # too long for a graph
MESSAGES = {
    "a large picture": FIRST,
    "its follow-up": [*FIRST, turn("assistant", "Noise."), turn("user", "Are you sure?")],
    "a small picture": ask(CAT, "And this?"),
    "text": ask("Tell me a story about a lighthouse."),
}
FORCED = list(range(1000, 25000, 1000))
OPTIONS = {"random_weights": True, "dtype": "bfloat16", "max_batch_size": 4, "num_blocks": 512}


def shortened(skeleton, folder):
    shutil.copytree(skeleton, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    text, vision = config["text_config"], config["vision_config"]
    text |= {"num_hidden_layers": 4} | ({"layer_types": text["layer_types"][:4]} if "layer_types" in text else {})
    vision |= {"depth": 3, "deepstack_visual_indexes": list(range(len(vision["deepstack_visual_indexes"])))}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(autouse=True)
def long_memories(monkeypatch):
    """With the usual random weights a delta net forgets within a few tokens, which would hide a lost state."""

    def reader(device, usual=weights.random_reader):
        read = usual(device)
        return lambda source: 100 * read(source) - 4 if source.name.endswith("A_log") else read(source)

    monkeypatch.setattr(weights, "random_reader", reader)


def in_transformers(folder, dtype):
    """On the very weights that the engine draws."""
    config, read = transformers.AutoConfig.from_pretrained(folder), weights.random_reader(DEVICE)
    plain = {"experts_implementation": "eager"} if dtype == torch.float32 else {}
    with DEVICE:
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype, **plain)
    sources = family_of(Checkpoint(str(folder))).sources()
    for name, weight in model.named_parameters():
        values = read(source := replace(sources[name], rows=None, columns=None))
        weight.data.copy_(values.mT if source.transposed else values)
    return model.eval()


def allocated():
    return torch.cuda.memory_allocated() if ON_GPU else 0


@pytest.mark.parametrize("name", ["qwen3.5-9b", "qwen3.5-35b-a3b", "qwen3-vl-30b-a3b"])
def test_the_error_in_bfloat16_is_within_that_of_transformers(skeleton, tmp_path, name):
    before = allocated()
    with Engine(shortened(skeleton(name), tmp_path), **OPTIONS) as engine:
        assert engine._model.loaded[0].graphs == ON_GPU
        settings = {"forced": FORCED, "max_tokens": len(FORCED)}
        replies, alone = zip(*(run(engine, messages, **settings) for messages in MESSAGES.values()), strict=True)
        started = [Started(engine, messages, **settings) for messages in MESSAGES.values()]
        paths = {"alone": np.stack(alone), "batched": np.stack([one.result()[1] for one in started])}
    assert allocated() < before + 2**29  # `vergence bench` needs the room for transformers
    assert replies[1].cached_tokens >= replies[0].image_tokens == 1280

    def logits():
        return np.stack([reference.forced_logits(messages, FORCED) for messages in MESSAGES.values()])

    reference = Reference(tmp_path, model=in_transformers(tmp_path, torch.float32))
    exact = logits()
    reference.model = None
    reference.model = in_transformers(tmp_path, torch.bfloat16)
    theirs = np.linalg.norm(logits() - exact, axis=2)
    reference.model = None
    # Routing flips on a near tie in a few rows of either side, so a single request is judged by its median row.
    shares = {}
    for path, ours in paths.items():
        errors = np.linalg.norm(ours - exact, axis=2)
        shares[f"{path}, rms"] = np.linalg.norm(errors) / np.linalg.norm(theirs)
        medians = np.median(errors, axis=1) / np.median(theirs, axis=1)
        shares |= {f"{path}, {request}": median for request, median in zip(MESSAGES, medians, strict=True)}
    print(f"{name}: error as a share of transformers':", "; ".join(f"{k} {share:.2f}" for k, share in shares.items()))
    assert max(shares.values()) <= 1.5


def test_equal_bits_whatever_the_batch_the_chunks_and_the_snapshots(skeleton, tmp_path):
    requests = mixed_requests(6, chance := random.Random(0), side=400, longest=15)
    requests += [(f"{n}", {"max_tokens": 60, "ignore_eos": True, "temperature": 0}) for n in range(4)]
    options = OPTIONS | {"deterministic": True, "max_step_tokens": 150}
    with Engine(shortened(skeleton("qwen3.5-35b-a3b"), tmp_path), **options) as engine:
        assert engine._model.loaded[0].graphs == ON_GPU
        alone = results_alone(engine, requests)
        engine._loop.resize(512)  # which empties the caches
        assert differing_requests(engine, requests, alone, chance) == []
        engine._loop.resize(12)
        assert differing_requests(engine, requests[-4:], alone[-4:], chance) == []
        assert engine.stats().preemptions
