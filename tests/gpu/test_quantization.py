"""`--quantization` at published widths, with few layers: Compare, and the bits of `--deterministic`."""

import json
import random
import shutil

import pytest

from support.accuracy import needs_gpu
from support.determinism import differing_requests, results_alone
from support.requests import ask
from support.workloads import mixed_requests
from vergence import Engine

pytestmark = needs_gpu
OPTIONS = {"random_weights": True, "dtype": "bfloat16", "max_batch_size": 4, "num_blocks": 256, "max_model_len": 2048}


@pytest.fixture
def shortened(skeleton, tmp_path):
    def folder_of(name):
        file = shutil.copytree(skeleton(name), tmp_path / name) / "config.json"
        config = json.loads(file.read_text())
        config.get("text_config", config)["num_hidden_layers"] = 2
        config["vision_config"] |= {"depth": 1} | ({"deepstack_visual_indexes": [0]} if "text_config" in config else {})
        file.write_text(json.dumps(config))
        return file.parent

    return folder_of


@pytest.mark.parametrize(
    ("name", "choice"), [("qwen2-vl-2b", "int8"), ("qwen2-vl-2b", "fp8"), ("qwen3-vl-30b-a3b", "int4")]
)
def test_compare_finds_only_rounding(shortened, name, choice):
    with Engine(shortened(name), **OPTIONS, quantization=choice) as engine:
        comparison = engine.compare(ask("Name a colour. " * 30), max_tokens=6)
        in_fp8 = choice == "fp8" and engine._model.loaded[0].fp8_arithmetic
    print(comparison.summary, max(stage.error / stage.noise for stage in comparison.stages if stage.noise))
    assert comparison.verdict != "mismatch"
    assert any("rounds each product's input" in note for note in comparison.notes) == in_fp8


def test_equal_bits_of_fp8_experts_whatever_the_batch(shortened):
    requests = mixed_requests(6, chance := random.Random(0), side=400, longest=15)
    with Engine(shortened("qwen3-vl-30b-a3b"), **OPTIONS, quantization="fp8", deterministic=True) as engine:
        alone = results_alone(engine, requests)
        engine._loop.resize(256)  # which empties the caches
        assert differing_requests(engine, requests, alone, chance) == []
