import torch
from torch import Tensor

from ..torch.activation import Activation
from ..torch.experts import Routes, Routing
from .activation import KINDS
from .jobs import Array, address, array, empty, i64, pointer, run, struct
from .matmul import PackedWeight, Weight

Choosing = struct(
    "Choosing",
    logits=pointer, ids=pointer, weights=pointer,
    rows=i64, stride=i64, experts=i64, top_k=i64, normalized=i64, shared=i64, threads=i64,
)  # fmt: skip
Mixture = struct(
    "Mixture",
    inputs=Weight, outputs=Weight, x=Array, ids=pointer, split_bounds=pointer, weights=pointer,
    places=pointer, wide=pointer, activated=pointer, out=pointer,
    rows=i64, choices=i64, k_splits=i64, activation=i64, threads=i64,
)  # fmt: skip


def route(logits: Tensor, routing: Routing) -> Routes:
    logits, (rows, stride) = logits.float().contiguous(), logits.shape
    assert routing.top_k <= routing.experts == stride - bool(routing.shared)
    routes = Routes(empty(rows, routing.choices, dtype=torch.int32), empty(rows, routing.choices))
    run("route", Choosing(*(x.data_ptr() for x in (logits, *routes)), rows, stride, *routing))
    return routes


def experts(
    x: Tensor,
    routes: Routes,
    inputs: PackedWeight,
    outputs: PackedWeight,
    activation: Activation,
    split_bounds: tuple[int, ...],
) -> Tensor:
    """Raises `IndexError` for an expert that the weights do not have."""
    (rows, width), choices, hidden = x.shape, routes.ids.shape[1], outputs.in_c.depth
    assert inputs.gated and inputs.in_c.depth == width and len(inputs) * width == len(outputs) * hidden
    assert len(routes.ids) == rows and max(split_bounds) <= hidden
    places, bounds = empty(rows, choices, dtype=torch.int32), torch.tensor(split_bounds, dtype=torch.int32)
    wide, activated = (empty(rows * choices, size) for size in (width, hidden))
    out = empty(len(split_bounds) - 1, rows, width)
    job = Mixture(
        *(inputs.in_c, outputs.in_c, array(x), address(routes.ids), address(bounds)),
        *(address(routes.weights, torch.float32), *(room.data_ptr() for room in (places, wide, activated, out))),
        *(rows, choices, len(out), KINDS[activation]),
    )
    run("mix_experts", job, bounds)
    return out


def one_split(
    x: Tensor,
    routes: Routes,
    inputs: PackedWeight,
    outputs: PackedWeight,
    activation: Activation,
    split_bounds: tuple[int, ...],
) -> Tensor:
    """`experts` for callers that need only the sum of the k-splits."""
    return experts(x, routes, inputs, outputs, activation, (0, outputs.in_c.depth))
