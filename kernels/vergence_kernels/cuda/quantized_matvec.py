"""Launches quantized_matvec.cu. `torch/matvec.py` documents these functions."""

import functools
from ctypes import Structure, c_float, c_void_p
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..torch.activation import Activation
from ..torch.experts import Routing
from ..torch.norm import Norm
from ..torch.quantized import Quantized
from ..triton import matvec
from ..triton.launch import gpu
from . import nvrtc
from .driver import Kernel

_LEVELS = {torch.int16: "INT4", torch.int8: "INT8", torch.uint8: "FP8"}
_POINTERS = (
    *("levels", "scales", "x", "gains", "bias", "out"),
    *("cos_sin", "column_scales", "shares", "slot", "experts", "keys", "values"),
)
_TILE_PAIRS = 8
_MOST_AHEAD = 8  # groups, each of which takes registers for its scales too


class _Operands(Structure):
    _fields_ = (*((name, c_void_p) for name in _POINTERS), ("eps", c_float))


class Job(NamedTuple):
    """The kernel's source explains these."""

    ending: Literal["STORE", "STORE_FLOATS", "ROTATE", "ADD"]
    outputs: int
    span: int = _TILE_PAIRS
    activation: Activation | None = None
    gated: bool = False
    choices: int = 0
    query_heads: int = 0
    kv_heads: int = 0
    normed: bool = False
    unit_offset: bool = False

    @property
    def pairs(self) -> int:
        return self.outputs if self.gated else -(-self.outputs // (2 * self.span)) * self.span

    def inputs(self, depth: int) -> int:
        return depth if self.gated else depth * max(self.choices, 1)


class Block(NamedTuple):
    splits: int
    ahead: int


def choose_block(tiles: int, groups: int, group_bytes: int, multiprocessors: int) -> Block:
    """Few tiles are split among more warps, so that every multiprocessor has enough loads in flight.

    Measured on an H100. All blocks should be resident at once, so those with many warps keep few bytes ahead.
    """
    by_waves = {1: (24, 256), 2: (16, 128), 3: (4, 512), 4: (4, 512)}
    splits, ahead_bytes = by_waves.get(-(-tiles // multiprocessors), (4, 128))
    splits = min(splits, groups)
    return Block(splits, min(ahead_bytes // group_bytes, -(-groups // splits), _MOST_AHEAD))


def source(job: Job, block: Block, dtype: torch.dtype, levels: torch.dtype, shape: tuple[int, int], group: int) -> str:
    constants = {name.upper(): value for name, value in (job._asdict() | block._asdict()).items()}
    constants |= {"ACTIVATION": job.activation or "identity", "PAIRS": job.pairs, "LEVELS": _LEVELS[levels]}
    return nvrtc.source_of(
        "quantized_matvec", dtype, constants | {"HEIGHT": shape[0], "DEPTH": shape[1], "GROUP_SIZE": group}
    )


@functools.cache
def _kernel(
    job: Job, dtype: torch.dtype, levels: torch.dtype, shape: tuple[int, int], group: int, device: torch.device
) -> tuple[Kernel, int]:
    """And its number of blocks."""
    tiles, inputs = -(-job.pairs // _TILE_PAIRS), job.inputs(shape[1])
    group_bytes = group // 2 if levels == torch.int16 else group
    block = choose_block(tiles, inputs // group, group_bytes, gpu(device).multiprocessors)
    text = source(job, block, dtype, levels, shape, group)
    return Kernel(text, "quantized_matvec", 32 * block.splits, device, inputs * dtype.itemsize), tiles


def _launch(job: Job, x: Tensor, norm: Norm | None, weight: Quantized, out: Tensor, **others: Tensor | None) -> Tensor:
    if norm:
        job, others = job._replace(normed=True, unit_offset=norm.unit_offset), others | {"gains": norm.weight}
    dtype = norm.weight.dtype if norm else x.dtype
    kernel, blocks = _kernel(job, dtype, weight.levels.dtype, weight.shape, weight.group_size, x.device)
    tensors = others | {"levels": weight.levels, "scales": weight.scales, "x": x.contiguous(), "out": out}
    addresses = {name: tensor.data_ptr() for name, tensor in tensors.items() if tensor is not None}
    kernel(blocks, _Operands(**addresses, eps=norm.eps if norm else 0))
    return out


def project(x: Tensor, weight: Quantized, bias: Tensor | None = None, activation: Activation | None = None) -> Tensor:
    """`x` is in 16 bits."""
    job = Job("STORE_FLOATS", weight.shape[0], activation=activation)
    return _launch(job, x, None, weight, x.new_empty(1, job.outputs, dtype=torch.float32), bias=bias)


def norm_project(
    residual: Tensor,
    norm: Norm,
    weight: Quantized,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    gated: bool = False,
) -> Tensor:
    outputs = weight.shape[0] // (1 + gated)
    job = Job("STORE", outputs, outputs if gated else _TILE_PAIRS, activation, gated)
    return _launch(job, residual, norm, weight, norm.weight.new_empty(1, outputs), bias=bias)


def norm_project_rotate(
    residual: Tensor,
    norm: Norm,
    weight: Quantized,
    bias: Tensor | None,
    cos_sin: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
) -> Tensor:
    (keys, values), (kv_heads, size), outputs = cache, cache.shape[2:], weight.shape[0]
    job = Job("ROTATE", outputs, size // 2, query_heads=outputs // size - 2 * kv_heads, kv_heads=kv_heads)
    rotation = {"cos_sin": cos_sin, "slot": slot_mapping, "keys": keys, "values": values}
    return _launch(job, residual, norm, weight, cache.new_empty(1, outputs // size, size), bias=bias, **rotation)


def project_add(
    residual: Tensor, x: Tensor, weight: Quantized, bias: Tensor | None = None, scale: Tensor | None = None
) -> None:
    _launch(Job("ADD", weight.shape[0]), x, None, weight, residual, bias=bias, column_scales=scale)


def experts_add(
    residual: Tensor,
    norm: Norm,
    router: Tensor,
    routing: Routing,
    inputs: Quantized,
    outputs: Quantized,
    activation: Activation,
) -> Tensor:
    logits, (ids, shares) = matvec.norm_route(residual, norm, router, routing)
    activated = norm.weight.new_empty(1, routing.choices * outputs.shape[1])
    into = Job("STORE", activated.shape[1], inputs.shape[0] // 2, activation, True, routing.choices)
    _launch(into, residual, norm, inputs, activated, experts=ids, shares=shares)
    _launch(Job("ADD", inputs.shape[1], choices=routing.choices), activated, None, outputs, residual, experts=ids)
    return logits
