"""The weights of an encoder's transformer blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from vergence_kernels.ops import Ops
from vergence_kernels.torch.norm import Norm

from .linear import Projection
from .loading.weights import Weights

Recorder = Callable[[str, Tensor], None]  # is shown each stage's rows, when a comparison asks for them


class Linear(NamedTuple):
    """A small layer that is always held plain."""

    weight: Tensor
    bias: Tensor | None


def linear(weights: Weights, name: str) -> Linear:
    return Linear(weights[f"{name}.weight"], weights.get(f"{name}.bias"))


@dataclass(frozen=True)
class Block:
    qkv: Projection
    attention_out: Projection
    mlp_norm: Norm
    mlp_in: Projection
    mlp_out: Projection
    next_norm: Norm  # the norm after this block, which is fused with the block's last residual sum
    attention_scale: Tensor | None  # of each branch's output, by column
    mlp_scale: Tensor | None


def stack(weights: Weights, layers: int, eps: float, centered: bool, ops: Ops) -> tuple[Norm, list[Block]]:
    """The first block's opening norm, and the blocks."""

    def norm(name: str) -> Norm:
        return Norm(*linear(weights, name), eps, centered)

    # A tower that ends with no norm reads the residual itself, and any norm will do for the fused sum.
    last_norm = "final_norm" if "final_norm.weight" in weights else "0.attention_norm"
    blocks = [
        Block(
            qkv=weights.projection(f"{index}.qkv", ops),
            attention_out=weights.projection(f"{index}.attention_out", ops),
            mlp_norm=norm(f"{index}.mlp_norm"),
            mlp_in=weights.projection(f"{index}.mlp_in", ops),
            mlp_out=weights.projection(f"{index}.mlp_out", ops),
            next_norm=norm(f"{index + 1}.attention_norm" if index + 1 < layers else last_norm),
            attention_scale=weights.get(f"{index}.attention_scale"),
            mlp_scale=weights.get(f"{index}.mlp_scale"),
        )
        for index in range(layers)
    ]
    return norm("0.attention_norm"), blocks
