"""Gives each request an id, and writes one line when it ends. The line never holds what was asked or answered."""

import logging
import re
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vergence import Reply

log = logging.getLogger("vergence")

CLIENT_LEFT = 499  # as nginx has it
_USABLE_ID = re.compile(r"[A-Za-z0-9_.:=-]{1,128}")
_IN_SCOPE = "vergence.log"


@dataclass
class Entry:
    """What the line will say. Whoever handles the request fills it in."""

    id: str = field(default_factory=lambda: secrets.token_hex(16))
    is_api: bool = False  # the page's files and polls, /health and /metrics are logged only when debugging
    key: str = "-"  # its label
    status: int = 500
    error: str | None = None
    prompt_tokens: int = 0
    image_tokens: int = 0
    completion_tokens: int = 0
    finish_reasons: set[str] = field(default_factory=set)
    seconds: dict[str, float] = field(default_factory=dict)  # from the request's headers to each moment
    has_ended: bool = False
    _began: float = field(default_factory=time.perf_counter)

    def end(self, status: int, error: str | None = None) -> None:
        """The first outcome stands, whatever is still sent to a client that has gone."""
        if not self.has_ended:
            is_refusal = status >= 400 and status != CLIENT_LEFT
            self.error = error or (HTTPStatus(status).name.lower() if is_refusal else None)
            self.status, self.has_ended = status, True

    def mark(self, moment: str) -> None:
        self.seconds[moment] = time.perf_counter() - self._began

    def count(self, reply: Reply) -> None:
        self.completion_tokens += len(reply.token_ids)
        self.finish_reasons.add(reply.finish_reason)
        if reply.token_ids:
            self.seconds.setdefault("first_token", self.seconds.get("prepared", 0) + reply.first_token_seconds)

    def line(self, route: str) -> str:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        words = [f"time={now} id={self.id} key={self.key} {route} status={self.status}"]
        words += [f"error={self.error}"] * bool(self.error)
        if self.prompt_tokens:
            words += [
                f"{name}={getattr(self, name)}" for name in ("prompt_tokens", "image_tokens", "completion_tokens")
            ]
        words += [f"finish={','.join(sorted(self.finish_reasons))}"] * bool(self.finish_reasons)
        return " ".join(words + [f"{moment}={seconds:.3f}s" for moment, seconds in self.seconds.items()])


def entry_of(scope: Mapping[str, Any]) -> Entry:
    """It lives in the scope's `state`, which every copy of the scope shares."""
    state = scope.get("state", {})
    return state.get(_IN_SCOPE) or state.setdefault(_IN_SCOPE, Entry())


def log_page_reply(reply: Reply) -> None:
    """On the page, a reply is not one HTTP request. Its times run from the queue."""
    entry = Entry(status=200, prompt_tokens=len(reply.prompt_token_ids), image_tokens=reply.image_tokens)
    entry.count(reply)
    entry.seconds["total"] = reply.seconds
    log.info("%s", entry.line("path=page"))


class RequestLog:
    def __init__(self, app: ASGIApp, count: Callable[[Entry], None]) -> None:
        self._app, self._count = app, count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope.setdefault("state", {})
        entry, status = entry_of(scope), 500
        if _USABLE_ID.fullmatch(given := Headers(scope=scope).get("x-request-id", "")):
            entry.id = given

        async def noted(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ())]}
                MutableHeaders(scope=message)["x-request-id"], status = entry.id, message["status"]
            await send(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                entry.end(status)

        try:
            await self._app(scope, receive, noted)
        finally:
            entry.end(status)
            entry.mark("total")
            if entry.is_api:
                self._count(entry)
            if log.isEnabledFor(level := logging.INFO if entry.is_api else logging.DEBUG):
                path = scope["raw_path"][:100].decode("ascii", "replace")  # still escaped, so it has no line break
                log.log(level, "%s", entry.line(f"method={scope['method'][:16]} path={path}"))
