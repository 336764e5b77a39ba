"""A mixture of experts: a router picks a few gated MLPs for each row, and their results are added up.

The experts' weights lie one below the other in two ordinary matrices. `inputs` is gated: every expert's gate rows, then
every expert's other rows. `outputs` is `[experts * width, hidden]`. Ranks each hold a part of every expert's hidden
width, so they have the same work whatever the routes.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from . import matmul
from .activation import Activation


class Routing(NamedTuple):
    experts: int  # that the router chooses from
    top_k: int
    normalized: bool  # the softmax is over the chosen experts only
    shared: int = 0  # further experts, which every row takes. The sigmoid of one more logit weighs them

    @property
    def choices(self) -> int:
        return self.top_k + self.shared


class Routes(NamedTuple):
    """Each is `[rows, choices]`, with the best expert first and the shared ones last."""

    ids: Tensor  # int32
    weights: Tensor  # float32


def scratch_bytes(rows: int, routing: Routing, width: int, hidden: int, dtype: torch.dtype, fused: bool) -> int:
    """The most that `route` and `experts` need besides the result. `fused` is for the Triton kernels."""
    per_choice = (width + hidden) * dtype.itemsize if fused else 8 * (max(width, 2 * hidden) + 64)
    return rows * (routing.choices * (per_choice + 16) + 24 * (routing.experts + routing.shared))


def route(logits: Tensor, routing: Routing) -> Routes:
    """Of equal logits the lower id wins. The ids are valid and distinct even in a row of NaN, as padding may be."""
    scores, gate = logits.float().tensor_split([routing.experts], 1)
    ranked, ids = scores.sort(dim=1, descending=True, stable=True)
    ids, shares = ids[:, : routing.top_k], torch.exp(ranked - ranked[:, :1])
    weights = shares[:, : routing.top_k]
    weights = weights / (weights if routing.normalized else shares).sum(1, keepdim=True)
    if routing.shared:
        shared = torch.arange(routing.experts, routing.experts + routing.shared, device=ids.device)
        ids = torch.cat((ids, shared.expand(len(ids), -1)), 1)
        weights = torch.cat((weights, (1 / (1 + torch.exp(-gate))).expand(-1, routing.shared)), 1)
    return Routes(ids.int().contiguous(), weights)


def experts(
    x: Tensor, routes: Routes, inputs: Tensor, outputs: Tensor, activation: Activation, split_bounds: tuple[int, ...]
) -> Tensor:
    """float32 `[k-splits, rows, width]` in a fixed order: in each split, a row's experts are added best first."""
    return _mix(matmul.linear, matmul.k_splits, x, routes, inputs, outputs, activation, split_bounds)


def library_experts(
    x: Tensor, routes: Routes, inputs: Tensor, outputs: Tensor, activation: Activation, split_bounds: tuple[int, ...]
) -> Tensor:
    """`experts` for callers that need only the sum of the k-splits."""
    whole = (0, outputs.shape[1])
    return _mix(matmul.library_linear, matmul.library_k_splits, x, routes, inputs, outputs, activation, whole)


def _mix(
    linear: Callable[..., Tensor],
    k_splits: Callable[..., Tensor],
    x: Tensor,
    routes: Routes,
    inputs: Tensor,
    outputs: Tensor,
    activation: Activation,
    split_bounds: tuple[int, ...],
) -> Tensor:
    (rows, width), hidden = x.shape, outputs.shape[1]
    gates, ups = inputs.view(2, -1, hidden, width)
    groups = []
    for expert in routes.ids.unique().tolist():
        row, choice = (routes.ids == expert).nonzero(as_tuple=True)
        gated = linear(x[row], gates[expert], None, activation).float() * linear(x[row], ups[expert])
        groups.append((expert, row, choice, (gated * routes.weights[row, choice, None]).to(x.dtype)))
    out = x.new_zeros(len(split_bounds) - 1, rows, width, dtype=torch.float32)
    results = out.new_empty(routes.ids.shape[1], rows, width)
    for split, total in enumerate(out):
        for expert, row, choice, weighted in groups:
            weight = outputs[expert * width : (expert + 1) * width]
            results[choice, row] = k_splits(weighted, weight, split_bounds[split : split + 2])[0].float()
        for result in results:
            total += result
    return out
