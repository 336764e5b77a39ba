"""Compiles the tiles that each kind of GPU would choose, without a GPU, and prints the shared memory that they take.

It runs in a process of its own, since one that interprets Triton's kernels cannot compile them.
"""

import json
import tempfile
from types import SimpleNamespace

import torch
from triton import knobs
from triton._C.libtriton import llvm
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from vergence_kernels.torch.delta_net import DeltaNet, DeltaShape, StateSlots
from vergence_kernels.torch.experts import Routes
from vergence_kernels.torch.packed_attention import Packing
from vergence_kernels.torch.paged_attention import Extent, Grouping, PagedBatch, Scope
from vergence_kernels.torch.quantized import Quantized
from vergence_kernels.triton import delta_chunks, experts, launch, matmul, packed_attention, paged_attention, quantized

# Multiprocessors, and the most shared memory that one program may have.
GPUS = {
    80: (108, 166_912),  # A100
    86: (82, 101_376),  # RTX 3090
    89: (58, 101_376),  # L4
    90: (132, 232_448),  # H100
    100: (148, 232_448),  # B200
    120: (170, 101_376),  # RTX 5090
}
WITHOUT_A_PIPELINE = {"merge_parts", "_convolve", "_prepare", "_gated_norm", "_group", "_weigh"}  # far from any limit


def launch_largest_tiles():
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    matmul.linear(empty(32, 1536), empty(17920, 1536), None, "silu", True)
    for rows in matmul.ROW_CLASSES[-2:]:
        matmul.k_splits(empty(rows, 1536), empty(1536, 1536), (0, 768, 1536))
    four_bit = Quantized(empty(12, 17920, 32, dtype=torch.int16), empty(12, 17920, dtype=torch.int32))
    quantized.linear(empty(matmul.ROW_CLASSES[-1], 1536), four_bit, None, "silu", True)
    for dtype in (torch.int8, torch.uint8):
        eight_bit = Quantized(empty(12, 17920, 128, dtype=dtype), four_bit.scales)
        quantized.linear(empty(matmul.ROW_CLASSES[-1], 1536), eight_bit, None, "silu", True)
    table, qkv, cache = empty(2, 4, dtype=torch.int32), empty(9, 16, 128), empty(2, 32, 2, 128)
    prefill, decode = (PagedBatch([Extent(0, n, 9, 0)], table, table, 16, int(n == 1), 9) for n in (9, 1))
    paged_attention.paged_attention(qkv, 12, cache, prefill, Grouping(6))
    paged_attention.fixed_order_attention(qkv, 12, cache, decode, Grouping(6))
    packed_attention.packed_attention(*empty(9, 3, 16, 128).unbind(1), Packing.of([9], torch.device("cpu")))
    paged_attention.paged_attention(empty(9, 16, 256), 12, empty(2, 32, 2, 256), prefill, Grouping(6))
    for size in (256, 512):  # Gemma's
        for batch in (prefill, decode):
            for attend in (paged_attention.paged_attention, paged_attention.fixed_order_attention):
                attend(
                    empty(9, 10, size), 8, empty(2, 32, 1, size), batch, Grouping(8), Scope(window=512 * (size == 256))
                )
    shape, floats = DeltaShape(1, 2, 128, 128, 4, Grouping(2)), empty(9, 4, dtype=torch.float32)
    net, states = DeltaNet(shape, empty(512, 4), floats, floats, floats, 1e-6), floats.new_empty(1, *shape.state)
    delta_chunks.launch_chunks(empty(9, 772), net, states, StateSlots(table, table), prefill, empty(9, 256))
    routes = Routes(empty(65, 2, dtype=torch.int32), floats)
    experts.one_split(empty(65, 256), routes, empty(2048, 256), empty(1024, 256), "silu", ())
    into, out_of = (Quantized(empty(2, n, 128, dtype=torch.int8), empty(2, n, dtype=torch.int32)) for n in (2048, 1024))
    experts.one_split(empty(65, 256), routes, into, out_of, "silu", ())


def shared_memory(capability):
    """The bytes of each launch, by the name of its kernel."""
    taken = []

    def compile_only(kernel, *arguments, warmup, **options):
        if kernel.__name__ not in WITHOUT_A_PIPELINE:
            compiled = run(kernel, *arguments, warmup=True, **options)
            taken.append((f"{kernel.__module__}.{kernel.__name__}", compiled.metadata.shared))

    run, JITFunction.run = JITFunction.run, compile_only
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    launch.INTERPRETER = launch.Gpu(divmod(capability, 10), *GPUS[capability])
    for module in (delta_chunks, experts, launch, matmul, paged_attention, quantized):
        for function in vars(module).values():
            getattr(function, "cache_clear", lambda: None)()
    launch_largest_tiles()
    JITFunction.run = run
    return taken


if __name__ == "__main__":
    # Memory is laid out before these stages, which take most of the time. What is left must not reach the real cache.
    llvm.optimize_module = lambda *_, **__: None
    CUDABackend.make_ptx = lambda self, source, metadata, *_: metadata.update(name="kernel") or ""
    CUDABackend.make_cubin = lambda *_: b""
    with tempfile.TemporaryDirectory() as knobs.cache.dir:
        print(json.dumps({capability: shared_memory(capability) for capability in GPUS}))
