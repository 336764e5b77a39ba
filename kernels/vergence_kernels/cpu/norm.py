from torch import Tensor

from ..torch import norm as torch_norm
from ..torch.norm import Norm
from .jobs import Array, array, double, empty, i64, run, struct

AddNorm = struct(
    "AddNorm",
    residual=Array, weight=Array, bias=Array, branch=Array, branch_bias=Array, branch_scale=Array,
    branch_weight=Array, sum_scale=Array, out=Array,
    rows=i64, width=i64, k_splits=i64, centered=i64, unit_offset=i64, threads=i64, eps=double,
)  # fmt: skip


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
    if not residual.is_contiguous():
        return torch_norm.add_norm(residual, norm, branch, branch_bias, branch_scale, out, branch_norm, sum_scale)
    rows, width = residual.shape
    out = empty(rows, width, dtype=norm.weight.dtype) if out is None else out
    job = AddNorm(
        residual=array(residual),
        weight=array(norm.weight),
        bias=array(norm.bias),
        branch=array(branch),
        branch_bias=array(branch_bias),
        branch_scale=array(branch_scale),
        branch_weight=array(branch_norm.weight if branch_norm else None),
        sum_scale=array(sum_scale),
        out=array(out),
        rows=rows,
        width=width,
        k_splits=0 if branch is None else branch.shape[0],
        centered=norm.centered,
        unit_offset=norm.unit_offset,
        eps=norm.eps,
    )
    run("add_norm", job)
    return out
