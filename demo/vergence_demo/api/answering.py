"""Collects a request's replies as the engine writes them, and sends them as fast as the client reads."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Executor
from itertools import groupby
from typing import Any

from starlette.types import Send

from vergence import Lease, Piece, Prompt, Reply, Sampling, Stream, VergenceError

from ..request_log import Entry
from .errors import describe, error_body, to_json
from .formats import Format

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the pieces back
]
_PIECES_AT_ONCE, _BYTES_AT_ONCE = 16, 64 * 1024

# Bytes of the host's memory, rounded up from what these objects take in CPython.
_PIECE, _TOKEN, _PROMPT_TOKEN = 384, 64, 32
_TOKEN_LOGPROB, _TOP_LOGPROB, _LOGPROB_AS_JSON = 256, 128, 320
_AUDIO_COPIES = 6  # the pieces, the whole, and its base64 as text and as JSON
_CHARGED_AT_ONCE = 128 * 1024


def memory_for_logprobs(sampling: Sampling, tokens: int, streams: bool) -> int:
    """They can make a reply large, so a request waits for this before it starts. The rest counts as it comes."""
    as_json = 0 if streams else _LOGPROB_AS_JSON
    return sampling.logprobs * tokens * (_TOKEN_LOGPROB + as_json + sampling.top_logprobs * (_TOP_LOGPROB + as_json))


class Answer:
    def __init__(self, form: Format, prompts: list[Prompt], lease: Lease, entry: Entry) -> None:
        self.streams: list[Stream] = []  # one for each choice
        self._form, self._lease, self._entry = form, lease, entry
        self._prompt_bytes, self._uncharged = sum(prompt.nbytes for prompt in prompts), 0
        self._replies: dict[int, Reply] = {}
        self._arrivals: asyncio.Queue[tuple[int, Piece] | VergenceError] = asyncio.Queue()
        form.prompt_token_ids = [prompt.token_ids for prompt in prompts]
        entry.prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        entry.image_tokens = sum(prompt.image_tokens for prompt in prompts)

    async def collect(self) -> None:
        """Returns when generation has ended, however little of it has been sent."""
        self._charge(_PROMPT_TOKEN * self._entry.prompt_tokens * len(self.streams) // len(self._form.prompt_token_ids))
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
            return await self._send_events(send)
        async for _ in self._batches():
            pass
        body = await asyncio.wrap_future(threads.submit(lambda: to_json(self._form.whole(self._in_order())).encode()))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for start in range(0, len(body), _BYTES_AT_ONCE):
            stop = start + _BYTES_AT_ONCE
            await send({"type": "http.response.body", "body": body[start:stop], "more_body": stop < len(body)})

    def close(self) -> None:
        for stream in self.streams:
            stream.close()

    async def _send_events(self, send: Send) -> None:
        async def emit(*events: Any, more: bool = True) -> None:
            lines = (event if event == "[DONE]" else to_json(event) for event in events)
            body = "".join(f"data: {line}\n\n" for line in lines).encode()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            async for batch in self._batches():
                await emit(*filter(None, (self._form.chunk(*arrival) for arrival in batch)))
            if self._form.includes_usage:
                await emit(self._form.usage_chunk(self._in_order()))
        except VergenceError as error:
            status, message, param, code = describe(error)
            self._entry.end(status, code)
            await emit(error_body(status, message, param, code))
        await emit("[DONE]", more=False)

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
                for piece in _joined(pieces):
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


def _joined(pieces: list[Piece]) -> Iterator[Piece]:
    """Tokens that arrived together make one chunk."""
    for is_plain, run in groupby(pieces, lambda piece: not (piece.audio or piece.reply)):
        group = list(run)
        if is_plain and len(group) > 1:
            ids, logprobs = [n for p in group for n in p.token_ids], [entry for p in group for entry in p.logprobs]
            yield Piece("".join([piece.text for piece in group]), ids, logprobs)
        else:
            yield from group


def _unread_bytes(piece: Piece) -> int:
    return _PIECE + _TOKEN * len(piece.token_ids)
