"""Tells visitors apart, and closes the routes of Gradio's that the page does not need."""

import hashlib
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import Depends, HTTPException
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vergence import limits

from ..gate import OPERATOR

_COOKIE, _COOKIE_SECONDS = "vergence_visitor", 365 * 24 * 3600
_VISITOR = "vergence.visitor"
_JSON_BYTES = 16 * limits.MIB  # more than a browser stores
# Of Gradio's dozens of routes, some fetch, store or serve files. The page needs only its events.
_CLOSED = re.compile(r"/+gradio_api(?!/(run/\w+|app_id|info)/?$)")
_TAKES_A_FILE = re.compile(r"/page/(files|import|comparisons/files)")
_OWN_CONTENT_ONLY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'"


@dataclass(frozen=True)
class Visitor:
    id: str  # safe as a folder's name
    is_operator: bool
    fields: Mapping[str, Any] = field(default_factory=dict)  # what their forms hold, when they ask for news

    @classmethod
    def of(cls, request: Request) -> "Visitor":
        return cls(request.scope[_VISITOR], request.scope.get(OPERATOR, False))


async def _visitor_of(request: Request) -> Visitor:
    return Visitor.of(request)


Caller = Annotated[Visitor, Depends(_visitor_of)]


class VisitorMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, path = Request(scope), scope["path"]
        known = request.cookies.get(_COOKIE)
        secret = known or secrets.token_urlsafe()

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.setdefault("content-security-policy", _OWN_CONTENT_ONLY)
                if not known:
                    rules = f"Max-Age={_COOKIE_SECONDS}; Path=/; HttpOnly; SameSite=Lax"
                    headers.append("set-cookie", f"{_COOKIE}={secret}; {rules}")
            await send(message)

        target = self._app
        if _CLOSED.match(path):
            target = JSONResponse({"refusal": "That is not yours to use."}, 403)
        elif not _TAKES_A_FILE.fullmatch(path):
            receive = _bounded(receive)
        await target({**scope, _VISITOR: hashlib.sha256(secret.encode()).hexdigest()[:32]}, receive, with_headers)


def _bounded(receive: Receive) -> Receive:
    size = 0

    async def bounded() -> Message:
        nonlocal size
        message = await receive()
        if (size := size + len(message.get("body", b""))) > _JSON_BYTES:
            raise HTTPException(413, f"The text is longer than {limits.in_units(_JSON_BYTES)}.")
        return message

    return bounded
