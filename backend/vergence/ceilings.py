"""Measures how fast a device can read memory and multiply matrices.

A ceiling that is too low flatters whatever is set against it, and a disturbance only ever slows a probe. So each
ceiling is the best moment of the best of several probes, which take turns.
"""

import time
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import torch

from vergence_kernels.cpu import matmul as c_kernels
from vergence_kernels.cpu.library import why_not_c

from .limits import GIB, MIB

# For each ceiling. After memory has been freed, an H100 reads 14% slower for 2 ms a GiB, and this must outlast that.
_SECONDS = 0.75
_LEAST_TURNS = 3


class Ceilings(NamedTuple):
    bytes_a_second: float
    flop_a_second: float


class _Probe(NamedTuple):
    run: Callable[[], object]
    amount: int  # the bytes or flop of one run


def measure_ceilings(device: torch.device, dtypes: Collection[torch.dtype]) -> Ceilings:
    """The device should be idle. The product counts in the fastest of `dtypes`."""
    bandwidth = _best_rate(_memory_probes(device), device)
    arithmetic = _best_rate(_product_probes(device, dtypes), device)
    torch.cuda.empty_cache()
    return Ceilings(bandwidth, arithmetic)


def _memory_probes(device: torch.device) -> list[_Probe]:
    size = 256 * MIB  # several times any cache
    if device.type == "cuda":  # where starting and ending a kernel would cost a small buffer some percent
        size = max(size, min(2 * GIB, torch.cuda.mem_get_info(device)[0] // 2 // MIB * MIB))
    rows = torch.ones(size // 4 // 8192, 8192, device=device)
    source, target = rows.chunk(2)
    probes = [_Probe(partial(target.copy_, source), size), _Probe(partial(rows.sum, 1), size)]
    if device.type == "cpu" and why_not_c() is None:  # ours read faster than PyTorch's on some CPUs
        weight = c_kernels.arrange(rows.view(-1, 1024), room=c_kernels.room_for_packed([size])[0])
        probes.append(_Probe(partial(c_kernels.linear, torch.ones(1, 1024), weight), size))
    return probes


def _product_probes(device: torch.device, dtypes: Collection[torch.dtype]) -> list[_Probe]:
    side = 8192 if device.type == "cuda" else 768
    values, flop = torch.randn(side, side, device=device), 2 * side**3  # zeros would draw less power, and run faster
    matrices = [values.to(dtype) for dtype in dtypes]
    probes = [_Probe(_product(matrix), flop) for matrix in matrices]
    if device.type == "cpu" and why_not_c() is None:  # PyTorch's library does not use every CPU's widest vectors
        probes.append(_Probe(partial(c_kernels.linear, values, c_kernels.arrange(values)), flop))
    return probes


def _product(matrix: torch.Tensor) -> Callable[[], object]:
    if matrix.dtype != torch.float8_e4m3fn:
        return partial(torch.mm, matrix, matrix.T)
    one = torch.ones((), device=matrix.device)
    return partial(torch._scaled_mm, matrix, matrix.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)


def _best_rate(probes: list[_Probe], device: torch.device) -> float:
    runs = 10 if device.type == "cuda" else 1  # so that the launches overlap the work

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def rate(probe: _Probe) -> float:
        began = now()
        for _ in range(runs):
            probe.run()
        return runs * probe.amount / (now() - began)

    rates: list[float] = []
    deadline = now() + _SECONDS
    while len(rates) < _LEAST_TURNS * len(probes) or now() < deadline:
        rates += map(rate, probes)
    return max(rates)
