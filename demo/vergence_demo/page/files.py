"""Keeps each visitor's files to that visitor. Gradio by itself serves any upload to whoever knows its path."""

import json
import re
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from urllib.parse import quote

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vergence.limits import MIB

COOKIE = "vergence_visitor"
KEPT_SECONDS = 24 * 3600
_SWEEP_SECONDS = 300
_EVENT_BYTES = 8 * MIB
_DOWNLOAD = "/gradio_api/file="
# Gradio has dozens of routes, some of which fetch or serve files. The page needs these.
_NEEDED = re.compile(r"/gradio_api/(upload|upload_progress|queue/(join|data)|cancel|reset|heartbeat/\w+|app_id|info)/?")
_OWN_CONTENT_ONLY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'"


class Files:
    def __init__(self, folder: Path, prefix: str) -> None:
        self._folder, self._prefix = folder, prefix
        self._granted: dict[tuple[str, str], float] = {}  # (visitor, an upload's path or a result's name): when

    def grant(self, visitor: str, key: str) -> None:
        self._granted[visitor, key] = time.time()

    def result(self, visitor: str, stem: str, suffix: str, content: bytes) -> Path:
        """Gradio moves a result to a folder of its choice, so this one is known by its unique name."""
        path = self._folder / f"{stem}-{secrets.token_hex(8)}{suffix}"
        path.write_bytes(content)
        self.grant(visitor, path.name)
        return path

    def copy(self, visitor: str, source: Path) -> Path:
        """As if the visitor had uploaded it."""
        path = Path(shutil.copyfile(source, Path(mkdtemp(dir=self._folder), source.name)))
        self.grant(visitor, str(path))
        return path

    def url(self, path: Path) -> str:
        return f"{self._prefix}{_DOWNLOAD}{quote(str(path))}"

    def belongs_to(self, visitor: str, path: object) -> bool:
        if not isinstance(path, str) or not path.startswith(f"{self._folder}/") or ".." in Path(path).parts:
            return False
        return any((visitor, key) in self._granted for key in (path, Path(path).name))

    @contextmanager
    def expiring(self) -> Iterator[None]:
        """On a thread of its own, so that files also go from a server that nobody visits."""
        done = threading.Event()

        def keep_sweeping() -> None:
            while not done.wait(_SWEEP_SECONDS):
                self._sweep()

        threading.Thread(target=keep_sweeping, name="vergence-uploads", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _sweep(self) -> None:
        now = time.time()
        for key, at in self._granted.copy().items():
            if now - at > KEPT_SECONDS:
                del self._granted[key]
        for path in self._folder.rglob("*"):
            with suppress(OSError):
                if path.is_file() and now - path.stat().st_mtime > KEPT_SECONDS:
                    path.unlink()


class FileGuard:
    """Stands before Gradio. It tells visitors apart by a cookie, and lets each name only files of their own."""

    def __init__(self, gradio: ASGIApp, files: Files) -> None:
        self._gradio, self._files = gradio, files

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._gradio(scope, receive, send)
        request, path = Request(scope, receive), scope["path"]
        known = request.cookies.get(COOKIE)
        visitor, uploaded = known or secrets.token_urlsafe(), bytearray()

        async def annotated(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["content-security-policy"] = "sandbox" if path.startswith(_DOWNLOAD) else _OWN_CONTENT_ONLY
                if not known:
                    headers.append("set-cookie", f"{COOKIE}={visitor}; Path=/; HttpOnly; SameSite=Lax")
            elif path.rstrip("/") == "/gradio_api/upload":
                uploaded.extend(message.get("body", b""))
                if not message.get("more_body") and uploaded.startswith(b"["):
                    for stored in json.loads(uploaded):
                        self._files.grant(visitor, stored)
            await send(message)

        allowed = not path.startswith("/gradio_api") or bool(_NEEDED.fullmatch(path))
        if path.startswith(_DOWNLOAD):
            allowed = self._files.belongs_to(visitor, path.removeprefix(_DOWNLOAD))
        elif path.startswith("/gradio_api/queue/join"):
            try:
                body = await _bounded_body(request)
                allowed = all(self._files.belongs_to(visitor, named) for named in _paths_in(json.loads(body)))
                receive = _replay(body, receive)
            except (ValueError, RecursionError, ClientDisconnect):
                return await PlainTextResponse("The message is too long, or not JSON.", 400)(scope, receive, send)
        target = self._gradio if allowed else PlainTextResponse("That is not yours to use.", 403)
        await target(scope, receive, annotated)


async def _bounded_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _EVENT_BYTES:
            raise ValueError("too long")
    return bytes(body)


def _replay(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def again() -> Message:
        return unread.pop() if unread else await receive()

    return again


def _paths_in(value: Any) -> Iterator[object]:
    if isinstance(value, dict) and "path" in value:
        yield value["path"]
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _paths_in(inner)
