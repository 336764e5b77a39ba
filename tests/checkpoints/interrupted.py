"""Runs `prepare` in forks of one process, so that many runs cost one import. Prints what it saw as JSON."""

import json
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

from vergence_ckpt import check, plan, prepare

source, large, out = map(Path, sys.argv[1:])


def forked(work):
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return child


def killed_runs():
    """Most are killed at a random report of progress, or a moment after; the last ones run into the final rename."""
    planned, reports, rng = plan(str(source), out, dtype="bfloat16", shard_size="200KB"), [], random.Random(0)
    prepare(planned, progress=lambda *_: reports.append(None))
    for moment in [*rng.sample(range(len(reports)), 10), *[len(reports) - 1] * 5]:
        shutil.rmtree(out, ignore_errors=True)
        reached, tell = os.pipe()
        counter = iter(range(len(reports)))

        def progress(*_, moment=moment, counter=counter, tell=tell):
            if next(counter) == moment:
                os.write(tell, b".")

        child = forked(lambda progress=progress: prepare(planned, progress=progress))
        os.close(tell)
        assert os.read(reached, 1)
        time.sleep(rng.choice([0, 0.001, 0.01]))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        yield "absent" if not out.exists() else "whole" if check(str(out), deep=True).ok else "half-made"
    shutil.rmtree(out, ignore_errors=True)


def peak_memory(work):
    return os.wait4(forked(work), 0)[2].ru_maxrss * 1024


def growth(model):
    planned = plan(str(model), target := large / "converted", dtype="bfloat16")
    grown = peak_memory(lambda: prepare(planned)) - peak_memory(lambda: None)
    size = (target / "model.safetensors").stat().st_size
    shutil.rmtree(target)
    return grown, size


print(json.dumps({"killed": list(killed_runs()), "growth": [growth(model) for model in sorted(large.iterdir())]}))
