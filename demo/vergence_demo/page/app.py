"""Assembles the page, as an ASGI app."""

import html
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import gradio as gr
from fastapi import FastAPI
from starlette.types import ASGIApp

from vergence import limits
from vergence.core import Core

from ..site import Site
from .chat import ChatTab
from .compare import CompareTab
from .files import FileGuard, Files

_CSS = """
#heading h1 { margin: 0 1rem 0 0; display: inline; }
#heading span, .footnote { color: var(--body-text-color-subdued) !important; font-size: var(--text-sm); }
.words { white-space: pre-wrap; }
.verdict { padding: .7rem 1rem; border-left: 5px solid var(--border-color-primary); border-radius: 6px;
    background: var(--background-fill-secondary); }
.verdict.identical { border-color: #16a34a; }
.verdict.rounding { border-color: #d97706; }
.verdict.mismatch, .verdict.failed { border-color: #dc2626; }
.reply .token { white-space: pre-wrap; }
.facts table { width: 100%; table-layout: fixed; overflow-wrap: anywhere; }
.facts :is(table, tr, th, td) { border-color: var(--border-color-primary) !important; text-align: left; }
"""


@contextmanager
def page_app(core: Core, site: Site) -> Iterator[ASGIApp]:
    """Uploads live in a private folder, which goes when the server does."""
    with TemporaryDirectory(prefix="vergence-") as name:
        folder = Path(name).resolve()
        os.environ["GRADIO_TEMP_DIR"] = str(folder)
        files = Files(folder)
        with gr.Blocks(title="Vergence", analytics_enabled=False) as page:
            gr.HTML(f"<h1>Vergence</h1><span>{html.escape(_status(core, site))}</span>", elem_id="heading")
            with gr.Tab("Chat"):
                ChatTab(core, files, page)
            with gr.Tab("Compare"):
                CompareTab(core, site, files, page)
        page.queue(default_concurrency_limit=None, api_open=False)  # the engine batches, and keeps the only queue
        app = gr.mount_gradio_app(
            FastAPI(openapi_url=None),
            page,
            "/",
            root_path=site.prefix or None,
            theme=gr.themes.Soft(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]),
            css=_CSS,
            max_file_size=limits.IMAGE_BYTES,
            footer_links=[],
            run_history=False,
            enable_monitoring=False,
            ssr_mode=False,
            mcp_server=False,
        )
        yield FileGuard(app, files)


def _status(core: Core, site: Site) -> str:
    ranks = [f"{core.options.tp} ranks"] if core.options.tp > 1 else []
    name = site.served_model_name or core.checkpoint.name
    return " · ".join([name, core.hardware[0].name, *ranks, core.decisions.setup.dtype])
