"""Collects a request's replies as the engine writes them, and sends them as fast as the client reads."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from itertools import starmap
from typing import Any

from starlette.types import Send

from vergence import Lease, Piece, Prompt, Reply, Stream, VergenceError

from ..request_log import Entry
from .errors import describe, to_json
from .formats import Format
from .schemas import Json

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the pieces back
]
_PIECES_AT_ONCE, _BYTES_AT_ONCE = 16, 64 * 1024

# Bytes of the host's memory, rounded up from what these objects take in CPython.
_PIECE, _TOKEN, _PROMPT_TOKEN = 384, 64, 32
_AUDIO_COPIES = 6  # the pieces, the whole, and its base64 as text and as JSON
_CHARGED_AT_ONCE = 128 * 1024


class Answer:
    def __init__(self, form: Format, prompts: list[Prompt], lease: Lease, entry: Entry) -> None:
        self.streams: list[Stream] = []  # one for each choice
        self._form, self._lease, self._entry = form, lease, entry
        self._prompt_bytes, self._uncharged = sum(prompt.nbytes for prompt in prompts), 0
        self._prompts = len(prompts)
        self._replies: dict[int, Reply] = {}
        self._arrivals: asyncio.Queue[tuple[int, Piece] | VergenceError] = asyncio.Queue()
        entry.prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        entry.image_tokens = sum(prompt.image_tokens for prompt in prompts)

    async def collect(self) -> None:
        """Returns when generation has ended, however little of it has been sent."""
        self._charge(_PROMPT_TOKEN * self._entry.prompt_tokens * len(self.streams) // self._prompts)
        pumps = asyncio.gather(*map(self._pump, range(len(self.streams))))
        try:
            await asyncio.shield(pumps)
        except asyncio.CancelledError:
            self.close()
            await pumps  # for a step at most. The log then has the tokens that were written
            raise
        self._lease.release(self._prompt_bytes)

    async def deliver(self, send: Send, threads: Executor) -> None:
        """Raises a failure that comes before the first byte."""
        if self._form.streams:
            return await self._send_events(send, threads)
        async for _ in self._batches():
            pass
        body = await asyncio.wrap_future(threads.submit(lambda: to_json(self._form.whole(self._in_order())).encode()))
        await _send_json(send, body)

    def close(self) -> None:
        for stream in self.streams:
            stream.close()

    async def _send_events(self, send: Send, threads: Executor) -> None:
        form = self._form

        async def emit(write: Callable[..., str], *arguments: Any, more: bool = True) -> None:
            text = await asyncio.wrap_future(threads.submit(write, *arguments)) if form.is_bulky else write(*arguments)
            if text:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        def events(batch: list[tuple[int, Piece]]) -> str:
            return "".join(starmap(form.events, batch))

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        await emit(form.opening)
        try:
            async for batch in self._batches():
                await emit(events, batch)
        except VergenceError as error:
            failure = describe(error)
            self._entry.end(failure.status, failure.code)
            await emit(form.failure, failure, more=False)
        else:
            await emit(form.closing, self._in_order(), more=False)

    async def _batches(self) -> AsyncIterator[list[tuple[int, Piece]]]:
        """What has arrived for all the choices, to be written at once."""
        while len(self._replies) < len(self.streams):
            arrivals = [await self._arrivals.get()]
            arrivals += [self._arrivals.get_nowait() for _ in range(min(self._arrivals.qsize(), _PIECES_AT_ONCE))]
            failed_at = next((at for at, one in enumerate(arrivals) if isinstance(one, VergenceError)), None)
            batch = [arrival for arrival in arrivals[:failed_at] if isinstance(arrival, tuple)]
            self._replies |= {index: piece.reply for index, piece in batch if piece.reply}
            yield batch
            self._charge(-sum(_unread_bytes(piece) for _, piece in batch))
            for arrival in arrivals:
                if isinstance(arrival, VergenceError):
                    raise arrival
            if not self._arrivals.empty():
                await asyncio.sleep(0)  # a backlog must not keep the other connections waiting

    async def _pump(self, index: int) -> None:
        try:
            async for pieces in self.streams[index].batches():
                for piece in pieces:
                    self._arrivals.put_nowait((index, piece))
                    self._charge(_unread_bytes(piece) + (_AUDIO_COPIES * len(piece.audio.pcm) if piece.audio else 0))
                if reply := pieces[-1].reply:
                    self._charge(_TOKEN * len(reply.token_ids))
                    self._entry.count(reply)
        except VergenceError as error:
            self._arrivals.put_nowait(error)
            self.close()

    def _charge(self, size: int) -> None:
        self._uncharged += size
        if abs(self._uncharged) >= _CHARGED_AT_ONCE:
            size, self._uncharged = self._uncharged, 0
            (self._lease.charge if size > 0 else self._lease.release)(abs(size))

    def _in_order(self) -> list[Reply]:
        return [self._replies[index] for index in sorted(self._replies)]


class Lookup:
    """An answer that needs no generation."""

    def __init__(self, content: Json) -> None:
        self._body = to_json(content).encode()

    async def collect(self) -> None:
        pass

    async def deliver(self, send: Send, threads: Executor) -> None:
        await _send_json(send, self._body)

    def close(self) -> None:
        pass


async def _send_json(send: Send, body: bytes) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for start in range(0, len(body), _BYTES_AT_ONCE):
        stop = start + _BYTES_AT_ONCE
        await send({"type": "http.response.body", "body": body[start:stop], "more_body": stop < len(body)})


def _unread_bytes(piece: Piece) -> int:
    return _PIECE + _TOKEN * len(piece.token_ids)
