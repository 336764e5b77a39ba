"""Ends the connections of clients that keep the server waiting. Uvicorn has a deadline only for idle ones."""

import asyncio
import json
import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from .api.errors import error_body
from .request_log import Entry, entry_of

HEADER_SECONDS = 10
BODY_SECONDS = 600
STALL_SECONDS = 60  # for a body that arrives too slowly, and for a reply that is not read
SLOWEST_UPLOAD = 32 * 1024  # bytes a second
ACCEPTED_AT_ONCE = 16
_MOST_CONNECTIONS = 4096
_OTHER_FILES = 256  # for the engine, its libraries, and connections that are being accepted or closed


@dataclass(frozen=True)
class Wait:
    """What the server may be waiting for."""

    code: str
    message: str


_HEADERS = Wait("header_timeout", "The request's headers did not arrive in time.")
_BODY = Wait("body_timeout", "The request's body arrived too slowly, or stopped before its end.")
_READER = Wait("unread_reply", "")


def most_connections() -> int:
    """Raises the limit on open files as far as is useful. A connection may take two: its socket and its body."""
    if sys.platform == "win32":
        return _MOST_CONNECTIONS
    import resource

    wanted = 2 * _MOST_CONNECTIONS + _OTHER_FILES
    soft, hard = (wanted if n == resource.RLIM_INFINITY else n for n in resource.getrlimit(resource.RLIMIT_NOFILE))
    if soft < min(wanted, hard):
        with suppress(OSError, ValueError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (min(wanted, hard), resource.getrlimit(resource.RLIMIT_NOFILE)[1])
            )
            soft = min(wanted, hard)
    return max(ACCEPTED_AT_ONCE, (min(soft, wanted) - _OTHER_FILES) // 2)


class Connection(H11Protocol):
    """The server calls `enforce_deadline` several times a second."""

    def __init__(self, most: int, count_refusal: Callable[[str], None], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._most, self._count_refusal = most, count_refusal
        self._wait: Wait | None = _HEADERS
        self._since = time.monotonic()
        self._deadline = self._since + HEADER_SECONDS
        self._unsent = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > self._most:  # rather than run out of files, and accept nobody
            waiting = (one for one in self.connections if isinstance(one, Connection) and one._wait)
            min(waiting, key=lambda one: one._since)._give_up()

    def data_received(self, data: bytes) -> None:
        if self._wait is _BODY:  # bytes buy time, but it cannot be saved up
            latest = min(time.monotonic() + STALL_SECONDS, self._since + BODY_SECONDS)
            self._deadline = min(self._deadline + len(data) / SLOWEST_UPLOAD, latest)
        super().data_received(data)
        self._update()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._update()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._unsent = sys.maxsize  # which makes the next look see progress

    def enforce_deadline(self) -> None:
        self._update()
        if time.monotonic() > self._deadline:
            self._give_up()

    def _update(self) -> None:
        unsent, state = self.transport.get_write_buffer_size(), self.conn.their_state
        wait = _READER if unsent else _HEADERS if state is h11.IDLE else _BODY if state is h11.SEND_BODY else None
        if wait is _BODY and self.flow.read_paused:  # it is the client that waits
            self._deadline = max(self._deadline, time.monotonic() + 1)
        if wait is not self._wait or (wait is _READER and unsent < self._unsent):
            self._wait, self._since = wait, time.monotonic()
            self._deadline = self._since + (HEADER_SECONDS if wait is _HEADERS else STALL_SECONDS if wait else math.inf)
        self._unsent = unsent

    def _give_up(self) -> None:
        wait, self._wait, self._deadline = self._wait, None, math.inf
        assert wait
        self.connections.discard(self)
        is_unanswered = self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE)
        entry = Entry() if wait is _HEADERS else entry_of(self.scope)
        if wait is not _HEADERS:
            entry.end(408, wait.code)  # the request log counts it
        elif self.conn.trailing_data[0]:
            self._count_refusal(wait.code)
        else:
            is_unanswered = False  # a browser opens spare connections, and asks nothing on them
        if is_unanswered and wait is not _READER:
            self.transport.write(_timeout_response(wait, entry.id))
        self.transport.abort()


def _timeout_response(wait: Wait, request_id: str) -> bytes:
    body = json.dumps(error_body(408, wait.message, code=wait.code))
    headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nx-request-id: {request_id}"
    return f"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\n{headers}\r\n\r\n{body}".encode()
