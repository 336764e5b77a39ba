import pickle
import signal
import socket
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from support.forks import forked_ranks, living_ranks  # noqa: F401
from support.processes import alive, listening
from support.requests import Started, ask, eventually, noise, run
from support.servers import Command
from vergence import Engine, EngineError, Options, SetupError
from vergence.executor import distributed as group
from vergence.executor import wire
from vergence.inputs.prompt import View
from vergence.runtime.protocol import EncoderWork, ScheduledBatch, SlotSetup, Splice, Step
from vergence.worker.worker import Worker

pytestmark = pytest.mark.slow
PICTURES = ask("Compare", noise(150, 100), "with", noise(60, 130, 1), "and", noise(90, 90, 2))


@pytest.mark.parametrize("family", ["qwen2_vl", "smolvlm", "gpt2"])
def test_greedy_tokens_at_every_tp_equal_those_at_one(start, tiny, family):
    requests = ["A bare prompt", "Another one" if family == "gpt2" else PICTURES]
    with start(tiny(family)) as engine:
        expected = [run(engine, messages, max_tokens=24) for messages in requests]
        all_bytes = engine._model.loaded[0].decoder_bytes
    for tp in (2, 3, 4):
        with start(tiny(family), tensor_parallel_size=tp) as engine:
            running = [Started(engine, messages, max_tokens=24) for messages in requests]
            for started, (expected_reply, expected_logits) in zip(running, expected, strict=True):
                reply, logits = started.result()
                assert reply.token_ids == expected_reply.token_ids
                assert np.abs(logits - expected_logits).max() <= 1e-3
            if family != "gpt2":  # the tiny one's table of positions, which no rank can share, is a fifth of it
                assert max(rank.decoder_bytes for rank in engine._model.loaded) <= 0.6 * all_bytes
    assert not living_ranks()


def test_more_ranks_than_heads_or_gpus_are_refused(start, tiny, monkeypatch):
    with pytest.raises(SetupError, match="--tp 7 is more than the model's 6 attention heads"):
        start(tiny("qwen2_vl"), tp=7)
    monkeypatch.delenv("VERGENCE_SHARE_GPU")
    monkeypatch.setattr("vergence.launch.select_device", lambda _: torch.device("cuda:0"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(SetupError, match=r"2 ranks need 2 GPUs.*finds 1"):
        start(tiny("qwen2_vl"), tp=2)


def test_a_rank_that_stalls_with_its_heart_beating_is_named_and_replaced(start, tiny, with_fault):
    with_fault("""
        from vergence.worker.worker import Worker
        forward = Worker.forward
        Worker.forward = lambda self, step: time.sleep(1e6) if len(step.batch.tokens) == 5 else forward(self, step)
    """)
    with start(tiny("gpt2"), tp=2, rank_timeout=3) as engine:
        expected = engine.chat("Fine", max_tokens=4).token_ids
        with pytest.raises(EngineError, match="Rank 1 stalled"):
            engine.chat("Stall")
        assert engine.chat("Fine", max_tokens=4).token_ids == expected


def test_a_rank_that_hangs_while_the_group_forms_is_named(start, tiny, with_fault, monkeypatch):
    with_fault("""
        import torch.distributed
        torch.distributed.init_process_group = lambda *_, **__: time.sleep(1e6)
    """)
    monkeypatch.setattr(group, "_START_PATIENCE", 1)
    with pytest.raises(SetupError, match=r"[Rr]ank 1 stalled for 4 s while joining the group.*--rank-timeout"):
        start(tiny("gpt2"), tp=2, rank_timeout=4)
    assert not living_ranks()


def test_memory_running_out_on_one_rank_fails_only_the_request_involved(start, tiny, with_fault):
    with_fault("""
        from vergence.models.encoders.vision import Tower
        def encode(*_):
            raise MemoryError
        Tower.encode = encode
    """)
    with start(tiny("qwen2_vl"), tp=2, max_pixels=200_000, max_step_tokens=2048, device="cpu") as engine:
        bystander = Started(engine, "Go on.", max_tokens=100)
        with pytest.raises(EngineError, match="Memory ran out"):
            engine.chat(ask(noise(28, 28), noise(28, 28, 1)), min_pixels=1)
        assert bystander.result()[0].token_ids == run(engine, "Go on.", max_tokens=100)[0].token_ids
        assert engine.stats().restarts == 0


def test_every_thread_of_a_rank_that_waits_for_the_device_has_chosen_it(start, tiny, with_fault):
    with_fault("""
        import threading
        from vergence import hardware
        from vergence.worker.worker import Launched
        chosen, output = set(), Launched.output
        hardware.use_device = lambda device: chosen.add(threading.current_thread())
        def checked(self):
            assert {threading.main_thread(), threading.current_thread()} == chosen and len(chosen) == 2
            return output(self)
        Launched.output = checked
    """)
    with start(tiny("gpt2"), tp=2) as engine:
        assert engine.chat("Hello", max_tokens=2).token_ids


def test_a_rank_whose_download_takes_longer_than_the_timeout_is_waited_for(tiny, with_fault, monkeypatch):
    with_fault("""
        from vergence.worker import loading
        class Absent(type(loading.Path())):
            is_dir = lambda self: False
        def download(name, revision, progress, model_impl, real=loading.Checkpoint):
            for share in range(1, 21):
                progress("Downloading", share / 20)
                time.sleep(0.2)
            return real(name)
        loading.Path, loading.Checkpoint = Absent, download
    """)
    monkeypatch.setattr(group, "_START_PATIENCE", 1)
    heard, options = [], Options.parse(model=tiny("gpt2"), tp=2, rank_timeout=3, gpu_memory="2GiB")
    with Engine.from_options(options, progress=lambda *report: heard.append(report)) as engine:
        assert engine.chat("Hello", max_tokens=2).token_ids
    assert len({share for activity, share in heard if activity == "Downloading"}) > 3


@pytest.mark.parametrize("tp", [1, 2])
def test_if_lent_memory_does_not_come_back_serving_goes_on_with_less(
    start, tiny, with_fault, monkeypatch, tmp_path, tp
):
    planted = f"""
        import os
        from vergence.worker.worker import Worker
        resize = Worker._resize_cache
        def within_what_is_left(self, blocks):
            if blocks > 100 and os.path.exists({str(tmp_path / "taken")!r}):
                self.blocks = 0
                raise MemoryError
            resize(self, blocks)
        Worker._resize_cache = within_what_is_left
    """
    with_fault(planted)
    monkeypatch.setattr(Worker, "_resize_cache", Worker._resize_cache)  # to be undone
    exec(textwrap.dedent(planted), {})
    with start(tiny("gpt2"), tp=tp, num_blocks=160, max_model_len=320) as engine:
        expected = run(engine, "Go on.", max_tokens=60)[0].token_ids
        with engine.lending_memory(2**30):
            (tmp_path / "taken").touch()
            bystander = Started(engine, "Go on.", max_tokens=60)
        assert bystander.result()[0].token_ids == expected
        assert engine.health().ok and sum(engine.stats().kv_blocks.values()) == 90
        (tmp_path / "taken").unlink()
        with engine.lending_memory(2**30):
            pass
        assert sum(engine.stats().kv_blocks.values()) == 160


def test_memory_that_was_lent_comes_back_after_an_outage(start, tiny, monkeypatch):
    with start(tiny("gpt2"), num_blocks=160, max_model_len=320) as engine:
        with monkeypatch.context() as patch, engine.lending_memory(2**30):
            for method in ("forward", "reset"):
                patch.setattr(Worker, method, lambda *_: 1 / 0)
            with pytest.raises(EngineError):
                engine.chat("Hello")
            eventually(lambda: "could not restart" in engine.health().trouble)
        eventually(lambda: engine.health().ok)
        assert sum(engine.stats().kv_blocks.values()) == 160


def test_two_groups_run_side_by_side_on_loopback_only(start, tiny):
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(lambda _: start(tiny("gpt2"), tp=2), range(2))
    with first, second:
        assert first.chat("Hello", max_tokens=5).token_ids == second.chat("Hello", max_tokens=5).token_ids
        assert listening([psutil.Process(), *living_ranks()]) == {"127.0.0.1"}


@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), signal.SIGKILL)"], ids=["exit", "SIGKILL"])
def test_a_script_needs_no_main_guard_and_leaves_no_rank_behind(tiny, tmp_path, ending):
    (tmp_path / "script.py").write_text(
        "import os, signal, psutil\n"
        "from vergence import Engine\n"
        f"engine = Engine({str(tiny('gpt2'))!r}, tp=2, gpu_memory='2GiB')\n"
        "busy = engine.stream('Hello', ignore_eos=True)\n"
        "next(busy)\n"
        "ranks = [child.pid for child in psutil.Process().children()]\n"
        "os.kill(ranks[0], signal.SIGSTOP)\n"
        "print('ranks', *ranks, flush=True)\n" + ending
    )
    with Command(sys.executable, tmp_path / "script.py") as script:
        eventually(lambda: "ranks " in script.output, seconds=200)
        ranks = list(map(int, script.output.partition("ranks ")[2].split()[:2]))
        eventually(lambda: not any(map(alive, ranks)), seconds=10)
        assert script.process.wait(20) == (-signal.SIGKILL if ending else 0)


def test_the_wire_carries_our_types_and_no_pickles():
    view = View("key", np.arange(24, dtype=np.uint8).reshape(2, 4, 3), 1)
    positions = np.arange(12, dtype=np.int32).reshape(3, 4)[:, 1:]
    row, none = np.arange(3, dtype=np.int32), np.empty(0, np.int32)
    splices, setups = [Splice("key", 0, 1, 2)], [SlotSetup(1, row, row)]
    batch = ScheduledBatch(row, positions, row, positions, none, splices, row, positions, setups, [0], [])
    step = Step(batch, EncoderWork(["old"], [view]), 7)
    left, right = socket.socketpair()
    with left, right:
        wire.send(left, wire.encode(step))
        assert repr(wire.receive(right)) == repr(step)
        for payload in (pickle.dumps(step), b'{"$": "Popen", "args": "true"}'):
            left.sendall(len(payload).to_bytes(4, "little") + payload)
            with pytest.raises(ValueError):
                wire.receive(right)
