"""Runs `vergence serve` in a fresh process, as a user would, and times its start."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

from vergence import Engine, SetupError
from vergence.checkpoint import INDEX
from vergence.limits import GIB
from vergence.models.decoder.spec import shard
from vergence.models.loading.weights import random_reader
from vergence.options import Options

_NOT_COPIED = ("*.safetensors", "*.bin", "*.pt", "*.index.json", ".*")


@dataclass(frozen=True)
class Started:
    url: str
    key: str
    seconds: float


@contextmanager
def serving(options: Options) -> Iterator[Started]:
    command = [sys.executable, "-m", "vergence_demo", "serve", "--no-page", "--port=0", *_flags(options)]
    key = secrets.token_hex()
    environment = {k: v for k, v in os.environ.items() if k not in ("VERGENCE_AUTH", "VERGENCE_OPERATOR")}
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
def with_weight_files(engine: Engine) -> Iterator[Options]:
    """The options of the same model, read from files. Random weights are written to a temporary folder."""
    if not engine.options.random_weights:
        yield engine.options
        return
    with TemporaryDirectory(prefix="vergence-bench-") as name:
        source, folder = engine.checkpoint.folder, Path(name)
        for file in filter(Path.is_file, source.rglob("*")):
            relative = file.relative_to(source)
            if not any(Path(part).match(pattern) for part in relative.parts for pattern in _NOT_COPIED):
                (folder / relative).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, folder / relative)
        write_random_weights(engine, folder)
        yield replace(engine.options, model=name, random_weights=False)


def write_random_weights(engine: Engine, folder: Path) -> None:
    family, read = engine.family, random_reader(torch.device(engine.device_type))
    dtypes = {"numbers": getattr(torch, engine.checkpoint.declared_dtype() or "float32"), "scales": torch.float16}
    tables = family.tables(shard(family.decoder, 0, 1, False))
    sources = {source.name: source for table in tables for sources in table.values() for source in sources}
    places: dict[str, str] = {}
    pending: dict[str, torch.Tensor] = {}
    for number, (name, source) in enumerate(sources.items(), 1):
        values = read(replace(source, rows=None, columns=None))
        pending[name] = values.to(dtypes.get(source.role, values.dtype)).cpu()
        if number == len(sources) or sum(tensor.nbytes for tensor in pending.values()) > GIB:
            save_file(pending, folder / (file := f"model-{number:05}.safetensors"), {"format": "pt"})
            places |= dict.fromkeys(pending, file)
            pending.clear()
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    torch.cuda.empty_cache()


def _flags(options: Options) -> list[str]:
    given = {name.replace("_", "-"): value for name, value in vars(options).items() if value != getattr(Options, name)}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]
