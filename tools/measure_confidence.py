"""Measures how well a field's confidence ranks wrong values below right ones, on generated receipts.

python tools/measure_confidence.py FILE.jsonl [COUNT]

Each reply's tokens are added to FILE, so a second run only compares the formulas. A receipt takes about 5 CPU-seconds.
"""

import json
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from receipts import PROMPT, receipt

from vergence import DOUBTFUL
from vergence.structured.confidence import field_confidence, leaf_tokens

MODEL, ONE_VIEW = "HuggingFaceTB/SmolVLM-256M-Instruct", 512 * 512
SCHEMA = {
    "type": "object",
    "properties": {
        "shop": {"type": "string", "maxLength": 24},
        "number": {"type": "integer"},
        "total": {"type": "number"},
    },
    "required": ["shop", "number", "total"],
}
FIRST_SEED, BLURS = 1000, (0, 0, 3, 5, 7)  # a radius in pixels; the print's size varies with the seed too
FORMULAS: dict[str, Callable[[list[float]], float]] = {
    "least": min,
    "product": sum,
    "geometric mean": lambda logprobs: sum(logprobs) / len(logprobs),
    "first": lambda logprobs: logprobs[0],
}


def read_receipts(seeds: range) -> Iterator[dict[str, Any]]:
    from vergence import Engine, Probe

    with Engine(MODEL, dtype="float32", max_pixels=ONE_VIEW, max_model_len=512, max_batch_size=1) as engine:
        for seed in seeds:
            picture, truth = receipt(seed, blur=BLURS[seed % len(BLURS)])
            prompt = engine.prepare([{"role": "user", "content": [picture, PROMPT]}], schema=SCHEMA)
            sampling = engine.sampling({"temperature": 0, "max_tokens": 80, "logprobs": True})
            reply = list(engine.submit(prompt, sampling, probe := Probe()))[-1].reply
            yield {
                "version": 1,
                "truth": {"shop": truth["shop"], "number": int(truth["number"]), "total": float(truth["total"])},
                "text": reply.text,
                "finished": reply.parsed is not None,
                "tokens": [engine.tokenizer.token_bytes(token).hex() for token in reply.token_ids],
                "raw": [entry.logprob for entry in reply.logprobs],
                "allowed": list(among_allowed(prompt.matcher.result().deep_copy(), reply.token_ids, probe.logits)),
            }


def among_allowed(matcher: Any, tokens: list[int], logits: list[np.ndarray]) -> Iterator[float]:
    """Each token's log-probability among those that the schema allowed in its place."""
    for token, row in zip(tokens, logits, strict=True):
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(row)] > 0
        yield float(row[token] - np.logaddexp.reduce(row[allowed].astype(float)))
        matcher.consume_token(token)


def auroc(scores: np.ndarray, right: np.ndarray) -> float:
    """The chance that a wrong field scores below a right one. A tie counts half."""
    return float((np.sign(scores[right][:, None] - scores[~right]).mean() + 1) / 2)


def report(records: list[dict[str, Any]]) -> None:
    finished = [record for record in records if record["finished"]]
    fields = []  # whether it is right, the engine's confidence, its pointer, its reply and its tokens there
    for record in finished:
        tokens, values = list(map(bytes.fromhex, record["tokens"])), json.loads(record["text"])
        confidence = field_confidence(record["text"], tokens, record["allowed"])
        for pointer, span in leaf_tokens(record["text"], tokens).items():
            fields.append(
                (values[pointer[1:]] == record["truth"][pointer[1:]], confidence[pointer], pointer, record, span)
            )
    right, ours, pointers = (np.array([field[column] for field in fields]) for column in range(3))
    print(f"{len(finished)} of {len(records)} replies finished; {(~right).sum()} of {len(right)} fields are wrong.")
    print(f"AUROC of the engine's confidence: {auroc(ours, right):.3f}")
    for pointer in dict.fromkeys(pointers):
        own = pointers == pointer
        print(f"  {pointer}: {auroc(ours[own], right[own]):.3f}, with {(~right[own]).sum()} wrong")
    for below in sorted({0.3, 0.5, 0.6, 0.7, 0.8, 0.9, DOUBTFUL}):
        doubted = ours < below
        print(f"Below {below}: {doubted[~right].mean():.0%} of wrong fields, {doubted[right].mean():.0%} of right.")
    for name, formula in FORMULAS.items():
        for kind in ("raw", "allowed"):
            scores = np.array([math.exp(formula(record[kind][span])) for *_, record, span in fields])
            print(f"{name}, {kind}: {auroc(scores, right):.3f}")


if __name__ == "__main__":
    file, count = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 100
    saved = list(map(json.loads, file.read_text().splitlines())) if file.exists() else []
    if len(saved) < count:
        with file.open("a", buffering=1) as lines:
            for new in read_receipts(range(FIRST_SEED + len(saved), FIRST_SEED + count)):
                saved.append(new)
                print(json.dumps(new), file=lines)
    report(saved)
