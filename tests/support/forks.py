"""Starts ranks as forks of one process that has imported PyTorch already, which saves each of them seconds.

Importing `forked_ranks` into a test module turns it on there. A fork runs the same module, with the same arguments and
environment, as a fresh interpreter would.
"""

import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["pytest", "vergence.worker.worker", "vergence.families", "vergence.hardware"])


@pytest.fixture(scope="module", autouse=True)
def forked_ranks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vergence.executor.process.subprocess", SimpleNamespace(Popen=_Fork, DEVNULL=None))
        yield


def living_ranks():
    return [psutil.Process(child.pid) for child in multiprocessing.active_children()]


class _Fork:
    """As much of `subprocess.Popen` as the executor uses."""

    def __init__(self, command, env, pass_fds, **_):
        module, _descriptor, *arguments = command[command.index("-m") + 1 :]
        with socket.socket(fileno=os.dup(*pass_fds)) as connection:
            self._process = _FORKS.Process(target=_run, args=(module, connection, arguments, env), daemon=True)
            self._process.start()
        self.kill = self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def wait(self, seconds):
        self._process.join(seconds)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("rank", seconds)


def _run(module, connection, arguments, environment):
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = [str(connection.detach()), *arguments]
    runpy.run_module(module, run_name="__main__")
