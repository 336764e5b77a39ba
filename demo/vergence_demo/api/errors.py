"""Errors in OpenAI's shape."""

import json
import operator
from typing import Any, NamedTuple

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from vergence import (
    ContextOverflow,
    HostMemoryExceeded,
    OutOfService,
    Overloaded,
    RequestError,
    TooLarge,
    VergenceError,
)

from ..request_log import entry_of

_ENCODER = json.JSONEncoder(separators=(",", ":"), default=operator.call, check_circular=False)
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class UnknownModel(RequestError):
    pass


class Failure(NamedTuple):
    """The arguments of `error_body` and `ErrorResponse`."""

    status: int
    message: str
    param: str | None
    code: str | None


_STATUSES: list[tuple[type[VergenceError], int, str | None]] = [
    (HostMemoryExceeded, 413, "host_memory_exceeded"),
    (TooLarge, 413, "request_too_large"),
    (UnknownModel, 404, "model_not_found"),
    (ContextOverflow, 400, "context_length_exceeded"),
    (RequestError, 400, None),
    (Overloaded, 429, "queue_full"),
    (OutOfService, 503, None),
    (VergenceError, 500, None),
]


def to_json(content: Any) -> str:
    """A function in `content` stands for its result. Each call lets other threads in, and its result is soon freed."""
    return _ENCODER.encode(content)  # in ASCII, so broken Unicode cannot fail


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    kind = _TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


class ErrorResponse(Response):
    media_type = "application/json"

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        headers = {"retry-after": "1"} if status in (429, 503) else None
        super().__init__(to_json(error_body(status, message, param, code)), status, headers)
        self._code = code

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry_of(scope).end(self.status_code, self._code)
        await super().__call__(scope, receive, send)


def describe(error: VergenceError) -> Failure:
    status, code = next((status, code) for kind, status, code in _STATUSES if isinstance(error, kind))
    return Failure(status, str(error), getattr(error, "param", None), code)
