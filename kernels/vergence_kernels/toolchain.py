"""Finds the C compiler. The CPU's kernels need one at the first start, and so does Triton, for its launcher."""

import functools
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig


class NotBuilt(Exception):
    """The message says why."""


def compiler(usual: tuple[str, ...] = ("cc", "gcc", "clang")) -> list[str] | None:
    """The command that `CC` names, or else the first of the usual ones."""
    named = shlex.split(os.environ.get("CC", ""))
    commands = [named] if named else [[name] for name in usual]
    return next((command for command in commands if shutil.which(command[0])), None)


def run_compiler(cc: list[str] | None, arguments: list[str], source: str = "") -> None:
    if not cc:
        named = os.environ.get("CC")
        raise NotBuilt(f"CC names {named}, which was not found" if named else "no C compiler was found")
    result = subprocess.run([*cc, *arguments], input=source, capture_output=True, text=True, errors="replace")
    if result.returncode:
        errors = (line.strip() for line in result.stderr.splitlines() if "error" in line)
        raise NotBuilt(f"{cc[0]} failed ({next(errors, f'status {result.returncode}')})")


@functools.cache
def why_triton_cannot_build() -> str | None:
    """Tries the compiler and the headers that Triton would take. The reason ends with its remedy."""
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = sysconfig.get_path("include", scheme)
    try:
        run_compiler(compiler(("gcc", "clang")), ["-fsyntax-only", f"-I{headers}", "-xc", "-"], "#include <Python.h>\n")
    except NotBuilt as error:
        packages = f"build-essential python3.{sys.version_info.minor}-dev"
        return f"Triton needs a C compiler and Python.h, but {error}; on Debian or Ubuntu, `apt install {packages}`"
    return None
