"""Delivers a request's replies, and ends their generation the moment the client leaves."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator
from itertools import groupby
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from vergence import Piece, Reply, Stream, VergenceError

from .errors import describe, error_body, error_response, json_response
from .formats import Format

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the pieces back
]


class Answer(Response):
    def __init__(self, streams: list[Stream], form: Format) -> None:
        super().__init__()
        self._streams, self._form = streams, form
        self._replies: dict[int, Reply] = {}
        self._arrivals: asyncio.Queue[tuple[int, Piece] | VergenceError] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        helpers = [self._watch(receive), *map(self._pump, range(len(self._streams)))]
        tasks = list(map(asyncio.create_task, helpers))
        try:
            if self._form.request.stream:
                await self._send_events(send)
            else:
                response = await self._whole()
                await response(scope, receive, send)
        finally:
            self._cancel()
            for task in tasks:
                task.cancel()

    async def _whole(self) -> Response:
        try:
            async for _ in self._batches():
                pass
        except VergenceError as error:
            return error_response(*describe(error))
        return json_response(await asyncio.to_thread(self._form.whole, self._in_order()))

    async def _send_events(self, send: Send) -> None:
        async def emit(*events: Any, more: bool = True) -> None:
            lines = (event if event == "[DONE]" else json.dumps(event, separators=(",", ":")) for event in events)
            body = "".join(f"data: {line}\n\n" for line in lines).encode()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            async for batch in self._batches():
                await emit(*filter(None, (self._form.chunk(*arrival) for arrival in _joined(batch))))
            if self._form.request.stream_options.include_usage:
                await emit(self._form.usage_chunk(self._in_order()))
        except VergenceError as error:
            await emit(error_body(*describe(error)))
        await emit("[DONE]", more=False)

    async def _batches(self) -> AsyncIterator[list[tuple[int, Piece]]]:
        """All that has arrived since the last time, so that a fast engine does not cost a write for each token."""
        while len(self._replies) < len(self._streams):
            arrivals = [await self._arrivals.get()]
            arrivals += [self._arrivals.get_nowait() for _ in range(self._arrivals.qsize())]
            batch = [arrival for arrival in arrivals if isinstance(arrival, tuple)]
            self._replies |= {index: piece.reply for index, piece in batch if piece.reply}
            yield batch
            for arrival in arrivals:
                if isinstance(arrival, VergenceError):
                    raise arrival

    async def _pump(self, index: int) -> None:
        try:
            async for piece in self._streams[index]:
                self._arrivals.put_nowait((index, piece))
        except VergenceError as error:
            self._arrivals.put_nowait(error)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._cancel()

    def _cancel(self) -> None:
        for stream in self._streams:
            stream.close()

    def _in_order(self) -> list[Reply]:
        return [self._replies[index] for index in sorted(self._replies)]


def _joined(batch: list[tuple[int, Piece]]) -> Iterator[tuple[int, Piece]]:
    """A choice's tokens that arrived together make one chunk."""
    for (index, is_plain), arrivals in groupby(batch, lambda a: (a[0], not (a[1].audio or a[1].reply))):
        pieces = [piece for _, piece in arrivals]
        if is_plain:
            ids, logprobs = [n for p in pieces for n in p.token_ids], [entry for p in pieces for entry in p.logprobs]
            pieces = [Piece("".join(piece.text for piece in pieces), ids, logprobs)]
        yield from ((index, piece) for piece in pieces)
