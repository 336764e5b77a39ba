"""Kills a job on real SmolVLM twice, and compares its records with those of an unbroken run.

python tools/batch_resume.py FOLDER [COUNT]

Each of the two runs takes about 6 CPU-seconds a receipt. What is in FOLDER from before is resumed.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

from receipts import PROMPT, SCHEMA, write_receipts

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
FLAGS = ("--model", MODEL, "--deterministic", "--max-pixels", "262144", "--max-model-len", "512")


def count_lines(file: Path) -> int:
    return file.read_bytes().count(b"\n") if file.exists() else 0


def run(folder: Path, name: str, *flags: str, kill_at: int | None = None) -> Path:
    """`kill_at` counts lines."""
    out, question = folder / f"{name}.jsonl", ("--prompt", PROMPT, "--schema", str(folder / "schema.json"))
    command = [sys.executable, "-m", "vergence_demo", "batch", str(folder / "receipts"), *question, *FLAGS, *flags]
    with subprocess.Popen([*command, "--out", str(out)]) as job:
        while kill_at and job.poll() is None and count_lines(out) < kill_at:
            time.sleep(0.2)
        if kill_at:
            job.kill()
    print(f"{name}: status {job.returncode}, {count_lines(out)} lines", flush=True)
    return out


def main(folder: Path, count: int) -> bool:
    truth = write_receipts(receipts := folder / "receipts", count)
    (folder / "truth.json").write_text(json.dumps(truth))
    (folder / "schema.json").write_text(json.dumps(SCHEMA))
    broken = {
        "0000 empty.jpg": b"",
        "0040 cut.jpg": (receipts / "0000.jpg").read_bytes()[:9000],
        "bad.pdf": b"%PDF-1.4",
    }
    for name, content in broken.items():
        (receipts / name).write_bytes(content)

    run(folder, "killed", "--concurrency", "3", kill_at=count // 4)
    run(folder, "killed", "--concurrency", "2", kill_at=count // 2)
    killed, unbroken = run(folder, "killed"), run(folder, "unbroken")

    records = [json.loads(line) for line in killed.read_bytes().splitlines()]
    answers = {record["id"]: record["json"] for record in records if not record["error"]}
    checks = {
        "one line for each file": sorted(record["id"] for record in records) == sorted([*truth, *broken]),
        "errors for the broken files alone": answers.keys() == truth.keys(),
        "every answer has the schema's fields": all(list(one or ()) == SCHEMA["required"] for one in answers.values()),
        "the same bytes as the unbroken run": killed.read_bytes() == unbroken.read_bytes(),
    }
    for claim, holds in checks.items():
        print(f"{claim}: {'yes' if holds else 'NO'}")
    return all(checks.values())


if __name__ == "__main__":
    sys.exit(0 if main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 100) else 1)
