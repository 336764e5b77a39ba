"""Prints a job's resident memory after each thousand items, all of them different pictures.

python tools/batch_memory.py MODEL BUDGET [COUNT]

BUDGET is the engine's --gpu-memory. Keep it small, so that the caches are full within the first thousand.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from vergence import Batch, Engine


def main(model: str, budget: str, count: int, folder: Path) -> None:
    (pictures := folder / "pictures").mkdir()
    for seed in range(count):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (112, 112, 3), np.uint8)).save(
            pictures / f"{seed}.jpg"
        )
    with Engine(model, gpu_memory=budget, max_model_len=256, max_batch_size=8) as engine:
        before = resident()
        job = Batch(engine, pictures, prompt="Paid?", max_tokens=2, out=folder / "out.jsonl", csv=folder / "out.csv")
        print(f"The engine: {before:.0f} MiB; with the items listed: {resident():.0f} MiB", flush=True)
        for number, _ in enumerate(job, 1):
            if number % 1000 == 0:
                cached = engine.stats().encoder_cache_tokens
                print(f"{number:7,} items: {resident():.0f} MiB, with {cached:,} image tokens cached", flush=True)
        print(f"{job.progress} With the CSV written: {resident():.0f} MiB")


def resident() -> float:
    return psutil.Process().memory_info().rss / 2**20


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], sys.argv[2], int(sys.argv[3]) if sys.argv[3:] else 10_000, Path(scratch))
