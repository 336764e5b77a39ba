"""The routes."""

import time
from importlib.metadata import distributions
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from vergence import Engine, OutOfService, VergenceError

from ..site import Site
from .errors import UnknownModel, describe, error_response
from .intake import Intake
from .metrics import Metrics
from .schemas import ChatRequest, CompletionRequest


def build_api(engine: Engine, site: Site) -> FastAPI:
    api = FastAPI(
        title="Vergence",
        version=next((found.version for found in distributions(name="vergence")), "not installed"),
        servers=[{"url": site.prefix or "/"}],
        docs_url=None,
        redoc_url=None,
    )
    intake, counters = Intake(engine, site), Metrics(engine)
    card = {"id": intake.model_name, "object": "model", "created": int(time.time()), "owned_by": "vergence"}
    card["max_model_len"] = engine.info.max_length

    @api.exception_handler(VergenceError)
    async def refusal(_: Request, error: VergenceError) -> Response:
        return error_response(*describe(error))

    @api.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        return error_response(error.status_code, f"{error.detail}: {request.method} {request.scope['path'][:200]}")

    @api.exception_handler(Exception)
    async def fault(_: Request, error: Exception) -> Response:
        return error_response(500, f"The server failed with {type(error).__name__}; its log has the details.")

    @api.post("/v1/chat/completions", openapi_extra=_body(ChatRequest))
    @api.post("/chat/completions", openapi_extra=_body(ChatRequest))
    async def chat(request: Request) -> Response:
        """Answers a conversation. With `stream`, as server-sent events."""
        return await intake.answer(request, ChatRequest)

    @api.post("/v1/completions", openapi_extra=_body(CompletionRequest))
    async def complete(request: Request) -> Response:
        """Continues a text."""
        return await intake.answer(request, CompletionRequest)

    @api.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @api.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if name != intake.model_name:
            raise UnknownModel(f"This server runs {intake.model_name!r}, not {name!r:.100}.", "model")
        return card

    @api.get("/health")
    async def health() -> dict[str, str]:
        """200 only while requests can be served."""
        if trouble := engine.health().trouble:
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
