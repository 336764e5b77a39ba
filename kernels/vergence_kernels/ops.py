"""Chooses, for a device and a dtype, the kernel or the twin that does each job."""

import importlib
import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .cpu import kernels as c_kernels
from .torch import matmul, norm, packed_attention, paged_attention, pick, quantized, rotary
from .torch.packed_attention import Packing
from .torch.paged_attention import Grouping, PagedBatch


class Unavailable(Exception):
    """The attention back end that was asked for cannot run here. The message says why."""


Product = Callable[..., Tensor]


def _either(plain: Product, four_bit: Product) -> Product:
    """A product that takes both kinds of weight."""

    def product(x: Tensor, weight: Tensor | quantized.Quantized, *others: Any) -> Tensor:
        return (four_bit if isinstance(weight, quantized.Quantized) else plain)(x, weight, *others)

    return product


def _panels_or(other: Product, of_panels: Product) -> Product:
    def product(x: Tensor, weight: Any, *others: Any) -> Tensor:
        return (of_panels if isinstance(weight, c_kernels.PackedWeight) else other)(x, weight, *others)

    return product


_LIBRARY_LINEAR = _either(matmul.library_linear, quantized.library_linear)
_LIBRARY_K_SPLITS = _either(matmul.library_k_splits, quantized.library_k_splits)


@dataclass(frozen=True)
class Ops:
    """Everything that a model computes with. The defaults are the twins, which document each signature."""

    linear: Product = _LIBRARY_LINEAR
    bulk_linear: Product = matmul.library_linear  # for many rows, in the library's order
    k_splits: Product = _LIBRARY_K_SPLITS
    add_norm: Callable[..., Tensor] = norm.add_norm
    rotate_and_cache: Callable[..., None] = rotary.rotate_and_cache
    packed_attention: Callable[[Tensor, Tensor, Tensor, Packing], Tensor] = packed_attention.packed_attention
    paged_attention: Callable[[Tensor, int, Tensor, PagedBatch, Grouping], Tensor] = paged_attention.paged_attention
    pick_tokens: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] = pick.pick_tokens
    packed_name: str = "sdpa"
    prefill_name: str = "sdpa"
    decode_name: str = "sdpa"
    row_classes: tuple[int, ...] = ()  # row counts that, between them, compile every variant of the products

    @property
    def graphable(self) -> bool:
        """Whether a decode step reads its lengths on the device alone, so that a CUDA graph can replay it."""
        return self.decode_name == "triton"


def select_ops(device: torch.device, dtype: torch.dtype, attention: str, deterministic: bool) -> Ops:
    """Raises `Unavailable` if `attention` names a back end that cannot run."""
    no_triton = why_not_triton(device)
    if attention == "auto":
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
        return Ops(
            linear=_either(matmul.linear, quantized.linear),
            k_splits=_either(matmul.k_splits, quantized.k_splits),
            paged_attention=paged_attention.fixed_order_attention,
            prefill_name="fixed-order PyTorch",
            decode_name="fixed-order PyTorch",
        )
    return _triton_ops(attention, deterministic)


def c_ops(deterministic: bool) -> Ops:
    """For a CPU on which the C kernels load. A decoder's 4-bit matrices go to the twins."""
    twins = select_ops(torch.device("cpu"), torch.float32, "sdpa", deterministic)
    return Ops(
        linear=_panels_or(twins.linear, c_kernels.linear),
        bulk_linear=_panels_or(c_kernels.library_linear, c_kernels.linear),
        k_splits=_panels_or(twins.k_splits, c_kernels.k_splits if deterministic else c_kernels.one_split),
        add_norm=c_kernels.add_norm,
        rotate_and_cache=c_kernels.rotate_and_cache,
        packed_attention=c_kernels.packed_attention,
        paged_attention=c_kernels.paged_attention,
        pick_tokens=c_kernels.pick_tokens,
        packed_name="C",
        prefill_name="C",
        decode_name="C",
    )


def _triton_ops(attention: str, deterministic: bool) -> Ops:
    from .triton import matmul as matmul_triton
    from .triton import norm as norm_triton
    from .triton import packed_attention as packed_attention_triton
    from .triton import paged_attention as paged_attention_triton
    from .triton import pick as pick_triton
    from .triton import quantized as quantized_triton
    from .triton import rotary as rotary_triton

    modules = (matmul_triton, quantized_triton)
    ops = Ops(
        linear=_either(*(module.linear if deterministic else module.fastest_linear for module in modules)),
        bulk_linear=matmul_triton.library_linear,
        k_splits=_either(*(module.k_splits if deterministic else module.fastest_k_splits for module in modules)),
        add_norm=norm_triton.add_norm,
        rotate_and_cache=rotary_triton.rotate_and_cache,
        pick_tokens=pick_triton.pick_tokens,
        row_classes=matmul_triton.ROW_CLASSES,
    )
    if attention == "sdpa":
        return ops
    packed, paged = packed_attention_triton.packed_attention, paged_attention_triton.paged_attention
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


def why_not_triton(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "the triton package is not installed"
    if device.type == "cpu":
        return None if os.environ.get("TRITON_INTERPRET") == "1" else "Triton kernels need a CUDA GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "our Triton kernels need a GPU of compute capability 8.0 or newer"
    return None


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
