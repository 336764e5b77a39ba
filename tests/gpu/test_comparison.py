from dataclasses import replace

import numpy as np
import torch

from support.requests import CAT, ask
from vergence.worker.graphs import StepGraphs

MESSAGES = ask(CAT, "Describe this image.")


def test_a_healthy_run_raises_no_alarm_and_planted_faults_are_placed(start_2b):
    with start_2b(num_blocks=None, gpu_memory="16GiB") as engine:  # so that the KV pool must lend its memory
        worker, blocks = engine._loop.executor.worker, engine._model.decisions.memory.capacity.most_blocks
        healthy = engine.compare(MESSAGES, max_tokens=24)
        print(healthy.summary, *healthy.notes, max(s.error / s.noise for s in healthy.stages if s.noise), sep="\n")
        assert healthy.verdict != "mismatch"
        assert healthy.reference.settings["hardware"] == healthy.engine.settings["hardware"]
        assert worker.graphs and worker.blocks == blocks

        weight = worker.decoder.layers[17].feed_forward.input.weight
        with torch.inference_mode():
            weight.copy_(weight.roll(len(weight) // 2, 0))  # the gate and the up projection change places
        assert engine.compare(MESSAGES, max_tokens=8).first_stage == "decoder.17"


def test_a_fault_in_the_graphs_alone_is_placed(start_2b, monkeypatch):
    with start_2b() as engine:
        forward = StepGraphs.forward

        def short_sighted(self, batch, embed):  # as if a graph had kept the context length that it was captured with
            extents = batch.extents.copy()
            extents[:, 2] = np.maximum(extents[:, 1], 9)
            return forward(self, replace(batch, extents=extents), embed)

        monkeypatch.setattr(StepGraphs, "forward", short_sighted)
        comparison = engine.compare(MESSAGES, max_tokens=8)
    print(comparison.summary)
    assert (comparison.first_stage, "Only the graph-captured path" in comparison.summary) == ("logits", True)
