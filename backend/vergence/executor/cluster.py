"""Ranks on several machines. `torchrun` starts one process for each; the first is the app, the others are agents.

An agent connects to the app and hands that connection to a rank process, as the app does for its own rank.
So a rank can be restarted without `torchrun`, which would end the page too.
"""

import os
import secrets
import select
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from ..errors import SetupError
from . import wire
from .process import spawn
from .wire import Hello

_KEY = "vergence/app"
_DOWNLOAD_PATIENCE = timedelta(hours=12)  # the app announces itself only once it has its checkpoint


@dataclass(frozen=True)
class Cluster:
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
    host: str
    port: int

    @classmethod
    def from_environment(cls) -> "Cluster | None":
        """None unless `torchrun` started this process, with others."""
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["WORLD_SIZE"] == "1":
            return None
        if sys.platform != "linux":  # the socket options that notice a lost machine
            raise SetupError("Ranks under torchrun need Linux. On one machine, start without torchrun and give --tp.")
        rank, ranks, local_rank, local_ranks = (int(os.environ[name]) for name in names)
        return cls(rank, ranks, local_rank, local_ranks, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))

    @property
    def loopback(self) -> bool:
        return self.ranks == self.local_ranks or self.host == "localhost" or self.host.startswith("127.")

    @property
    def app_host(self) -> str:
        return "127.0.0.1" if self.loopback else self.host

    def check(self, tp: int) -> None:
        if tp != self.ranks:
            raise SetupError(f"torchrun started {self.ranks} ranks, but --tp is {tp}. Give --tp {self.ranks}.")

    def store(self) -> tuple[Any, str]:
        """torchrun's own store, and our key in it."""
        import torch.distributed as dist

        hosts_it = self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        store = dist.TCPStore(self.host, self.port, None, hosts_it, _DOWNLOAD_PATIENCE, wait_for_workers=False)
        return store, f"{_KEY}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"


class AgentListener:
    """Where the app receives the agents' connections."""

    def __init__(self, cluster: Cluster) -> None:
        self._listener = socket.create_server(("127.0.0.1" if cluster.loopback else "", 0))
        self._secret = secrets.token_hex(16)
        self._store, key = cluster.store()
        self._store.set(key, f"{self._listener.getsockname()[1]} {self._secret}")

    def admit(self, seconds: float) -> tuple[int, socket.socket] | None:
        """The next rank to arrive, if one does in time."""
        if not select.select([self._listener], [], [], seconds)[0]:
            return None
        connection, _ = self._listener.accept()
        connection.settimeout(2)
        with suppress(OSError, EOFError, ValueError):
            hello = wire.receive(connection, longest_header=256)
            if isinstance(hello, Hello) and hello.secret == self._secret:
                _tune(connection)
                return hello.rank, connection
        connection.close()
        return None

    def close(self) -> None:
        self._listener.close()


def run_agent(cluster: Cluster) -> None:
    """Keeps one rank running for as long as the app does."""
    store, key = cluster.store()
    port, secret = store.get(key).decode().split()
    del store
    while True:
        try:
            connection = socket.create_connection((cluster.app_host, int(port)), timeout=10)
            wire.send(connection, wire.encode(Hello(cluster.rank, secret)))
        except OSError:
            return
        with connection:
            _tune(connection)
            process = spawn(connection, cluster.rank, cluster.local_rank, cluster.local_ranks, cluster.loopback)
            hung_up = select.poll()
            hung_up.register(connection, select.POLLRDHUP)
            try:
                while process.poll() is None and not hung_up.poll(100):
                    pass
            finally:
                process.kill()
                process.wait()
        time.sleep(0.2)


def _tune(connection: socket.socket) -> None:
    """Steps go out at once, and a machine that vanishes is noticed within 10 s."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 2), (socket.TCP_KEEPINTVL, 1), (socket.TCP_KEEPCNT, 6)):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
