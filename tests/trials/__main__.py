"""Runs the trials at full size, all or those named. The exit status is 1 if one misses a bound."""

import json
import os
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from support import oracles, tiny
from vergence.limits import GIB, MIB

from .cases import NEED_AUDIO, TRIALS, run
from .target import started

HOST_MEMORY, LEFT_OVER, HEALTH_SECONDS, SMALL_SECONDS = 2 * GIB, 300 * MIB, 1, 5
IDLE_SECONDS = 2  # for freed memory to go back to the system


def write_qwen(folder):
    """Tiny, but with the published context."""
    tiny.qwen2_vl(folder)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    tiny.edit_json(folder / "config.json", text_config=text | {"max_position_embeddings": 32_768})


def write_vita(folder):
    oracles.write_published_files("vita-1.5", folder, Path(os.environ["VERGENCE_TEST_MODELS"]))
    oracles.write_weights("vita-1.5", folder / "model.safetensors")


def report(name, target):
    began = time.perf_counter()
    try:
        measures, remark = run(name, target, full_size=True)
        time.sleep(IDLE_SECONDS)
        measures.left = target.growth()
    except (AssertionError, OSError) as error:
        print(f"{name:30} FAILED: {error!r:.500}", flush=True)
        return False
    health, small = max(measures.health_seconds), max(measures.small_seconds)
    within = measures.peak <= HOST_MEMORY and measures.left <= LEFT_OVER
    passed = within and health <= HEALTH_SECONDS and small <= SMALL_SECONDS and not measures.failures
    figures = f"{measures.peak / MIB:9.0f}{measures.left / MIB:9.0f}{health:9.2f}{small:9.2f}"
    remark = " ".join([remark, *measures.failures[:1]])
    print(f"{name:30}{figures}{time.perf_counter() - began:8.0f}  {'ok' if passed else 'MISSED'}  {remark}", flush=True)
    return passed


def main(names):
    if unknown := set(names) - set(TRIALS):
        sys.exit(f"There is no trial {unknown.pop()}. The trials are: {', '.join(TRIALS)}.")
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with_audio = [name for name in names if name in NEED_AUDIO]
    if with_audio and "VERGENCE_TEST_MODELS" not in os.environ:
        print(f"Left out, since VERGENCE_TEST_MODELS does not name VITA's small files: {', '.join(with_audio)}")
        with_audio = []
    print(f"{'':30} peak MiB left MiB health s  small s total s")
    results = []
    for write, flags, chosen in (
        (write_qwen, ("--max-pixels", 12_845_056), [name for name in names if name not in NEED_AUDIO]),
        (write_vita, (), with_audio),
    ):
        if chosen:
            with TemporaryDirectory() as model, TemporaryDirectory() as folder:
                write(Path(model))
                with started(model, Path(folder), "--host-memory", f"{HOST_MEMORY // GIB}GiB", *flags) as target:
                    results += [report(name, target) for name in chosen]
    return all(results)


sys.exit(0 if main(sys.argv[1:] or list(TRIALS)) else 1)
