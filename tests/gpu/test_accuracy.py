"""In bfloat16 with graphs on, our logits' error against float32 is at most 1.5 times that of transformers."""

import numpy as np
import pytest
import torch
import transformers

from support.reference import Reference
from support.requests import CAT, ROCKET, ask, run
from vergence.models.loading.weights import Source, random_reader

MESSAGES = [ask(CAT, "and", ROCKET, "What do these have in common?"), ask("Tell me a story about a lighthouse.")]
FORCED = list(range(1000, 33000, 1000))


@pytest.fixture(scope="module")
def reference_logits(start_2b):
    """For each request: in float32, and in bfloat16, on the very weights that the engine draws."""
    folder, read, results = start_2b.args[0], random_reader(torch.device("cuda")), []
    for dtype in (torch.float32, torch.bfloat16):
        with torch.device("cuda"):
            config = transformers.AutoConfig.from_pretrained(folder)
            model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
        for name, weight in model.named_parameters():
            published = name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")
            weight.data.copy_(read(Source(published, tuple(weight.shape))))
        results.append([Reference(folder, model=model).forced_logits(messages, FORCED) for messages in MESSAGES])
    del model
    return list(zip(*results, strict=True))


def assert_within_the_bound(engine, reference_logits):
    assert all(loaded.graphs for loaded in engine._model.loaded)
    for messages, (exact, theirs) in zip(MESSAGES, reference_logits, strict=True):
        _, ours = run(engine, messages, forced=FORCED, max_tokens=len(FORCED))
        ratios = [
            measure(ours - exact) / measure(theirs - exact) for measure in (np.linalg.norm, lambda e: abs(e).max())
        ]
        print(f"error against float32, as a share of transformers': {ratios[0]:.2f} rms, {ratios[1]:.2f} max")
        assert max(ratios) <= 1.5


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("tp", [1, 2])
def test_our_kernels(start_2b, reference_logits, tp, deterministic):
    with start_2b(tp=tp, deterministic=deterministic, max_batch_size=2) as engine:
        assert_within_the_bound(engine, reference_logits)


def test_the_flash_attn_package(start_2b, reference_logits):
    pytest.importorskip("flash_attn")
    with start_2b(attention="flash-attn", max_batch_size=2) as engine:
        assert engine.info.attention == {
            "vision": "flash-attn",
            "prefill": "flash-attn",
            "decode": "triton",
        }
        assert_within_the_bound(engine, reference_logits)


def test_pytorchs_attention(start_2b, reference_logits):
    with start_2b(attention="sdpa") as engine:
        for messages, (exact, theirs) in zip(MESSAGES, reference_logits, strict=True):
            _, ours = run(engine, messages, forced=FORCED, max_tokens=len(FORCED))
            assert np.linalg.norm(ours - exact) <= 1.5 * np.linalg.norm(theirs - exact)
