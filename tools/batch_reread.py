"""Measures what reading again saves and costs, on real SmolVLM and generated receipts of mixed print size.

python tools/batch_reread.py FOLDER [COUNT]

A receipt takes about 35 CPU-seconds. The records stay in FOLDER, so a second run only prints the table.
"""

import sys
from pathlib import Path

from receipts import PROMPT, SCHEMA, write_receipts

from vergence import DOUBTFUL, Batch, Engine, Record

MODEL, ONE_VIEW = "HuggingFaceTB/SmolVLM-256M-Instruct", 512 * 512


def main(folder: Path, count: int) -> None:
    truth = write_receipts(folder / "receipts", count)
    with Engine(MODEL, max_pixels=5 * ONE_VIEW, max_model_len=1024) as engine:  # four tiles and an overview

        def read(name: str, **keywords: float) -> dict[str, Record]:
            out = folder / f"{name}.jsonl"
            job = Batch(engine, folder / "receipts", prompt=PROMPT, schema=SCHEMA, out=out, concurrency=4, **keywords)
            return {record.id: record for record in job}

        reread = read("reread", max_pixels=ONE_VIEW, reread_below=DOUBTFUL)
        low, high = read("low", max_pixels=ONE_VIEW), read("high")  # the caches serve what was read above

    def right(records: dict[str, Record]) -> set[tuple[str, str]]:
        return {(id, key) for id, one in records.items() for key, value in truth[id].items() if one.json[key] == value}

    def row(name: str, records: dict[str, Record], tokens: int) -> None:
        kept, share = len(right(records) & right(high)) / len(right(high)), tokens / spent(high)
        counted = f"{len(right(records)):3} of {3 * count} right"
        print(f"{name:34} {counted}, {kept:6.1%} of full's kept, {share:4.0%} of its tokens")

    row("full resolution", high, spent(high))
    row("one view", low, spent(low))
    row(f"--reread-below {DOUBTFUL}", reread, spent(reread))
    for below in (0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95):
        again = {id: high[id] for id, one in low.items() if one.is_below(below)}
        row(f"{below}, worked out from those two", low | again, spent(low) + spent(again))


def spent(records: dict[str, Record]) -> int:
    return sum(record.image_tokens for record in records.values())


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 32)
