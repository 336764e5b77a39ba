"""Errors in OpenAI's shape."""

import json
from typing import Any

from starlette.responses import Response

from vergence import ContextOverflow, OutOfService, Overloaded, RequestError, TooLarge, VergenceError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class UnknownModel(RequestError):
    pass


_STATUSES: list[tuple[type[VergenceError], int, str | None]] = [
    (TooLarge, 413, "request_too_large"),
    (UnknownModel, 404, "model_not_found"),
    (ContextOverflow, 400, "context_length_exceeded"),
    (RequestError, 400, None),
    (Overloaded, 429, "queue_full"),
    (OutOfService, 503, None),
    (VergenceError, 500, None),
]


def json_response(content: Any, status: int = 200) -> Response:
    # ASCII escapes, so that quoting a client's broken Unicode cannot fail
    return Response(json.dumps(content, separators=(",", ":")), status, media_type="application/json")


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    kind = _TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(status: int, message: str, param: str | None = None, code: str | None = None) -> Response:
    response = json_response(error_body(status, message, param, code), status)
    if status in (429, 503):
        response.headers["retry-after"] = "1"
    return response


def describe(error: VergenceError) -> tuple[int, str, str | None, str | None]:
    """The arguments of `error_body` and `error_response`."""
    status, code = next((status, code) for kind, status, code in _STATUSES if isinstance(error, kind))
    return status, str(error), getattr(error, "param", None), code
