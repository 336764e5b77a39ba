"""Chooses, for a device and a dtype, the implementation that does each job."""

import importlib
import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import toolchain
from .cuda.nvrtc import why_not_cuda
from .torch import (
    activation,
    delta_net,
    experts,
    matmul,
    norm,
    packed_attention,
    paged_attention,
    patchify,
    quantized,
    rotary,
    sample,
)
from .torch.delta_net import DeltaNet, StateSlots
from .torch.experts import Routes, Routing
from .torch.packed_attention import Packing
from .torch.paged_attention import PagedBatch
from .torch.sample import SamplerState


class Unavailable(Exception):
    """The attention back end that was asked for cannot run here. The message says why."""


class OneRow(NamedTuple):
    """Products for a single row, fused with their neighbours. `torch/matvec.py` documents them."""

    project: Callable[..., Tensor]
    norm_project: Callable[..., Tensor]
    norm_project_rotate: Callable[..., Tensor]
    project_add: Callable[..., None]
    experts_add: Callable[..., Tensor]

    @classmethod
    def of(cls, module: ModuleType) -> "OneRow":
        return cls(*(getattr(module, name) for name in cls._fields))


class Products(NamedTuple):
    """The kernels for one way of holding a matrix. `torch/matmul.py` documents them."""

    linear: Callable[..., Tensor]
    bulk_linear: Callable[..., Tensor]  # for many rows, in any order of summation
    k_splits: Callable[..., Tensor]
    look_up: Callable[[Tensor, Any], Tensor] = F.embedding
    one_row: OneRow | None = None
    logits: Callable[[Tensor, Any], Tensor] | None = None  # the product in float32, where that beats one k-split
    experts: Callable[..., Tensor] | None = None  # `torch/experts.py` documents it
    take_columns: Callable[[Tensor, Tensor], Tensor] = matmul.take_columns


_PLAIN = Products(
    matmul.library_linear, matmul.library_linear, matmul.library_k_splits, experts=experts.library_experts
)
_QUANTIZED = Products(
    *(quantized.library_linear, quantized.library_linear, quantized.library_k_splits, quantized.look_up),
    experts=quantized.expanding(experts.library_experts),
)


@dataclass(frozen=True)
class Ops:
    """Everything that a model computes with. The defaults are PyTorch's, which document each signature."""

    plain: Products = _PLAIN
    quantized: Products = _QUANTIZED
    packed: Products | None = None  # only with the C kernels
    patchify: Callable[..., None] = patchify.patchify
    add_norm: Callable[..., Tensor] = norm.add_norm
    rotate_and_cache: Callable[..., None] = rotary.rotate_and_cache
    packed_attention: Callable[[Tensor, Tensor, Tensor, Packing], Tensor] = packed_attention.packed_attention
    paged_attention: Callable[..., Tensor] = paged_attention.paged_attention
    sigmoid_gate: Callable[[Tensor, Tensor], Tensor] = activation.sigmoid_gate
    delta_net: Callable[[Tensor, DeltaNet, Tensor, StateSlots, PagedBatch], Tensor] = delta_net.delta_net
    route: Callable[[Tensor, Routing], Routes] = experts.route
    sample: Callable[[Tensor, Tensor, SamplerState], Tensor] = sample.sample
    packed_name: str = "sdpa"
    prefill_name: str = "sdpa"
    decode_name: str = "sdpa"
    fp8_arithmetic: bool = False  # for many rows, and a quantized weight that `rounds_inputs`
    row_classes: tuple[int, ...] = ()  # row counts that, between them, compile every variant of the products

    def bulk_linear(self, x: Tensor, weight: Tensor, *others: Any) -> Tensor:
        """For the encoders' small layers, which are always held plain."""
        return self.plain.bulk_linear(x, weight, *others)

    @property
    def graphable(self) -> bool:
        """Whether a decode step reads its lengths on the device alone, so that a CUDA graph can replay it."""
        return self.decode_name == "triton"


def select_ops(device: torch.device, dtype: torch.dtype, attention: str, deterministic: bool) -> Ops:
    """Raises `Unavailable` if `attention` names a back end that cannot run."""
    no_triton, ours_to_choose = why_not_triton(device), attention == "auto"
    if ours_to_choose:
        attention = "sdpa" if no_triton or device.type == "cpu" else "triton"
    if attention == "triton" and no_triton:
        raise Unavailable(no_triton)
    if attention == "flash-attn" and (reason := _why_not_flash_attn(device, dtype) or no_triton):
        raise Unavailable(reason)
    if deterministic and device.type == "cuda" and attention != "triton":
        raise Unavailable(no_triton or "it sums in an order that changes with the batch, which --deterministic forbids")

    if attention == "sdpa" and (no_triton or device.type == "cpu"):
        if not deterministic:
            return Ops()
        mix = quantized.expanding(experts.experts)
        return Ops(
            plain=_PLAIN._replace(linear=matmul.linear, k_splits=matmul.k_splits, experts=experts.experts),
            quantized=_QUANTIZED._replace(linear=quantized.linear, k_splits=quantized.k_splits, experts=mix),
            paged_attention=paged_attention.fixed_order_attention,
            prefill_name="fixed-order PyTorch",
            decode_name="fixed-order PyTorch",
        )
    ops = _triton_ops(attention, deterministic)
    return _with_cuda(ops, deterministic) if ours_to_choose and not why_not_cuda(device, dtype) else ops


def c_ops(deterministic: bool) -> Ops:
    """For a CPU on which the C kernels load. Matrices that are not packed go to PyTorch."""
    from .cpu import activation, delta_net, experts, matmul, norm, packed_attention, paged_attention, rotary, sample

    pytorch = select_ops(torch.device("cpu"), torch.float32, "sdpa", deterministic)
    k_splits = matmul.k_splits if deterministic else matmul.one_split
    packed = Products(matmul.linear, matmul.linear, k_splits, lambda rows, weight: weight.look_up(rows))
    return Ops(
        plain=pytorch.plain._replace(bulk_linear=matmul.library_linear),
        packed=packed._replace(
            experts=experts.experts if deterministic else experts.one_split, take_columns=matmul.take_columns
        ),
        add_norm=norm.add_norm,
        rotate_and_cache=rotary.rotate_and_cache,
        packed_attention=packed_attention.packed_attention,
        paged_attention=paged_attention.paged_attention,
        sigmoid_gate=activation.sigmoid_gate,
        delta_net=delta_net.delta_net,
        route=experts.route,
        sample=sample.sample,
        packed_name="C",
        prefill_name="C",
        decode_name="C",
    )


def _triton_ops(attention: str, deterministic: bool) -> Ops:
    from .triton import activation as activation_triton
    from .triton import delta_net as delta_net_triton
    from .triton import experts as experts_triton
    from .triton import matmul as matmul_triton
    from .triton import matvec
    from .triton import norm as norm_triton
    from .triton import packed_attention as packed_attention_triton
    from .triton import paged_attention as paged_attention_triton
    from .triton import patchify as patchify_triton
    from .triton import quantized as quantized_triton
    from .triton import rotary as rotary_triton
    from .triton import sample as sample_triton

    def products(module: Any) -> Products:
        if deterministic:
            return Products(module.linear, module.fastest_linear, module.k_splits, experts=experts_triton.experts)
        return Products(
            module.fastest_linear, module.fastest_linear, module.fastest_k_splits, experts=experts_triton.one_split
        )

    plain = products(matmul_triton)._replace(bulk_linear=matmul_triton.library_linear)
    if not deterministic:
        plain = plain._replace(one_row=OneRow.of(matvec), logits=matmul_triton.fastest_logits)
    ops = Ops(
        plain=plain,
        quantized=products(quantized_triton)._replace(look_up=quantized.look_up),
        patchify=patchify_triton.patchify,
        add_norm=norm_triton.add_norm,
        rotate_and_cache=rotary_triton.rotate_and_cache,
        sigmoid_gate=activation_triton.sigmoid_gate,
        delta_net=delta_net_triton.recurrent_delta_net if deterministic else delta_net_triton.delta_net,
        route=experts_triton.route,
        sample=sample_triton.sample,
        row_classes=matmul_triton.ROW_CLASSES,
    )
    if attention == "sdpa":
        return ops
    packed = packed_attention_triton.packed_attention
    paged: Callable[..., Tensor] = paged_attention_triton.paged_attention
    if deterministic:
        paged = paged_attention_triton.fixed_order_attention
    if attention == "flash-attn":
        from . import flash_attn_package

        packed, paged = flash_attn_package.packed_attention, flash_attn_package.paged_attention
    return replace(
        ops,
        packed_attention=packed,
        paged_attention=paged,
        packed_name=attention,
        prefill_name=attention,
        decode_name="triton",
    )


def _with_cuda(ops: Ops, deterministic: bool) -> Ops:
    """The jobs in which CUDA C++ beats Triton on a Hopper GPU."""
    from .cuda import quantized, quantized_matvec
    from .cuda.matmul import where_faster
    from .cuda.packed_attention import packed_attention

    linear = ops.plain.linear if deterministic else where_faster(ops.plain.linear)
    plain = ops.plain._replace(linear=linear, bulk_linear=where_faster(ops.plain.bulk_linear))
    ops = replace(ops, plain=plain, packed_attention=packed_attention, packed_name="cuda")
    if deterministic:
        return ops
    products = ops.quantized._replace(
        linear=quantized.linear, k_splits=quantized.k_splits, one_row=OneRow.of(quantized_matvec)
    )
    return replace(ops, quantized=products, fp8_arithmetic=True)


def why_not_triton(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "the triton package is not installed"
    if device.type == "cpu":
        return None if os.environ.get("TRITON_INTERPRET") == "1" else "Triton kernels need a CUDA GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "our Triton kernels need a GPU of compute capability 8.0 or newer"
    return toolchain.why_triton_cannot_build()


def _why_not_flash_attn(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda":
        return "flash-attn needs a CUDA GPU"
    if dtype == torch.float32:
        return "flash-attn runs in float16 and bfloat16 only"
    try:
        importlib.import_module("flash_attn")
    except ImportError as error:
        return f"flash-attn does not import ({error}); `pip install --no-build-isolation flash-attn` builds it"
    return None
