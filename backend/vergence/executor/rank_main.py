"""A rank's process. It lives exactly as long as its connection to the app."""

import ctypes
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from ..errors import SetupError, one_line
from ..runtime.protocol import Hardware, Reset, Setup, Step
from . import wire
from .process import SHARE_GPU, shares_gpu
from .wire import Failure, Heartbeat, Join

if TYPE_CHECKING:
    import torch

    from ..models.collectives import Collectives

_HEARTBEAT_SECONDS = 0.2
_SET_PARENT_DEATH_SIGNAL = 1
_NO_TIMEOUT = timedelta(days=1)  # the app keeps the deadlines, since it can tell which rank is late


class Rank:
    def __init__(self, connection: socket.socket, rank: int, local_rank: int, local_ranks: int) -> None:
        self._connection, self.rank, self.local_rank, self.local_ranks = connection, rank, local_rank, local_ranks
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._replies: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._sending = threading.Lock()
        self._activity, self._share, self._orders = "Importing PyTorch", 0.0, 0
        self._peers: Collectives | None = None

    def run(self) -> None:
        for job in (self._listen, self._beat, self._reply):
            threading.Thread(target=self._until_cut_off, args=(job,), daemon=True).start()
        try:
            self._serve()
        except Exception as error:
            failure = _failure(error)
            self._replies.put(lambda: failure)
        threading.Event().wait()  # the app ends every rank; leaving now would look like a second failure

    def _serve(self) -> None:
        from ..hardware import inspect_device, use_device
        from ..models.collectives import Collectives
        from ..worker.worker import Worker

        join: Join = self._next_order()
        device = self._join(join)
        sharers = self.local_ranks if device.type == "cpu" or shares_gpu() else 1
        hardware = inspect_device(device, sharers)

        def first_reply() -> Hardware:
            use_device(device)  # the replying thread waits for the device, and frees its tensors
            return hardware

        self._replies.put(first_reply)

        setup: Setup = self._next_order()
        self._peers = Collectives(self.rank, join.ranks, setup.deterministic)
        worker = Worker(setup, device, self._peers, self._report)
        self._report("Serving", 0.0)
        self._send(worker.report())
        while True:
            order = self._next_order()
            if isinstance(order, Reset):
                worker.reset(order)
                self._replies.put(worker.report)
            elif isinstance(order, Step):
                worker.forward(order)
            else:  # another thread waits for the device, so that the next step can be queued meanwhile
                self._replies.put(worker.sample(order).output)

    def _join(self, join: Join) -> "torch.device":
        import torch
        import torch.distributed as dist

        from ..hardware import fit_threads, usable_gpu, use_device

        self._report("Opening its device", 0.0)
        device = torch.device(join.first_device)
        if device.type == "cuda":
            check_gpu_count(first := device.index or 0, self.local_ranks)
            device = usable_gpu(first if shares_gpu() else first + self.local_rank)
        use_device(device)
        fit_threads(self.local_ranks)
        if device.type == "cpu" and sys.platform == "linux":
            # Gloo's network thread would preempt the holder of a lock, and spin for it. Batch threads do not preempt.
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        self._orders += 1  # so that a rank which never got here counts as behind
        self._report("Joining the group", 0.0)
        store = dist.TCPStore(join.store_host, join.store_port, is_master=False, timeout=_NO_TIMEOUT)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=join.ranks, timeout=_NO_TIMEOUT)
        self._orders += 1
        dist.all_reduce(torch.zeros(1, device=device))  # NCCL connects, and takes its memory, on first use
        return device

    def _next_order(self) -> Any:
        order = self._inbox.get()
        self._orders += 1
        return order

    def _report(self, activity: str, share: float) -> None:
        self._activity, self._share = activity, share

    def _send(self, message: object) -> None:
        with self._sending:
            wire.send(self._connection, wire.encode(message))

    def _listen(self) -> None:
        self._inbox.put(wire.receive(self._connection))

    def _beat(self) -> None:
        self._send(Heartbeat(self._activity, self._share, self._orders, self._peers.entered if self._peers else 0))
        time.sleep(_HEARTBEAT_SECONDS)

    def _reply(self) -> None:
        make = self._replies.get()
        try:
            message = make()
        except Exception as error:
            message = _failure(error)
        self._send(message)

    @staticmethod
    def _until_cut_off(job: Callable[[], None]) -> None:
        try:
            while True:
                job()
        finally:
            os._exit(0)  # at once: the main thread may be inside a collective that will never end


def check_gpu_count(first: int, ranks: int) -> None:
    import torch

    if first + (1 if shares_gpu() else ranks) > (gpus := torch.cuda.device_count()):
        where = f" from cuda:{first} on" if first else ""
        raise SetupError(
            f"{ranks} ranks need {ranks} GPUs on this machine{where}, and PyTorch finds {gpus}. "
            f"Lower --tp, or use --device cpu. For tests, {SHARE_GPU}=1 puts all ranks on one GPU."
        )


def _failure(error: Exception) -> Failure:
    from ..errors import is_out_of_memory

    if isinstance(error, SetupError):
        return Failure(str(error), "setup")
    where = traceback.extract_tb(error.__traceback__)[-1]
    message = f"{type(error).__name__}: {one_line(error)} ({os.path.basename(where.filename)}:{where.lineno})"
    return Failure(message, "memory" if is_out_of_memory(error) else "fault")


def main() -> None:
    if sys.platform == "linux":  # this ends even a rank that is stopped, or stuck with the GIL held
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    descriptor, *place = map(int, sys.argv[1:])
    connection = socket.socket(fileno=descriptor)
    connection.setblocking(True)
    Rank(connection, *place).run()


if __name__ == "__main__":
    main()
