"""Puts the page and the API on one port, over one engine."""

import asyncio
import logging
import signal
import socket
import sys
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from types import FrameType

import uvicorn

from vergence.core import Core
from vergence.options import Options
from vergence.ranks.cluster import Cluster
from vergence_ckpt import refuse_faults

from .api.routes import build_api
from .gate import Gate
from .site import Site

log = logging.getLogger("vergence")


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, core: Core) -> None:
        super().__init__(config)
        self._core = core

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._core.loop.stop()  # open requests then end with an error that says why, not with a cut connection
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
        refuse_faults(options)
        with closing(Core(options, cluster)) as core, web_server(core, site, listener) as server:
            host, port = listener.getsockname()[:2]
            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
            address = f"http://{f'[{host}]' if ':' in host else host}:{port}{site.prefix}"
            log.info("Ready: %sthe API at %s/v1", f"the page is at {address}/ and " if site.page else "", address)
            if open_browser:
                threading.Thread(target=webbrowser.open, args=(f"{address}/",), daemon=True).start()
            server.run([listener])


@contextmanager
def web_server(core: Core, site: Site, listener: socket.socket) -> Iterator[uvicorn.Server]:
    with ExitStack() as cleanup:
        page = None
        if site.page:
            from .page.app import page_app

            page = cleanup.enter_context(page_app(core, site))
        gate = Gate(site, build_api(core, site), page)
        try:
            listener.listen(2048)
        except OSError as error:
            raise site.cannot_listen(error) from error
        yield _Server(uvicorn.Config(gate, log_level="warning", ws="none", timeout_graceful_shutdown=5), core)
