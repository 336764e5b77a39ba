"""Prints a job's resident memory after each thousand items, all of them different pictures.

python tools/batch_memory.py MODEL [COUNT]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from vergence import Batch, Engine


def main(model: str, count: int, folder: Path) -> None:
    (pictures := folder / "pictures").mkdir()
    for seed in range(count):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (112, 112, 3), np.uint8)).save(
            pictures / f"{seed}.jpg"
        )
    with Engine(model, max_model_len=256) as engine:
        before = resident()
        job = Batch(engine, pictures, prompt="Paid?", max_tokens=2, out=folder / "out.jsonl", csv=folder / "out.csv")
        print(f"The engine: {before:.0f} MiB; with the items listed: {resident():.0f} MiB", flush=True)
        for number, _ in enumerate(job, 1):
            if number % 1000 == 0:
                print(f"{number:7,} items: {resident():.0f} MiB", flush=True)
        print(f"{job.progress} With the CSV written: {resident():.0f} MiB")


def resident() -> float:
    return psutil.Process().memory_info().rss / 2**20


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 10_000, Path(scratch))
