"""Assembles the page, as an ASGI app."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gradio as gr
from fastapi import APIRouter, FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp

from vergence import VergenceError

from ..host import Host
from ..site import Site
from .batch.tab import BatchTab
from .changes import Changes
from .chat.tab import ChatTab
from .checkpoints.tab import CheckpointsTab
from .compare.tab import CompareTab
from .files import Files
from .jobs import Jobs, cause_of
from .markup import in_page_words
from .news import News
from .routes import add_common_routes
from .shared import OPERATORS, Shared
from .visitors import Visitor, VisitorMiddleware
from .widgets import elements, script

_ICON = (
    "<link rel=icon href=\"data:image/svg+xml,<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 16 16'>"
    "<path d='M2 2 8 13 14 2' fill='none' stroke='%236366f1' stroke-width='3'/></svg>\">"
)


@contextmanager
def page_app(host: Host, site: Site) -> Iterator[ASGIApp]:
    """Uploads live in a private folder, which goes when the server does."""

    def is_busy(visitor: Visitor) -> bool:
        return bool(host.reloading) or jobs.is_busy(visitor.id) or (visitor.is_operator and jobs.is_busy(OPERATORS))

    # Even with analytics off, Gradio tabulates its last 10,000 events after each one, while holding the GIL.
    os.environ.update(GRADIO_ANALYTICS_CACHE_FREQUENCY=str(2**62), GRADIO_ANALYTICS_MAX_EVENTS="1")
    with TemporaryDirectory(prefix="vergence-") as folder:
        files, jobs, news = Files(Path(folder), site.prefix), Jobs(), News(is_busy)
        routes = APIRouter(prefix="/page", default_response_class=_AsciiJson)
        with gr.Blocks(title="Vergence", analytics_enabled=False, fill_width=True) as blocks:
            shared = Shared(host, site, files, jobs, news.topics, routes, blocks)
            add_common_routes(shared, news)
            _lay_out(shared)
        # No event uses Gradio's queue, which by itself would take the GIL a thousand times a second to look for one.
        blocks._queue.sleep_when_free = blocks._queue.progress_update_sleep_when_free = 1
        app = FastAPI(openapi_url=None)
        app.include_router(routes)
        for kind in (VergenceError, HTTPException, RequestValidationError, OSError, ClientDisconnect):
            app.add_exception_handler(kind, _refusal)
        gr.mount_gradio_app(
            app,
            blocks,
            "/",
            root_path=site.prefix or None,
            theme=_theme(),
            css="".join(path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*/*.css"))),
            head=_ICON,
            footer_links=[],
            run_history=False,
            enable_monitoring=False,
            ssr_mode=False,
            mcp_server=False,
        )
        with files.expiring():
            yield VisitorMiddleware(app)


def _lay_out(shared: Shared) -> None:
    changes = Changes(shared.host, "dtypes")
    elements("<h1>Vergence</h1><status-line></status-line>", "main.start()", elem_id="heading")
    with gr.Tabs():
        with gr.Tab("Chat", id="chat") as chat:
            ChatTab(shared, changes)
        with gr.Tab("Batch", id="batch") as batch:
            BatchTab(shared)
        with gr.Tab("Compare", id="compare") as compare:
            CompareTab(shared)
        with gr.Tab("Checkpoints", id="checkpoints") as checkpoints:
            CheckpointsTab(shared, changes)
    for tab in (chat, batch, compare, checkpoints):
        tab.select(None, js=script(f"main.rememberTab('{tab.id}')"))
    shared.blocks.load(None, js=script("main.recallTab()"))


class _AsciiJson(JSONResponse):
    """A file from elsewhere may hold half a surrogate pair, which UTF-8 cannot carry."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _AsciiJson({"refusal": error.detail}, error.status_code)
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return _AsciiJson({"refusal": f"{'.'.join(map(str, first['loc']))}: {first['msg']}."}, 400)
    return _AsciiJson({"refusal": "" if isinstance(error, ClientDisconnect) else in_page_words(cause_of(error))}, 400)


def _theme() -> gr.Theme:
    """With the system's fonts, so that the page asks no other host."""
    fonts = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}
    theme = gr.themes.Default(primary_hue="indigo", neutral_hue="zinc", radius_size="lg", **fonts)
    return theme.set(
        body_text_color_subdued="*neutral_500",
        block_title_text_color="*body_text_color",
        input_placeholder_color="*neutral_500",
    )
