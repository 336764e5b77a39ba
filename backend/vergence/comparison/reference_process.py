"""Starts the reference's process on demand, and keeps it for a minute in case another comparison follows."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import psutil

from .. import machine
from ..errors import ComparisonError
from . import reference

Listener = Callable[[dict[str, Any]], dict[str, Any] | None]  # returns an answer, if the event waits for one

_IDLE_SECONDS = 60
# Loads that one folder as a package, so that the other interpreter sees nothing else of this installation.
_START = """
import importlib, sys, types
sys.path[:] = filter(None, sys.path)
package = sys.modules["vergence_reference"] = types.ModuleType("vergence_reference")
package.__path__ = [sys.argv[1]]
importlib.import_module("vergence_reference.serve").serve()
"""


class ReferenceFailed(ComparisonError):
    pass


class ReferenceProcess:
    """Runs one job at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._jobs = 0

    def run(self, python: str | None, job: dict[str, Any], listen: Listener) -> dict[str, Any]:
        """`listen` hears each event, and at least two a second. It may raise, to cancel."""
        with self._lock:
            self._jobs += 1
            try:
                last = self._converse(self._started(python or sys.executable), job, listen)
            except BaseException:
                self._stop()
                raise
            if job["device"] != "cpu" or job["trust_remote_code"]:
                self._stop()  # its context, or a checkpoint's modules, would stay
            timer = threading.Timer(_IDLE_SECONDS, self._stop_if_idle, (self._jobs,))
            timer.daemon = True
            timer.start()
        if "failed" in last:
            raise ReferenceFailed(" ".join(last["failed"].split())[:400])
        return last["done"]

    def _started(self, python: str) -> "subprocess.Popen[str]":
        if self._process and self._process.poll() is None and self._python == python:
            return self._process
        self._stop()
        self._python: str = python
        self._complaints: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        # transformers copies a checkpoint's code there, under its folder's name, which is the same for all of ours.
        self._modules = tempfile.TemporaryDirectory(prefix="vergence-")
        quiet = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        threads = {"OMP_NUM_THREADS": str(min(machine.cpus(), psutil.cpu_count(logical=False) or 1))}
        try:
            self._process = subprocess.Popen(
                [python, "-c", _START, str(Path(reference.__file__).parent)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._complaints,
                env=threads | dict(os.environ) | quiet | {"HF_MODULES_CACHE": self._modules.name},
                text=True,
                start_new_session=True,
            )
        except OSError as error:
            self._complaints.close()
            raise ComparisonError(f"--reference-python {python} cannot be started: {error.strerror}.") from error
        return self._process

    def _converse(self, process: "subprocess.Popen[str]", job: dict[str, Any], listen: Listener) -> dict[str, Any]:
        assert process.stdin and process.stdout
        try:
            print(json.dumps(job), file=process.stdin, flush=True)
            for line in process.stdout:
                event = json.loads(line)
                if "done" in event or "failed" in event:
                    return event
                if answer := listen(event):
                    print(json.dumps(answer), file=process.stdin, flush=True)
        except (BrokenPipeError, json.JSONDecodeError):
            process.kill()
        status = process.wait()
        self._complaints.seek(0)
        last_words = self._complaints.read().decode(errors="replace").strip().rpartition("\n")[2][:300]
        raise ReferenceFailed(f"its process ended with status {status}{': ' if last_words else ''}{last_words}")

    def _stop_if_idle(self, jobs: int) -> None:
        with self._lock:
            if self._jobs == jobs:
                self._stop()

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()
            self._modules.cleanup()
            self._complaints.close()


REFERENCE = ReferenceProcess()
