"""Puts the page and the API on one port, over one engine."""

import asyncio
import functools
import gc
import logging
import math
import signal
import socket
import sys
import threading
import time
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from types import FrameType
from typing import Any

import uvicorn

from vergence import Cluster, Engine, Options

from .api.intake import Intake
from .api.metrics import Metrics
from .api.routes import build_api
from .connections import ACCEPTED_AT_ONCE, Connection, most_connections
from .gate import Gate
from .host import Host
from .request_log import RequestLog
from .site import Site
from .starting import start_engine

log = logging.getLogger("vergence")

_UNDER_TORCHRUN = "torchrun started these ranks, so a change needs a restart with other flags."
_BACKLOG = 2048
_LAST_WORDS_SECONDS = 1


class _Server(uvicorn.Server):
    """SIGTERM drains it. A second one, or Ctrl-C, stops it at once."""

    def __init__(self, config: uvicorn.Config, host: Host, intake: Intake, drain_seconds: float) -> None:
        super().__init__(config)
        self._host, self._intake, self._drain_seconds = host, intake, drain_seconds
        self._stop_at, self._said_draining = math.inf, False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or []:  # asyncio has one number for this queue, and for how many it accepts at once
            listener.listen(_BACKLOG)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM and not self._host.draining:
            self._stop_at = time.monotonic() + self._drain_seconds
        else:
            super().handle_exit(sig, frame)
        self._host.drain()

    async def on_tick(self, counter: int) -> bool:
        for connection in self._connections():
            connection.enforce_deadline()
        if self._host.draining:
            is_idle = not (self._host.leases or self._intake.unanswered)
            self.should_exit |= is_idle or time.monotonic() > self._stop_at
            if not (self.should_exit or self._said_draining):
                self._said_draining = True
                log.info("Stopping: open requests have %g s to finish.", self._drain_seconds)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        def hang_up() -> None:  # on clients that neither read nor leave
            for connection in self._connections():
                connection.transport.abort()

        if self._host.draining:
            self._host.stop()  # open requests then end with an error that says why, not with a cut connection
        asyncio.get_running_loop().call_later(_LAST_WORDS_SECONDS, hang_up)
        await super().shutdown(sockets)

    def _connections(self) -> list[Connection]:
        return [one for one in self.server_state.connections if isinstance(one, Connection)]


def serve_until_stopped(options: Options, site: Site, cluster: Cluster | None, open_browser: bool) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # so that the ranks and the uploads are cleared away
    with site.bind() as listener:
        if site.is_open_to_strangers(listener):
            log.warning("Warning: anyone who can reach %s can use this model. Set --api-key or --auth.", site.host)
        host = Host(start_engine(options, cluster), fixed=_UNDER_TORCHRUN if cluster else "")
        with closing(host), web_server(host, site, listener) as server:
            host.observers.append(_make_ready)
            _make_ready(host.engine)
            name, port = listener.getsockname()[:2]
            name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(name, name)
            address = f"http://{f'[{name}]' if ':' in name else name}:{port}{site.prefix}"
            page = f"the page is at {address}/ and " if site.page else ""
            log.log(max(logging.INFO, log.level), "Ready: %sthe API at %s/v1", page, address)  # at any --log-level
            if open_browser:
                threading.Thread(target=webbrowser.open, args=(f"{address}/",), daemon=True).start()
            server.run([listener])


def _make_ready(engine: Engine) -> None:
    """Does now what would later stop every stream for a moment."""
    engine.warm_up()
    gc.collect()
    gc.freeze()  # or each full collection walks the libraries' objects, of which none is garbage


@contextmanager
def web_server(host: Host, site: Site, listener: socket.socket) -> Iterator[uvicorn.Server]:
    with ExitStack() as cleanup:
        page = None
        if site.page:
            from .page.app import page_app

            page = cleanup.enter_context(page_app(host, site))
        intake = Intake(host)
        metrics = Metrics(host, intake)
        app = RequestLog(Gate(site, build_api(host, site, intake, metrics), page), metrics.count_request)
        connection: Any = functools.partial(Connection, most_connections(), metrics.count_refusal)
        config = uvicorn.Config(
            app,
            http=connection,
            ws="none",
            backlog=ACCEPTED_AT_ONCE,
            log_level=max(logging.WARNING, log.level),
            access_log=False,
            timeout_graceful_shutdown=5,
        )
        try:
            listener.listen(_BACKLOG)
        except OSError as error:
            raise site.cannot_listen(error) from error
        yield _Server(config, host, intake, site.drain_seconds)
