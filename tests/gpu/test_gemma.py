"""Gemma 3 4B and Gemma 4 E2B, whole."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from support.accuracy import DEVICE, ON_GPU, needs_gpu
from support.architectures import Canonical
from support.determinism import differing_requests, results_alone
from support.requests import CAT, Started, ask, run, turn
from support.workloads import mixed_requests
from vergence import Engine
from vergence.checkpoint import Checkpoint
from vergence.families import family_of
from vergence.families.adapter_names import StoredNames
from vergence.models.loading import weights

pytestmark = needs_gpu
PHOTO = Image.open(CAT).convert("RGB")  # over noise, attention averages to nearly nothing, which a norm then magnifies
FIRST = ask("Some words. " * 100, PHOTO, "What is this?")  # longer than either window
MESSAGES = {
    "a long prompt": FIRST,
    "its follow-up": [*FIRST, turn("assistant", "A cat."), turn("user", "Are you sure?")],
    "a picture": ask(PHOTO.rotate(90, expand=True), "And this?"),
    "text": ask("Tell me a story about a lighthouse."),
}
FORCED = list(range(1000, 13000, 1000))
OPTIONS = {"random_weights": True, "dtype": "bfloat16", "max_batch_size": 4, "num_blocks": 512}


@pytest.fixture(autouse=True)
def soft_attention(monkeypatch):
    """With the usual random norms each head would attend to one token, and rounding alone would change the logits."""

    def reader(device, usual=weights.random_reader):
        def read(source):
            values = usual(device)(source)
            if not source.name.endswith("q_norm.weight"):
                return values
            return values / 16 if source.name.startswith("model.") else values - 1.5  # Gemma 3 adds one

        return read

    monkeypatch.setattr(weights, "random_reader", reader)


def in_transformers(folder, dtype):
    """On the very weights that the engine draws."""
    config, read = transformers.AutoConfig.from_pretrained(folder), weights.random_reader(DEVICE)
    with DEVICE:
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    sources, names = family_of(Checkpoint(str(folder))).sources(), StoredNames(model)
    for stored, source in sources.items():
        names.tensors[names.in_model(stored)].copy_(read(replace(source, rows=None, columns=None)))
    return model.eval()


@pytest.mark.parametrize("name", ["gemma3-4b", "gemma4-e2b"])
def test_the_error_in_bfloat16_is_within_that_of_transformers(skeleton, name):
    with Engine(folder := skeleton(name), **OPTIONS) as engine:
        assert engine._model.loaded[0].graphs == ON_GPU
        settings = {"forced": FORCED, "max_tokens": len(FORCED)}
        replies, alone = zip(*(run(engine, messages, **settings) for messages in MESSAGES.values()), strict=True)
        started = [Started(engine, messages, **settings) for messages in MESSAGES.values()]
        paths = {"alone": np.stack(alone), "batched": np.stack([one.result()[1] for one in started])}
    assert replies[1].cached_tokens > 1024

    def logits(dtype):
        reference = Canonical(folder, model=in_transformers(folder, dtype))
        return np.stack([reference.forced_logits(messages, FORCED) for messages in MESSAGES.values()])

    exact = logits(torch.float32)
    theirs = np.linalg.norm(logits(torch.bfloat16) - exact, axis=(1, 2))
    shares = {path: np.linalg.norm(ours - exact, axis=(1, 2)) / theirs for path, ours in paths.items()}
    relative = theirs / np.linalg.norm(exact, axis=(1, 2))
    print(f"{name}: transformers' errors {relative}; ours as shares: {shares}")
    assert relative.max() < 0.2, "any answer would pass"
    assert np.max(list(shares.values())) <= 1.5


def test_equal_bits_whatever_the_batch_and_the_chunks(skeleton):
    requests = [*mixed_requests(4, chance := random.Random(0), side=400, longest=15), (FIRST, {"max_tokens": 9})]
    with Engine(skeleton("gemma4-e2b"), **OPTIONS, deterministic=True, max_step_tokens=150) as engine:
        alone = results_alone(engine, requests)
        engine._loop.resize(512)  # which empties the caches
        assert differing_requests(engine, requests, alone, chance) == []
