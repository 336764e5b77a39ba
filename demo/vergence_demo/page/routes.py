"""The routes and topics that more than one tab uses."""

import hashlib
import secrets
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import HTTPException
from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import FileResponse, Response

from vergence import RequestError

from . import examples
from .controls import Numbers
from .files import MEDIA_BYTES, File, FileId, response_with
from .formats import Format
from .news import News, Poll
from .shared import Shared
from .status import model_facts, status_line
from .visitors import Caller, Visitor

_SCRIPTS = {path.relative_to(Path(__file__).parent).as_posix(): path for path in Path(__file__).parent.rglob("*.js")}


def add_common_routes(shared: Shared, news: News) -> None:
    files, host, routes = shared.files, shared.host, shared.routes
    run, constants = secrets.token_hex(4), {"release": _release(), "katex": _katex()}

    def has_file(visitor: Visitor, id: str) -> bool:
        try:
            return files.has(visitor, File(name="", id=id))
        except ValidationError:
            return False

    shared.topics["file"] = has_file
    shared.topics["status"] = lambda *_: status_line(shared)
    shared.topics["model"] = lambda *_: {"id": f"{run}-{host.generation}"} | model_facts(shared) | constants

    @routes.post("/news")
    async def poll(visitor: Caller, poll: Poll) -> Any:
        return await news.answer(visitor, poll)

    @routes.post("/controls")
    async def read_controls(typed: dict[str, str]) -> Any:
        return Numbers(host.engine, typed).describe()

    @routes.post("/format")
    def check_format(format: Format) -> Any:
        try:
            format.read()
        except RequestError as error:
            return {"refusal": str(error)}
        return {}

    @routes.post("/jobs/{name}/stop")
    async def stop(visitor: Caller, name: str) -> None:
        shared.jobs.stop(visitor.id, name)

    @routes.post("/files")
    async def upload(visitor: Caller, request: Request, name: str, unread: bool = False) -> File:
        """A batch job's files stay `unread` until it comes to them."""
        file = await files.receive(visitor, name, request, MEDIA_BYTES)
        return file if unread else await shared.within_budget(request, partial(files.as_media, visitor, file))

    @routes.get("/files/{id}/{name:path}")
    async def download(visitor: Caller, id: FileId, name: str) -> Response:
        return response_with(files.path(visitor, File(name=name, id=id)), name)

    @routes.get("/thumbnails/{id}")
    async def thumbnail(visitor: Caller, request: Request, id: FileId, page: int = 1, large: bool = False) -> Response:
        path = files.thumbnail(visitor, file := File(name="The file", id=id), page, large)
        if files.has(visitor, file) and not path.is_file():
            await shared.within_budget(request, lambda lease: files.draw_thumbnail(visitor, file, lease, page, large))
        return response_with(path, path.name)

    @routes.get("/examples/{name:path}")
    async def example(name: str) -> Response:
        if name not in (*examples.WITH_PICTURES, *examples.RECEIPTS) or not examples.FOLDER.is_dir():
            raise HTTPException(404)
        return FileResponse(examples.FOLDER / name)

    @routes.get("/scripts/{name:path}")
    async def script(name: str) -> Response:
        if name not in _SCRIPTS:
            raise HTTPException(404)
        return FileResponse(_SCRIPTS[name], headers={"cache-control": "no-cache"}, media_type="text/javascript")


def _release() -> str:
    """An open page reloads itself when the server comes back with other scripts."""
    scripts = b"".join(path.read_bytes() for _, path in sorted(_SCRIPTS.items()))
    return f"{gr.__version__}-{hashlib.sha256(scripts).hexdigest()[:16]}"


def _katex() -> list[str] | None:
    """The script and the style sheet among Gradio's own assets. Without them, a formula shows as its source."""
    assets = Path(gr.__file__).parent / "templates" / "frontend" / "assets"
    found = [next(assets.glob(f"katex-*.{suffix}"), None) for suffix in ("js", "css")]
    return [path.name for path in found if path] if all(found) else None
