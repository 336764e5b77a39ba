"""Delta nets and experts: routing that flips on a near tie is rounding, and a wrong router or state is not."""

from dataclasses import replace

import pytest
import torch

from support.checkpoints import rewrite
from support.requests import ask, noise

pytestmark = pytest.mark.slow
PICTURE, TEXT = ask(noise(150, 200), "What is this?"), [{"role": "user", "content": "Which experts take these words?"}]


def healthy(engine, messages):
    comparison = engine.compare(messages, max_tokens=6)
    assert comparison.verdict != "mismatch", comparison.summary
    return comparison


def has_flips(comparison):
    return any("near tie, which is rounding" in note for note in comparison.notes)


def test_flips_in_bfloat16_are_rounding_also_between_two_files(start, tiny):
    comparisons = []
    for dtype in ("bfloat16", "float32"):
        with start(tiny("qwen3_vl_moe"), dtype=dtype) as engine:
            comparisons.append(healthy(engine, PICTURE))
    assert list(map(has_flips, comparisons)) == [True, False]
    assert comparisons[0].against(comparisons[1]).verdict != "mismatch"


def test_experts_that_tie_in_float32_flip_in_every_path_and_hide_no_fault(start, tiny_copy):
    def tied(name, weight):
        """Each second expert's row is its neighbour's, but for the last bits."""
        if name.endswith("mlp.gate.weight"):
            weight[1::2] = weight[::2] * (1 + 2**-23 * torch.randn_like(weight[::2]))
            weight[2] = weight[0]
        return weight

    torch.manual_seed(0)
    rewrite(folder := tiny_copy("qwen3_moe"), lambda tensors: {name: tied(name, t) for name, t in tensors.items()})
    with start(folder) as engine:
        comparison = healthy(engine, TEXT)
        assert has_flips(comparison)
        assert all(stage.error < 1e-5 for stage in comparison.stages if stage.name.startswith("decoder"))
        engine._loop.executor.worker.decoder.junctions[3].norm.weight.data.mul_(1.001)
        assert engine.compare(TEXT, max_tokens=6).first_stage == "decoder.1"


def test_a_healthy_hybrid_and_then_its_faults(start, tiny):
    with start(tiny("qwen3_5_moe")) as engine:
        assert healthy(engine, PICTURE).verdict == "identical"
        layers = engine._loop.executor.worker.decoder.layers
        delta_net, experts = layers[2].mixer, layers[1].feed_forward
        delta_net.net = delta_net.net._replace(a_log=delta_net.net.a_log + 0.01)
        assert engine.compare(TEXT, max_tokens=2).first_stage == "decoder.2"

        def never_the_first(logits, routing, route=experts.ops.route):
            return route(logits.index_fill(1, torch.tensor(0, device=logits.device), -100), routing)

        experts.ops = replace(experts.ops, route=never_the_first)
        comparison = engine.compare(TEXT, max_tokens=2)
        assert comparison.first_stage == "decoder.1" and "passed over an expert" in comparison.summary
