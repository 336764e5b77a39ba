"""The weights of a transformer block, as the decoder and the vision towers both hold them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from vergence_kernels.cpu.kernels import PackedWeight
from vergence_kernels.torch.norm import Norm
from vergence_kernels.torch.quantized import Quantized
from vergence_kernels.torch.rotary import HeadNorm

from .loading.weights import Weights

Recorder = Callable[[str, Tensor], None]  # is shown each stage's rows, when a comparison asks for them


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def linear(weights: Weights, name: str) -> Linear:
    return Linear(weights[f"{name}.weight"], weights.get(f"{name}.bias"))


class Projection(NamedTuple):
    """A block's `Linear`, which may be quantized or, on a CPU, in panels."""

    weight: Tensor | Quantized | PackedWeight
    bias: Tensor | None


def _projection(weights: Weights, name: str, panels: Mapping[str, PackedWeight]) -> Projection:
    if f"{name}.weight" in panels:
        return Projection(panels[f"{name}.weight"], weights.get(f"{name}.bias"))
    if f"{name}.levels" not in weights:
        return Projection(*linear(weights, name))
    return Projection(Quantized(weights[f"{name}.levels"], weights[f"{name}.scales"]), weights.get(f"{name}.bias"))


@dataclass(frozen=True)
class Block:
    qkv: Projection
    attention_out: Projection
    mlp_norm: Norm
    mlp_in: Projection
    mlp_out: Projection
    next_norm: Norm  # the norm after this block, which is fused with the block's last residual sum
    head_norm: HeadNorm | None
    attention_scale: Tensor | None  # of each branch's output, by column
    mlp_scale: Tensor | None


def stack(
    weights: Weights, layers: int, eps: float, centered: bool, panels: Mapping[str, PackedWeight] = {}
) -> tuple[Norm, list[Block]]:
    """The first block's opening norm, and the blocks."""

    def norm(name: str) -> Norm:
        return Norm(*linear(weights, name), eps, centered)

    def head_norm(index: int) -> HeadNorm | None:
        query_weight = weights.get(f"{index}.query_norm.weight")
        return None if query_weight is None else HeadNorm(query_weight, weights[f"{index}.key_norm.weight"], eps)

    # A tower that ends with no norm reads the residual itself, and any norm will do for the fused sum.
    last_norm = "final_norm" if "final_norm.weight" in weights else "0.attention_norm"
    blocks = [
        Block(
            qkv=_projection(weights, f"{index}.qkv", panels),
            attention_out=_projection(weights, f"{index}.attention_out", panels),
            mlp_norm=norm(f"{index}.mlp_norm"),
            mlp_in=_projection(weights, f"{index}.mlp_in", panels),
            mlp_out=_projection(weights, f"{index}.mlp_out", panels),
            next_norm=norm(f"{index + 1}.attention_norm" if index + 1 < layers else last_norm),
            head_norm=head_norm(index),
            attention_scale=weights.get(f"{index}.attention_scale"),
            mlp_scale=weights.get(f"{index}.mlp_scale"),
        )
        for index in range(layers)
    ]
    return norm("0.attention_norm"), blocks
