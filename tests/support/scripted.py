"""Stands between the page and its engine: notes what is asked, and can answer with given words."""

import asyncio
import base64
import json
import math
import threading
import time
from dataclasses import replace

from support.requests import ROOT
from vergence import Comparison, Piece, Record, Reply, TokenLogprob

TOKENS_A_SECOND = 500


class Tap:
    def __init__(self, engine):
        self._tokenizer, self._submit = engine.tokenizer, engine.submit
        self.prompts, self.samplings = [], []
        # The tokens of every later reply, each as text or with its probability. At an `Event`, it waits for that.
        self.script = None

    @property
    def last_text(self):
        return self._tokenizer.decode(self.prompts[-1].token_ids)

    def submit(self, prompt, sampling, **more):
        self.prompts.append(prompt)
        self.samplings.append(sampling)
        return self._submit(prompt, sampling, **more) if self.script is None else _Recital(self.script, prompt)


class _Recital:
    def __init__(self, script, prompt):
        self._script, self._prompt, self._is_closed = script, prompt, False

    def close(self, *_):
        self._is_closed = True

    __exit__ = close

    def __enter__(self):
        return self

    async def __aiter__(self):
        start, said, prompt = time.monotonic(), [], self._prompt
        for token in self._script:
            while isinstance(token, threading.Event) and not (token.is_set() or self._is_closed):
                await asyncio.sleep(0.01)
            if self._is_closed:
                break
            if not isinstance(token, threading.Event):
                token, chance = (token, 1) if isinstance(token, str) else token
                await asyncio.sleep(start + len(said) / TOKENS_A_SECOND - time.monotonic())
                said.append(token)
                yield Piece(token, [0], [TokenLogprob(0, math.log(chance), [])])
        reason, seconds = "cancelled" if self._is_closed else "stop", time.monotonic() - start
        facts = ([], prompt.notices, prompt.image_tokens, 0, 0, seconds)
        yield Piece("", reply=Reply("".join(said), [0] * len(said), prompt.token_ids, reason, *facts))


class Referee:
    """Stands in for `Engine.compare`. Each comparison ends when it is let, with a verdict that quotes its question."""

    def __init__(self):
        self.questions, self.may_end = [], threading.Semaphore(0)

    def compare(self, messages, watch, **_):
        parts = messages[-1]["content"]
        self.questions.append(text := "".join(part.get("text", "") for part in parts))
        while not self.may_end.acquire(timeout=0.01):
            watch("Loading the reference", [])
        images = [base64.b64encode(part["image"].read_bytes()).decode() for part in parts if "image" in part]
        result = Comparison.load(ROOT / "tests" / "comparison" / "version_1.json")
        inputs = replace(result.inputs, turns=[{"role": "user", "text": "[image]" * len(images) + text}], images=images)
        return replace(result, summary=f"The verdict on {text}", inputs=inputs)


def doubt(monkeypatch, value):
    """The engine's confidence is 0.25 in each field that has this value, and 0.99 in the others."""

    def confidence(text, *_):
        return {at: 0.25 if one == value else 0.99 for at, one in Record("", json=json.loads(text)).fields().items()}

    monkeypatch.setattr("vergence.results.field_confidence", confidence)
