"""Runs `vergence serve` in a fresh process, as a user would, and times its start."""

import os
import re
import secrets
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from tempfile import TemporaryDirectory

from huggingface_hub.constants import HF_HOME

from vergence import Options, SetupError, write_random_checkpoint

# Where compiled kernels are kept: by Vergence and PyTorch, Triton, PyTorch's compiler, and CUDA's driver.
_KERNEL_CACHES = ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")


@dataclass(frozen=True)
class Started:
    url: str
    key: str
    seconds: float


@contextmanager
def serving(options: Options, compiled_kernels: bool = True) -> Iterator[Started]:
    """Without `compiled_kernels`, the server finds every cache of kernels empty, as on a new machine."""
    environment = {k: v for k, v in os.environ.items() if k not in ("VERGENCE_AUTH", "VERGENCE_OPERATOR")}
    with ExitStack() as stack:
        if not compiled_kernels:
            empty = stack.enter_context(TemporaryDirectory(prefix="vergence-bench-"))
            environment |= dict.fromkeys(_KERNEL_CACHES, empty)
            environment["HF_HOME"] = HF_HOME  # or the downloads would move with XDG_CACHE_HOME
        yield stack.enter_context(_server(options, environment))


@contextmanager
def _server(options: Options, environment: dict[str, str]) -> Iterator[Started]:
    command = [sys.executable, "-m", "vergence_demo", "serve", "--no-page", "--port=0", *_flags(options)]
    key = secrets.token_hex()
    began = time.perf_counter()
    with subprocess.Popen(
        command, env=environment | {"VERGENCE_API_KEY": key}, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        assert process.stderr
        said: deque[bytes] = deque(maxlen=3)
        drain = threading.Thread(target=said.extend, args=(process.stderr,), daemon=True)
        try:
            for line in process.stderr:
                said.append(line)
                if ready := re.match(rb"Ready: .*(http://\S+/v1)", line):
                    break
            else:
                raise SetupError(f"The server did not start: {b' '.join(said).decode(errors='replace')}")
            drain.start()
            yield Started(ready[1].decode(), key, time.perf_counter() - began)
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


@contextmanager
def with_weight_files(options: Options) -> Iterator[Options]:
    """The options of the same model, read from files. Random weights are written to a temporary folder."""
    if not options.random_weights:
        yield options
        return
    with TemporaryDirectory(prefix="vergence-bench-") as folder:
        write_random_checkpoint(options, folder)
        yield replace(options, model=folder, revision=None, random_weights=False)


def _flags(options: Options) -> list[str]:
    given = {name.replace("_", "-"): value for name, value in vars(options).items() if value != getattr(Options, name)}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]
