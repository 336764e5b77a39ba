"""The routes."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from vergence import OutOfService, VergenceError

from .. import version
from ..host import Host
from ..site import Site
from .errors import ErrorResponse, UnknownModel, describe
from .intake import Intake, Translate
from .metrics import Metrics
from .responses_request import ResponsesRequest
from .schemas import STATELESS, ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from .translation import Translator


class _Handover(Response):
    """Leaves the body, and all that follows, to the intake."""

    def __init__(self, intake: Intake, translate: Translate) -> None:
        super().__init__()
        self._intake, self._translate = intake, translate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._intake.serve(self._translate, scope, receive, send)


def build_api(host: Host, site: Site, intake: Intake, counters: Metrics) -> FastAPI:
    """The API of whichever engine the host holds."""
    servers = [{"url": site.prefix or "/"}]
    api = FastAPI(title="Vergence", version=version(), servers=servers, docs_url=None, redoc_url=None)
    translator, started = Translator(site), int(time.time())

    def card() -> dict[str, Any]:
        facts = {"created": started, "owned_by": "vergence", "max_model_len": host.engine.info.max_length}
        return {"id": translator.model_name(host.engine), "object": "model", **facts}

    @api.exception_handler(VergenceError)
    async def refusal(_: Request, error: VergenceError) -> Response:
        return ErrorResponse(*describe(error))

    @api.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        return ErrorResponse(error.status_code, f"{error.detail}: {request.method} {request.scope['path'][:200]}")

    @api.exception_handler(Exception)
    async def fault(_: Request, error: Exception) -> Response:
        return ErrorResponse(500, f"The server failed with {type(error).__name__}; its log has the details.")

    @api.post("/v1/chat/completions", openapi_extra=_body(ChatRequest))
    @api.post("/chat/completions", openapi_extra=_body(ChatRequest))
    async def chat() -> Response:
        """Answers a conversation. With `stream`, as server-sent events."""
        return _Handover(intake, translator.chat)

    @api.post("/v1/completions", openapi_extra=_body(CompletionRequest))
    async def complete() -> Response:
        """Continues a text."""
        return _Handover(intake, translator.completion)

    @api.post("/v1/responses", openapi_extra=_body(ResponsesRequest))
    async def respond() -> Response:
        """Answers a conversation in the form of OpenAI's Responses API. Nothing is stored."""
        return _Handover(intake, translator.responses)

    @api.api_route("/v1/responses/{path:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False)
    async def stored_response(request: Request) -> Response:
        return ErrorResponse(404, f"Not Found: {request.method} {request.scope['path'][:200]}. {STATELESS}")

    @api.post("/tokenize", openapi_extra=_body(TokenizeRequest))
    async def tokenize() -> Response:
        """The token ids of a text, or of a conversation in the model's template."""
        return _Handover(intake, translator.tokenize)

    @api.post("/detokenize", openapi_extra=_body(DetokenizeRequest))
    async def detokenize() -> Response:
        """The text of token ids, with every special token spelled."""
        return _Handover(intake, translator.detokenize)

    @api.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card()]}

    @api.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if name != (served := translator.model_name(host.engine)):
            raise UnknownModel(f"This server runs {served!r}, not {name!r:.100}.", "model")
        return card()

    @api.get("/health")
    async def health() -> dict[str, str]:
        """200 only while requests can be served."""
        if trouble := host.health().trouble:
            raise OutOfService(trouble)
        return {"status": "ok"}

    @api.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return get_swagger_ui_html(openapi_url="openapi.json", title="Vergence")  # relative, for the sake of proxies

    @api.get("/metrics")
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(counters.registry), media_type=CONTENT_TYPE_LATEST)

    return api


def _body(schema: type[BaseModel]) -> dict[str, Any]:
    """Documents a body that the route reads itself, as it must to refuse a huge one early."""
    described = schema.model_json_schema()
    nested = described.pop("$defs", {})
    for name, field in described["properties"].items():
        if "$ref" in field:
            described["properties"][name] = nested[field["$ref"].rpartition("/")[2]]
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": described}}}}
