"""The residual connection and the norm that follows it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool  # LayerNorm if true, RMSNorm if false
    unit_offset: bool = False  # it multiplies by 1 + weight, in float32


def add_norm(
    residual: Tensor,
    norm: Norm,
    branch: Tensor | None = None,
    branch_bias: Tensor | None = None,
    branch_scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Adds a branch's k-splits, in order, and its bias to `residual` in place. Returns the norm of the result.

    `branch` is `[k-splits, rows, width]`, and its sum is first multiplied by `branch_scale`, one number a column.
    The result has the dtype of the norm's weight.
    """
    if branch is not None:
        total = branch[0].float()
        for split in branch[1:]:
            total = total + split
        total = total if branch_bias is None else total + branch_bias
        residual += total if branch_scale is None else total * branch_scale
    x, gains = residual.float(), norm.weight.float() + norm.unit_offset
    if norm.centered:
        bias = None if norm.bias is None else norm.bias.float()
        y = F.layer_norm(x, x.shape[-1:], gains, bias, norm.eps)
    else:
        y = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + norm.eps) * gains
    return y.to(norm.weight.dtype) if out is None else out.copy_(y)
