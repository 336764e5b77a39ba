"""The sum of a product's k-splits, the residual connection and the norm, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from ..torch.norm import Norm
from .launch import await_inputs, overlapped, power_of_two


@triton.jit
def _add_norm(
    residual: tl.tensor,
    branch: tl.tensor,
    branch_bias: tl.tensor,
    branch_scale: tl.tensor,
    branch_weight: tl.tensor,
    sum_scale: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    K_SPLITS: tl.constexpr,
    CENTERED: tl.constexpr,
    UNIT_OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    here = tl.program_id(0).to(tl.int64) * WIDTH + column
    scale = tl.load(weight + column, inside).to(tl.float32)
    if UNIT_OFFSET:
        scale += 1
    if branch_weight is not None:
        branch_gains = tl.load(branch_weight + column, inside, 0.0).to(tl.float32) + UNIT_OFFSET
    await_inputs(OVERLAP, RUN_AHEAD=branch_weight is not None)  # it then stands between two products for a single row
    x = tl.load(residual + here, inside, 0.0)
    if branch is not None:
        total = tl.load(branch + here, inside, 0.0).to(tl.float32)
        for split in tl.static_range(1, K_SPLITS):
            total += tl.load(branch + tl.num_programs(0).to(tl.int64) * (split * WIDTH) + here, inside, 0.0)
        if branch_bias is not None:
            total += tl.load(branch_bias + column, inside, 0.0).to(tl.float32)
        if branch_weight is not None:
            x = tl.fma(total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps), branch_gains, x)
        elif branch_scale is not None:  # one rounding, spelled out, so that every variant has the same bits
            x = tl.fma(total, tl.load(branch_scale + column, inside, 0.0).to(tl.float32), x.to(tl.float32)).to(x.dtype)
        else:
            x = (x.to(tl.float32) + total).to(x.dtype)
        if sum_scale is not None:
            x *= tl.load(sum_scale).to(tl.float32)
        tl.store(residual + here, x, inside)
    y = x.to(tl.float32)
    if CENTERED:
        y = tl.where(inside, y - tl.sum(y) / WIDTH, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * scale
    if bias is not None:
        y += tl.load(bias + column, inside).to(tl.float32)
    tl.store(out + here, y, inside)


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
    rows, width = residual.shape
    out = norm.weight.new_empty(rows, width) if out is None else out
    block = power_of_two(width)
    _add_norm[(rows,)](
        *(residual, branch, branch_bias, branch_scale, branch_norm and branch_norm.weight, sum_scale),
        *(norm.weight, norm.bias, out, norm.eps),
        *(width, 0 if branch is None else len(branch), norm.centered, norm.unit_offset, block),
        num_warps=4 if block <= 2048 else 8,
        **overlapped(residual.device),
    )
    return out
