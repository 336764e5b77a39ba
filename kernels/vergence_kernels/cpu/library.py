"""Compiles the C kernels once for each kind of CPU, keeps the result on disk, and loads it."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from ..toolchain import NotBuilt, compiler, run_compiler

SOURCES = Path(__file__).with_name("c")
_FLAGS = ("-std=gnu11", "-O2", "-shared", "-fPIC", "-pthread", "-ffp-contract=off", "-fno-strict-aliasing")
# Never -march=native: a file's name must say all that it needs, since machines may share the folder.
INSTRUCTIONS = {"AVX2": ("-mavx2", "-mfma", "-mf16c"), "AVX512": ("-mavx512f", "-mavx512bw", "-mfma", "-mf16c")}
INSTRUCTIONS |= {
    "AVX2_VNNI": (*INSTRUCTIONS["AVX2"], "-mavxvnni"),
    "AVX512_VNNI": (*INSTRUCTIONS["AVX512"], "-mavx512vnni"),
}
_VNNI = {"AVX2": "avx_vnni", "AVX512": "avx512_vnni"}  # dot products of bytes, as PyTorch names them


@functools.cache
def library() -> ctypes.CDLL:
    """The kernels for this CPU."""
    vectors = torch.backends.cpu.get_cpu_capability()
    if torch.cpu.get_capabilities().get(_VNNI.get(vectors, "")):
        with suppress(NotBuilt):  # by a compiler that is older than they are
            return load(INSTRUCTIONS[f"{vectors}_VNNI"])
    return load(INSTRUCTIONS.get(vectors, ()))


def why_not_c() -> str | None:
    try:
        library()
    except NotBuilt as error:
        return str(error)
    return None


def load(instructions: tuple[str, ...]) -> ctypes.CDLL:
    flags = (*_FLAGS, *instructions, *shlex.split(os.environ.get("VERGENCE_CFLAGS", "")))
    sources = [path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))]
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


def _compile(flags: tuple[str, ...], folder: Path) -> Path:
    target = folder / "kernels.so"
    run_compiler(compiler(), [*flags, str(SOURCES / "library.c"), "-o", str(target), "-lm"])
    return target
