"""The app's end of the connection to one rank."""

import signal
import socket
import struct
import subprocess
import threading
import time
from collections import deque
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from . import wire
from .wire import Failure, Heartbeat


class Link:
    """Its own threads do the reading and writing, so that a stalled rank never blocks the engine."""

    def __init__(
        self, rank: int, connection: socket.socket, process: subprocess.Popen | None, news: threading.Event
    ) -> None:
        self.rank, self.process = rank, process
        self.replies: deque[Any] = deque()
        self.failure: Failure | None = None
        self.lost = False
        self.heartbeat = Heartbeat("Starting Python", 0.0, 0, 0)
        self.heard_at = self.advanced_at = time.monotonic()
        self._connection, self._news = connection, news
        self._outbox: SimpleQueue[list[bytes | memoryview] | None] = SimpleQueue()
        connection.setblocking(True)
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._read, self._write)]
        for thread in self._threads:
            thread.start()

    def send(self, parts: list[bytes | memoryview]) -> None:
        self._outbox.put(parts)

    def fate(self) -> str:
        """How a lost rank ended."""
        if self.process is None:
            return "lost its connection"
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        code = self.process.returncode or 0
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"

    def close(self) -> None:
        if self.process:
            self.process.kill()
        with suppress(OSError):  # a reset reaches a remote agent even past data that its stalled rank has not read
            self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._connection.shutdown(socket.SHUT_RDWR)
        self._outbox.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
        self._connection.close()
        if self.process:
            with suppress(subprocess.TimeoutExpired):  # stuck in a driver
                self.process.wait(10)

    def _read(self) -> None:
        with suppress(OSError, EOFError, ValueError):
            while True:
                message = wire.receive(self._connection)
                self.heard_at = time.monotonic()
                if message != self.heartbeat:
                    self.advanced_at = self.heard_at
                if isinstance(message, Heartbeat):
                    self.heartbeat = message
                    continue
                if isinstance(message, Failure):
                    self.failure = self.failure or message
                else:
                    self.replies.append(message)
                self._news.set()
        self.lost = True
        self._news.set()

    def _write(self) -> None:
        with suppress(OSError):  # the reader reports the loss
            while (parts := self._outbox.get()) is not None:
                wire.send(self._connection, parts)
