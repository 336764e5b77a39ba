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
    branch_norm: Norm | None = None,
    sum_scale: Tensor | None = None,
) -> Tensor:
    """Adds a branch's k-splits, in order, and its bias to `residual` in place. Returns the norm of the result.

    `branch` is `[k-splits, rows, width]`. Its sum is first multiplied by `branch_scale`, one number a column; or else
    it passes `branch_norm`, an RMSNorm with the same settings as `norm`. The new residual is multiplied by `sum_scale`,
    a single number. The result has the dtype of the norm's weight.
    """
    if branch is not None:
        total = branch[0].float()
        for split in branch[1:]:
            total = total + split
        total = total if branch_bias is None else total + branch_bias
        total = _normed(total, branch_norm) if branch_norm else total
        residual += total if branch_scale is None else total * branch_scale
        if sum_scale is not None:
            residual *= sum_scale
    y = _normed(residual.float(), norm)
    return y.to(norm.weight.dtype) if out is None else out.copy_(y)


def _normed(x: Tensor, norm: Norm) -> Tensor:
    gains = norm.weight.float() + norm.unit_offset
    if norm.centered:
        return F.layer_norm(x, x.shape[-1:], gains, None if norm.bias is None else norm.bias.float(), norm.eps)
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + norm.eps) * gains
