"""Compiles the C kernels once for each kind of CPU, keeps the result on disk, and loads it."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

_SOURCES = Path(__file__).with_name("c")
_FLAGS = ("-std=gnu11", "-O2", "-shared", "-fPIC", "-pthread", "-ffp-contract=off", "-fno-strict-aliasing")
# Never -march=native: a file's name must say all that it needs, since machines may share the folder.
INSTRUCTIONS = {"AVX2": ("-mavx2", "-mfma", "-mf16c"), "AVX512": ("-mavx512f", "-mfma", "-mf16c")}


class NotBuilt(Exception):
    """The message says why."""


@functools.cache
def library() -> ctypes.CDLL:
    """The kernels for this CPU."""
    return load(INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), ()))


def why_not_c() -> str | None:
    try:
        library()
    except NotBuilt as error:
        return str(error)
    return None


def load(instructions: tuple[str, ...]) -> ctypes.CDLL:
    flags = (*_FLAGS, *instructions)
    sources = [path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]"))]
    recipe = repr((sources, flags, platform.system(), platform.machine(), platform.libc_ver()))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "vergence")
    kept = folder / f"kernels-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(kept))
    with suppress(OSError):  # the folder may be read-only, or forbid running what is in it
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _compile(flags, Path(scratch)).replace(kept)  # whole or not at all, for other ranks
            return ctypes.CDLL(str(kept))
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return ctypes.CDLL(str(_compile(flags, Path(scratch))))
    except OSError as error:
        raise NotBuilt(f"they could not be compiled and loaded ({error})") from error


def compiler() -> list[str] | None:
    """The command that `CC` names, or else the first of the usual ones."""
    named = shlex.split(os.environ.get("CC", ""))
    commands = [named] if named else [["cc"], ["gcc"], ["clang"]]
    return next((command for command in commands if shutil.which(command[0])), None)


def _compile(flags: tuple[str, ...], folder: Path) -> Path:
    if not (cc := compiler()):
        named = os.environ.get("CC")
        raise NotBuilt(f"CC names {named}, which was not found" if named else "no C compiler was found")
    target = folder / "kernels.so"
    command = [*cc, *flags, str(_SOURCES / "library.c"), "-o", str(target), "-lm"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    if result.returncode:
        complaint = next(
            (line for line in result.stderr.splitlines() if "error" in line), f"status {result.returncode}"
        )
        raise NotBuilt(f"{cc[0]} failed ({complaint.strip()})")
    return target
