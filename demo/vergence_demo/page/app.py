"""Assembles the page, as an ASGI app."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files as package_files
from pathlib import Path
from tempfile import TemporaryDirectory

import gradio as gr
from fastapi import FastAPI
from starlette.types import ASGIApp

from vergence import limits

from ..host import Host
from ..site import Site
from .chat import ChatTab
from .checkpoints import CheckpointsTab
from .compare import CompareTab
from .files import FileGuard, Files
from .shared import QUIET, Shared, Update, Values
from .status import status_line

_STATUS_SECONDS = 2
_ICON = (
    "<link rel=icon href=\"data:image/svg+xml,<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 16 16'>"
    "<path d='M2 2 8 13 14 2' fill='none' stroke='%236366f1' stroke-width='3'/></svg>\">"
)
_SPARE_EVENTS = 64  # so that Stop gets through however many replies are open


@contextmanager
def page_app(host: Host, site: Site) -> Iterator[ASGIApp]:
    """Uploads live in a private folder, which goes when the server does."""
    with TemporaryDirectory(prefix="vergence-") as name:
        folder = Path(name).resolve()
        os.environ["GRADIO_TEMP_DIR"] = str(folder)
        # Even with analytics off, Gradio tabulates its last 10,000 events after each one, while holding the GIL.
        os.environ.update(GRADIO_ANALYTICS_CACHE_FREQUENCY=str(2**62), GRADIO_ANALYTICS_MAX_EVENTS="1")
        files = Files(folder, site.prefix)
        with gr.Blocks(title="Vergence", analytics_enabled=False, fill_width=True) as page:
            _Page(Shared(host, site, files, page))
        page.max_threads = host.flags.max_batch_size + host.flags.max_queue + _SPARE_EVENTS
        page.queue(default_concurrency_limit=None, api_open=False)  # the engine batches, and keeps the only queue
        # By itself it looks for events a thousand times a second, each time taking the GIL from the engine.
        page._queue.sleep_when_free, page._queue.progress_update_sleep_when_free = 0.01, 1
        app = gr.mount_gradio_app(
            FastAPI(openapi_url=None),
            page,
            "/",
            root_path=site.prefix or None,
            theme=_theme(),
            css=_own_file("style.css"),
            head=f"{_ICON}<script>{_own_file('script.js')}</script>",
            max_file_size=max(limits.MEDIA_BYTES.values()),
            footer_links=[],
            run_history=False,
            enable_monitoring=False,
            ssr_mode=False,
            mcp_server=False,
        )
        with files.expiring():
            yield FileGuard(app, files)


class _Page:
    """It is built once, for the first engine. Each browser notices a later one, and has its controls adapted."""

    def __init__(self, shared: Shared) -> None:
        self._host, self._name = shared.host, shared.site.served_model_name
        self._heading = gr.HTML(status_line(self._host, self._name), apply_default_css=False, elem_id="heading")
        with gr.Tabs() as tabs:
            with gr.Tab("Chat", id="chat"):
                self._chat = ChatTab(shared).ui
            with gr.Tab("Compare", id="compare"):
                self._compare = CompareTab(shared, self._chat, tabs)
            with gr.Tab("Checkpoints", id="checkpoints"):
                CheckpointsTab(shared)
        self._generation, self._model = gr.State(self._host.generation), gr.State(self._host.first_model)
        ticks = [shared.page.load, gr.Timer(_STATUS_SECONDS).tick]
        gr.on(ticks, self._status, None, [self._heading, self._generation], **QUIET)
        inputs = {self._model, *self._chat.controls, *self._compare.controls}
        outputs = [self._model, *self._chat.adapted, *self._chat.engine.adapted, *self._compare.adapted]
        self._generation.change(self._adapt, inputs, outputs, preprocess=False, **QUIET)

    async def _status(self) -> tuple[str, int]:
        return status_line(self._host, self._name), self._host.generation

    def _adapt(self, request: gr.Request, values: Values) -> Update:
        """A visitor's settings outlast a change of dtype, but not one of model."""
        engine = self._host.engine
        kept = values if values[self._model] == engine.checkpoint.name else None
        update = self._chat.adapt(engine, kept) | self._compare.adapt(engine, kept) | self._chat.engine.adapt(request)
        return update | {self._model: engine.checkpoint.name}


def _theme() -> gr.Theme:
    """With the system's fonts, so that the page asks no other host."""
    fonts = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}
    theme = gr.themes.Default(primary_hue="indigo", neutral_hue="zinc", radius_size="lg", **fonts)
    return theme.set(
        body_text_color_subdued="*neutral_500",
        block_title_text_color="*body_text_color",
        input_placeholder_color="*neutral_500",
    )


def _own_file(name: str) -> str:
    return package_files(__package__).joinpath(name).read_text(encoding="utf-8")
