"""Compiles a kernel's source, and keeps the result on disk."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

_SOURCES = Path(__file__).parent
_OPTIONS = (b"--gpu-architecture=sm_90a", b"--std=c++17", b"--fmad=false")
_PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}


def why_not_cuda(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) != (9, 0):
        return "they need a Hopper GPU"
    if dtype not in _PTX_TYPES:
        return "they run in float16 and bfloat16 only"
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        return f"NVRTC did not load ({error})"
    return None


def source_of(name: str, dtype: torch.dtype, constants: dict[str, int | str], *generated: str) -> str:
    """The whole text of `name`.cu: it includes nothing, so no CUDA headers need be installed."""
    defines = [f"#define {key} {value if isinstance(value, str) else int(value)}" for key, value in constants.items()]
    *headers, kernel = ((_SOURCES / file).read_text() for file in ("hopper.cuh", "activations.cuh", f"{name}.cu"))
    return "\n".join(
        (f'#define DTYPE "{_PTX_TYPES[dtype]}"', *headers, *generated, *defines, f'#line 1 "{name}.cu"', kernel)
    )


def wgmma(name: str, columns: int, a_in_registers: bool, b_transposed: bool, fp8: bool = False) -> str:
    """C++ for a function that adds `a @ b` to 64 rows of sums. PTX wants each register named, which C++ cannot do."""
    count = columns // 2
    sums = ", ".join(f"%{index}" for index in range(count))
    outputs = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    if a_in_registers:
        a, inputs = "const u32* a", ", ".join(f'"r"(a[{index}])' for index in range(4))
        factor, layouts = "{" + ", ".join(f"%{count + 2 + index}" for index in range(4)) + "}", ""
    else:
        a, inputs, factor, layouts = "u64 a", '"l"(a)', f"%{count + 2}", "0, "
    # FP8 takes twice as many columns at a time, and has one layout.
    types, layouts = (
        ("k32.f32.e4m3.e4m3", "") if fp8 else ('k16.f32." DTYPE "." DTYPE "', f", {layouts}{int(not b_transposed)}")
    )
    return f"""
INLINE void {name}(float (&sums)[{count}], {a}, u64 b, bool add = true) {{
    asm volatile("{{ .reg .pred add; setp.ne.b32 add, %{count}, 0;"
                 "wgmma.mma_async.sync.aligned.m64n{columns}{types}"
                 " {{{sums}}}, {factor}, %{count + 1}, add, 1, 1{layouts}; }}"
                 : {outputs} : "r"(int(add)), "l"(b), {inputs});
}}"""


def cubin(source: str) -> bytes:
    recipe = repr((source, _OPTIONS, torch.version.cuda))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "vergence")
    kept = folder / f"kernel-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.cubin"
    with suppress(OSError):
        return kept.read_bytes()
    binary = compile_source(source)
    with suppress(OSError):  # the folder may be read-only
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            (written := Path(scratch, kept.name)).write_bytes(binary)
            written.replace(kept)  # whole or not at all, for other ranks
    return binary


def compile_source(source: str) -> bytes:
    from cuda.bindings import nvrtc

    def fetched(size_of: Any, fill: Any) -> bytes:
        fill(program, buffer := bytearray(size_of(program)[1]))
        return bytes(buffer)

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), list(_OPTIONS))[0]:
            log = fetched(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().strip("\0\n")
            raise RuntimeError(f"NVRTC could not compile a kernel; --attention triton does without it.\n{log}")
        return fetched(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
