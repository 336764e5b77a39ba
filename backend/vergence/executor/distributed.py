"""The executor of rank processes: starts them, passes steps on, and names the one that died or stalled."""

import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from ..errors import EngineError, OutOfService, SetupError
from ..options import Options
from ..runtime.protocol import Hardware, Loaded, Masks, Progress, Reset, Setup, Step, StepOutput
from . import wire
from .cluster import AgentListener, Cluster
from .link import Link
from .process import spawn
from .rank_main import check_gpu_count
from .wire import Join

_START_PATIENCE = 4  # times --rank-timeout: imports, downloads and compilers pause for longer than a step does
_POLL_SECONDS = 0.1
_ECHO_SECONDS = 0.5  # a rank's death makes its peers fail too, and their reports may arrive first
_START_ADVICE = (
    "Check that its GPU is free and that the ranks can reach each other (NCCL_DEBUG=INFO shows how; "
    "NCCL_P2P_DISABLE=1 often helps), or raise --rank-timeout."
)


class DistributedExecutor:
    def __init__(self, options: Options, device: torch.device, cluster: Cluster | None) -> None:
        """`device` is that of each machine's first rank."""
        if os.name != "posix":  # a rank inherits its connection as a file descriptor
            raise SetupError("--tp above 1 needs Linux or macOS. On Windows, run Vergence under WSL 2.")
        if cluster:
            cluster.check(options.tp)
        if device.type == "cuda":
            check_gpu_count(device.index or 0, cluster.local_ranks if cluster else options.tp)
        self.links: list[Link] = []
        self._ranks, self._timeout, self._device = options.tp, options.rank_timeout, device
        self._cluster, self._listener = cluster, AgentListener(cluster) if cluster else None
        self._news = threading.Event()
        self._allowances: deque[float] = deque()  # seconds, for each step in flight
        self._allowance = self._sliced_work = 0.0  # of its latest job, in usual views
        self._healthy = self._interrupted = False

    def gather(self) -> list[Hardware]:
        cluster, loopback = self._cluster, self._cluster is None or self._cluster.loopback
        for rank in range(1 if cluster else self._ranks):
            ours, theirs = socket.socketpair()
            with theirs:
                process = spawn(theirs, rank, rank, cluster.local_ranks if cluster else self._ranks, loopback)
            self.links.append(Link(rank, ours, process, self._news))
        self._admit_agents()
        # Left to itself, a store listens on every interface.
        listener = socket.create_server(("127.0.0.1" if loopback else "", 0))
        host, port = cluster.app_host if cluster else "127.0.0.1", listener.getsockname()[1]
        self._store = dist.TCPStore(host, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach())
        self._broadcast(Join(self._ranks, str(self._device), host, port))
        return self._await_all(_START_PATIENCE * self._timeout)

    def load(self, setup: Setup, progress: Progress) -> list[Loaded]:
        def relay() -> None:
            slowest = min(
                (link.heartbeat for link in self.links if not link.replies), key=lambda beat: beat.share, default=None
            )
            if slowest and slowest.share:
                progress(slowest.activity, slowest.share)

        self._setup = setup
        self._broadcast(setup)
        loaded = self._await_all(_START_PATIENCE * self._timeout, relay)
        self._healthy = True
        return loaded

    def launch(self, step: Step) -> None:
        # An encoder reports no progress, and its time grows with the square of a view's area.
        usual, work = 2**19 if self._device.type == "cpu" else 2**24, step.encoder
        if work.sliced:
            self._sliced_work = (work.sliced.nbytes / 3 / usual) ** 2
        whole = sum((item.nbytes / 3 / usual) ** 2 for item in work.items)
        self._allowance = self._timeout * (1 + whole + self._sliced_work * bool(work.slice_until))
        self._broadcast(step)

    def sample(self, masks: Masks) -> None:
        self._allowances.append(self._allowance)
        self._broadcast(masks)

    @property
    def overlaps(self) -> bool:
        return self._device.type != "cpu"

    def collect(self) -> StepOutput:
        outputs: list[StepOutput] = self._await_all(self._allowances.popleft())
        unencoded = [key for output in outputs for key in output.unencoded]
        records = [record for output in outputs for record in output.records]
        return replace(outputs[0], unencoded=unencoded, records=records)

    def check(self) -> None:
        self._raise_for_trouble(self._timeout)

    def reset(self, order: Reset) -> None:
        if not self._healthy:
            self._stop_ranks()
            try:
                self.gather()
                # At the size asked for now: the pool that it started with may no longer fit.
                self.load(replace(self._setup, blocks=order.blocks), lambda activity, share: None)
            except BaseException:
                self._stop_ranks()
                raise
        while self._allowances:
            self.collect()
        self._broadcast(order)
        self._await_all(_START_PATIENCE * self._timeout)

    def interrupt(self) -> None:
        self._interrupted = True
        self._news.set()

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        self._stop_ranks()

    def _stop_ranks(self) -> None:
        for link in self.links:
            if link.process:  # all at once, so that none lives to complain of the others
                link.process.kill()
        while self.links:
            self.links.pop().close()
        self._allowances.clear()
        vars(self).pop("_store", None)

    def _admit_agents(self) -> None:
        deadline = time.monotonic() + _START_PATIENCE * self._timeout
        while self._listener and (absent := set(range(self._ranks)) - {link.rank for link in self.links}):
            if self._interrupted or time.monotonic() > deadline:
                raise EngineError(
                    f"Rank {min(absent)} did not connect within {_START_PATIENCE * self._timeout:g} s. "
                    "Check that its node runs the same command and can reach this one, or raise --rank-timeout."
                )
            if (arrival := self._listener.admit(_POLL_SECONDS)) and arrival[0] in absent:
                self.links.append(Link(*arrival, None, self._news))
        self.links.sort(key=lambda link: link.rank)

    def _broadcast(self, message: object) -> None:
        parts = wire.encode(message)
        for link in self.links:
            link.send(parts)

    def _await_all(self, patience: float, meanwhile: Callable[[], None] = lambda: None) -> list[Any]:
        """Each rank's next reply. `patience` is how long all of them may go without progress."""
        began = looked = time.monotonic()
        while not all(link.replies for link in self.links):
            self._raise_for_trouble(self._timeout if self._healthy else patience)
            meanwhile()
            if (now := time.monotonic()) - looked > 10 * _POLL_SECONDS:
                began = now  # it was we who were suspended
            looked = now
            if now - max(began, *(link.advanced_at for link in self.links)) > patience:
                raise self._stalled(self._furthest_behind(), patience)
            self._news.wait(_POLL_SECONDS)
            self._news.clear()
        return [link.replies.popleft() for link in self.links]

    def _furthest_behind(self) -> list[Link]:
        late = [link for link in self.links if not link.replies]
        places = [(link.heartbeat.orders, link.heartbeat.collectives, link.heartbeat.share) for link in late]
        return [link for link, place in zip(late, places, strict=True) if place == min(places)]

    def _raise_for_trouble(self, longest_silence: float) -> None:
        def silent() -> list[Link]:
            return [link for link in self.links if time.monotonic() - link.heard_at > longest_silence]

        if self._interrupted:
            raise OutOfService("The engine is closed.")
        if not any(link.lost for link in self.links) and (silent() or any(link.failure for link in self.links)):
            time.sleep(_ECHO_SECONDS)
        for link in self.links:
            if link.lost:
                self._healthy = False
                raise EngineError(f"Rank {link.rank} {link.fate()} while {_lower(link.heartbeat.activity)}.")
        for kind, error in (("setup", SetupError), ("memory", MemoryError), ("fault", EngineError)):
            for link in self.links:
                if link.failure and link.failure.kind == kind:
                    self._healthy = False
                    raise error(("" if kind == "setup" else f"Rank {link.rank} failed: ") + link.failure.message)
        if culprits := silent():
            raise self._stalled(culprits, longest_silence)

    def _stalled(self, culprits: list[Link], seconds: float) -> EngineError:
        advice = "If it was only slow, raise --rank-timeout." if self._healthy else _START_ADVICE
        self._healthy = False
        who = " and ".join(f"rank {link.rank}" for link in culprits).capitalize()
        return EngineError(
            f"{who} stalled for {seconds:.0f} s while {_lower(culprits[0].heartbeat.activity)}. {advice}"
        )


def _lower(activity: str) -> str:
    return activity[0].lower() + activity[1:]
