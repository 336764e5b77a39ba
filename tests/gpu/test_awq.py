"""The published AWQ widths, in float16 with graphs on: the bytes, and the logits against the dequantized model's."""

import json
import shutil

import numpy as np
import torch
import transformers

from support.accuracy import DEVICE, needs_gpu
from support.awq import fill_as_drawn
from support.reference import Reference
from support.requests import ask, run
from support.tiny import edit_json
from vergence import Engine

# More rows than the kernel takes, and fewer.
MESSAGES = [ask("Name a colour. " * 30), ask("Tell me a story.")]
FORCED = list(range(1000, 9000, 1000))
LAYERS = 6  # they are all alike
FLOAT16_LAYERS = 2 * LAYERS * 1536 * (2 * 1536 + 2 * 256 + 3 * 8960)


def reference_logits(folder, dtype):
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    with DEVICE:
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    fill_as_drawn(model, DEVICE)
    reference = Reference(folder, model=model)
    return [reference.forced_logits(messages, FORCED) for messages in MESSAGES]


@needs_gpu
def test_bytes_and_logits(skeleton, tmp_path):
    folder = shutil.copytree(skeleton("qwen2-vl-2b-awq"), tmp_path / "awq")
    vision = json.loads((folder / "config.json").read_text())["vision_config"]
    edit_json(folder / "config.json", num_hidden_layers=LAYERS, vision_config=vision | {"depth": 1})
    with Engine(folder, random_weights=True, num_blocks=256, max_batch_size=1) as engine:
        (loaded,) = engine._model.loaded
        assert loaded.graphs and engine._model.decisions.setup.dtype == "float16"
        ours = [run(engine, messages, forced=FORCED, max_tokens=len(FORCED))[1] for messages in MESSAGES]
    share = (loaded.decoder_bytes - 2 * 151936 * 1536) / FLOAT16_LAYERS
    print(f"the decoder's layers take {share:.1%} of their float16 bytes")
    assert 0.25 < share < 0.3

    exact, theirs = (reference_logits(folder, dtype) for dtype in (torch.float32, torch.float16))
    for our, their, truth in zip(ours, theirs, exact, strict=True):
        ratios = [measure(our - truth) / measure(their - truth) for measure in (np.linalg.norm, lambda e: abs(e).max())]
        print(f"error against float32, as a share of transformers': {ratios[0]:.2f} rms, {ratios[1]:.2f} max")
        assert max(ratios) <= 1.5
