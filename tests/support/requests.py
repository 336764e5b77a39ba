"""Pictures, messages, and ways to run them on an engine."""

import base64
import io
import struct
import threading
import time
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from vergence import Probe

ROOT = Path(__file__).parents[2]
CAT, COFFEE, ROCKET = (ROOT / "assets" / "examples" / name for name in ("cat.png", "coffee.png", "rocket.jpg"))
SMOLVLM, GPT2 = "HuggingFaceTB/SmolVLM-256M-Instruct", "openai-community/gpt2"


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def saved(picture, format="PNG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, format, **options)
    return buffer.getvalue()


def png_declaring(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return saved(noise(9, 9))[:12] + header + struct.pack(">I", zlib.crc32(header)) + saved(noise(9, 9))[33:]


def data_url(data, mime="image/png"):
    return f"data:{mime};base64,{base64.b64encode(data if isinstance(data, bytes) else saved(data)).decode()}"


def turn(role, *parts):
    def part(given):
        if isinstance(given, str) and given.startswith("data:"):
            return {"type": "image_url", "image_url": {"url": given}}
        return {"type": "text", "text": given} if isinstance(given, str) else {"type": "image", "image": given}

    return {"role": role, "content": list(map(part, parts))}


def ask(*parts):
    return [turn("user", *parts)]


class Started:
    """A request whose logits are kept. Greedy and of full length, unless told otherwise."""

    def __init__(self, engine, messages, forced=(), max_pixels=None, **settings):
        self.probe = Probe(list(forced))
        sampling = engine.sampling({"temperature": 0, "ignore_eos": True, "max_tokens": 8, **settings})
        self.stream = engine.submit(engine.prepare(messages, max_pixels=max_pixels), sampling, self.probe)

    def result(self):
        reply = next(piece.reply for piece in self.stream if piece.reply)
        return reply, np.stack(self.probe.logits)


def run(engine, messages, **settings):
    return Started(engine, messages, **settings).result()


@contextmanager
def arriving_together(engine):
    """No step runs meanwhile, or a tiny model may finish one request before the next is sent."""
    engine._loop._inbox.put((all_sent := threading.Event()).wait)
    try:
        yield
    finally:
        all_sent.set()


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


def assert_no_block_lost(engine):
    stats = eventually(lambda: (now := engine.stats()).waiting + now.running == 0 and now)
    assert stats.kv_blocks["used"] == 0
    assert stats.kv_blocks["free"] + stats.kv_blocks["cached"] == engine._loop.scheduler.cache.pool.size
