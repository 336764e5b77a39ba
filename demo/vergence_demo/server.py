"""Puts the page and the API on one port, over one engine."""

import asyncio
import logging
import signal
import socket
import sys
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager
from types import FrameType

import uvicorn
from starlette.types import Receive, Scope, Send

from vergence import Cluster, Engine, Options, OutOfService, VergenceError

from .api.errors import describe, error_response
from .api.routes import build_api
from .gate import Gate
from .host import Host
from .site import Site
from .starting import start_engine

log = logging.getLogger("vergence")

_UNDER_TORCHRUN = "torchrun started these ranks, so a change needs a restart with other flags."


class FollowingApi:
    """The API of whichever engine the host holds."""

    def __init__(self, host: Host, site: Site) -> None:
        self._host, self._site = host, site
        self._api = build_api(host.engine, site)
        host.observers.append(self._follow)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as held:
            try:
                if scope.get("method") == "POST":
                    await held.enter_async_context(self._host.lease())
                elif scope.get("path") == "/health" and self._host.paused:
                    raise OutOfService("The model is being reloaded.")
                elif scope.get("path") == "/health" and (trouble := self._host.health().trouble):
                    raise OutOfService(trouble)
            except VergenceError as error:
                return await error_response(*describe(error))(scope, receive, send)
            await self._api(scope, receive, send)

    def _follow(self, engine: Engine) -> None:
        self._api = build_api(engine, self._site)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, host: Host) -> None:
        super().__init__(config)
        self._host = host

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._host.stop()  # open requests then end with an error that says why, not with a cut connection
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        def hang_up() -> None:  # an open page holds streams that never end by themselves
            for connection in list(self.server_state.connections):
                connection.transport.close()

        asyncio.get_running_loop().call_later(1, hang_up)
        await super().shutdown(sockets)


def serve_until_stopped(options: Options, site: Site, cluster: Cluster | None, open_browser: bool) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # so that the ranks and the uploads are cleared away
    with site.bind() as listener:
        if site.is_open_to_strangers(listener):
            log.warning("Warning: anyone who can reach %s can use this model. Set --api-key or --auth.", site.host)
        host = Host(start_engine(options, cluster), fixed=_UNDER_TORCHRUN if cluster else "")
        with closing(host), web_server(host, site, listener) as server:
            name, port = listener.getsockname()[:2]
            name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(name, name)
            address = f"http://{f'[{name}]' if ':' in name else name}:{port}{site.prefix}"
            log.info("Ready: %sthe API at %s/v1", f"the page is at {address}/ and " if site.page else "", address)
            if open_browser:
                threading.Thread(target=webbrowser.open, args=(f"{address}/",), daemon=True).start()
            server.run([listener])


@contextmanager
def web_server(host: Host, site: Site, listener: socket.socket) -> Iterator[uvicorn.Server]:
    with ExitStack() as cleanup:
        page = None
        if site.page:
            from .page.app import page_app

            page = cleanup.enter_context(page_app(host, site))
        gate = Gate(site, FollowingApi(host, site), page)
        try:
            listener.listen(2048)
        except OSError as error:
            raise site.cannot_listen(error) from error
        yield _Server(uvicorn.Config(gate, log_level="warning", ws="none", timeout_graceful_shutdown=5), host)
