"""Runs PDFium in child processes. It is not thread-safe, and a PDF can make it crash, spin or fill the memory.

Errors are phrases that go on from the file's name.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from ... import limits, machine
from ...errors import Overloaded, RequestError
from ..host_memory import Lease
from ..turns import taking_turn
from .sources import MediaFile

_SCRIPT = Path(__file__).with_name("pdf_main.py")
_WATCH_SECONDS, _IDLE_SECONDS = 0.01, 3.0
_MOST_IDLE_BYTES = 64 * limits.MIB  # beside a file's own. PDFium keeps what it has parsed, so a process grows.
_FAULTS = {
    "password": "is a PDF that needs a password. Save a copy without one.",
    "security": "is a PDF with an encryption that cannot be read here. Save a copy without it.",
    "damage": "is a PDF that is truncated or damaged.",
}

_turns = threading.Semaphore(max(2, machine.cpus()))
_idle: dict["PdfProcess", threading.Timer] = {}
_lock = threading.Lock()


class OverAllowance(Exception):
    """The process took more memory than was reserved for it."""


class PdfProcess:
    """It keeps its last file open, since the next request is mostly for another page of that."""

    def __init__(self) -> None:
        self.digest: bytes | None = None
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = psutil.Popen(
                [sys.executable, _SCRIPT, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONSAFEPATH": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the app
            )
            self._connection = Connection(ours.detach())

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def resident_bytes(self) -> int:
        with suppress(psutil.Error):
            return self._process.memory_info().rss
        return 0

    def ask(self, file: MediaFile, request: dict[str, Any], allowance: int, lease: Lease) -> dict[str, Any]:
        """A request with a "size" gets "pixels"."""
        opening = self.digest != (digest := file.digest(lease))
        request = {"seconds": limits.PDF_PAGE_SECONDS} | request
        if opening:
            self.digest, request["path"] = digest, file.path and os.path.abspath(file.path)
        try:
            self._connection.send_bytes(json.dumps(request).encode())
            if opening and not file.path:
                self._connection.send_bytes(file.read())
            # Watched from here: under a limit of its own, PDFium would leave out a picture and say nothing.
            while not self._connection.poll(_WATCH_SECONDS):
                lease.check()
                if self.resident_bytes > allowance:
                    raise OverAllowance
            answer = json.loads(self._connection.recv_bytes())
            if "fault" in answer:
                raise RequestError(_FAULTS[answer["fault"]])
            return answer | ({"pixels": self._connection.recv_bytes()} if "size" in request else {})
        except (EOFError, OSError) as error:
            if self.end() == -signal.SIGPROF:
                raise RequestError(f"is a PDF that takes over {limits.PDF_PAGE_SECONDS} s to read a page.") from error
            raise RequestError("is a PDF on which the renderer crashed; it is probably damaged.") from error

    def end(self) -> int:
        self._connection.close()
        with suppress(psutil.Error):
            self._process.kill()
        return self._process.wait()


def ask_pdfium(file: MediaFile, request: dict[str, Any], allowance: int, lease: Lease) -> dict[str, Any]:
    """The caller has reserved `allowance` bytes for the process. See pdf_main.py for the requests."""
    with taking_turn(_turns, lease), file.open():  # which refuses a file that changes meanwhile
        process = _take(file.digest(lease))
        try:
            answer = process.ask(file, request, allowance, lease)
        except BaseException:
            process.end()
            raise
        if process.resident_bytes > _MOST_IDLE_BYTES + file.bytes_in_memory:
            process.end()
        else:
            _put_back(process)
        return answer


def _take(digest: bytes) -> PdfProcess:
    with _lock:
        while _idle:
            process = next((one for one in _idle if one.digest == digest), next(iter(_idle)))
            _idle.pop(process).cancel()
            if process.alive:
                return process
            process.end()
    try:
        return PdfProcess()
    except OSError as error:
        raise Overloaded(f"No process could be started to read a PDF: {error.strerror}.") from error


def _put_back(process: PdfProcess) -> None:
    def retire() -> None:
        with _lock:
            if _idle.get(process) is not timer:
                return
            del _idle[process]
        process.end()

    timer = threading.Timer(_IDLE_SECONDS, retire)
    timer.daemon = True
    with _lock:
        _idle[process] = timer
    timer.start()
