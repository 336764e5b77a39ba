from dataclasses import replace

from support.requests import CAT, ask
from vergence.worker.graphs import DecodeGraphs

MESSAGES = ask(CAT, "Describe this image.")


def test_a_healthy_run_raises_no_alarm_and_planted_faults_are_placed(start_2b):
    with start_2b(num_blocks=None, gpu_memory="16GiB") as engine:  # so that the KV pool must lend its memory
        worker, blocks = engine.loop.executor.worker, engine.decisions.memory.capacity.most_blocks
        healthy = engine.compare(MESSAGES, max_tokens=24)
        print(healthy.summary, *healthy.notes, max(s.error / s.noise for s in healthy.stages if s.noise), sep="\n")
        assert healthy.verdict != "mismatch"
        assert healthy.reference.settings["hardware"] == healthy.engine.settings["hardware"]
        assert worker.graphs and worker.blocks == blocks

        sound = worker.decoder.blocks[17]
        exchanged = sound.mlp_in.weight.roll(len(sound.mlp_in.weight) // 2, 0)  # the gate and the up projection
        worker.decoder.blocks[17] = replace(sound, mlp_in=sound.mlp_in._replace(weight=exchanged))
        assert engine.compare(MESSAGES, max_tokens=8).first_stage == "decoder.17"


def test_a_fault_in_the_graphs_alone_is_placed(start_2b, monkeypatch):
    with start_2b() as engine:
        replay = DecodeGraphs.replay  # as if the graph had kept the context length that it was captured with
        monkeypatch.setattr(
            DecodeGraphs, "replay", lambda self, runs: replay(self, [replace(r, start=9) for r in runs])
        )
        comparison = engine.compare(MESSAGES, max_tokens=8)
    print(comparison.summary)
    assert (comparison.first_stage, "Only the graph-captured path" in comparison.summary) == ("logits", True)
