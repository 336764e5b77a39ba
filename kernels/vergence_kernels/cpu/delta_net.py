import torch
from torch import Tensor

from ..torch.delta_net import LENGTH_EPS, DeltaNet, StateSlots
from ..torch.paged_attention import PagedBatch
from .jobs import Array, address, array, double, empty, i64, pointer, run, struct

DeltaRule = struct(
    "DeltaRule",
    projected=Array, convolution=Array, a_log=Array, dt_bias=Array, norm_weight=Array, out=Array,
    states=pointer, sources=pointer, targets=pointer,
    rows=i64, key_heads=i64, heads=i64, group=i64, group_offset=i64, key_size=i64, value_size=i64, taps=i64,
    slots=i64, slot_stride=i64, threads=i64, eps=double, length_eps=double,
)  # fmt: skip


def delta_net(projected: Tensor, net: DeltaNet, states: Tensor, slots: StateSlots, batch: PagedBatch) -> Tensor:
    """Raises `IndexError` for a slot that `states` does not have."""
    shape, rows = net.shape, len(projected)
    assert projected.shape[1] == sum(shape.columns) and states.shape[1:] == shape.state
    assert len(slots.sources) == len(slots.targets) == rows
    out = empty(rows, shape.columns[2], dtype=projected.dtype)
    job = DeltaRule(
        *map(array, (projected, net.convolution, net.a_log, net.dt_bias, net.norm_weight, out)),
        states=address(states[0], torch.float32),
        sources=address(slots.sources),
        targets=address(slots.targets),
        rows=rows,
        key_heads=shape.key_heads,
        heads=shape.value_heads,
        group=shape.grouping.size,
        group_offset=shape.grouping.offset,
        key_size=shape.key_size,
        value_size=shape.value_size,
        taps=shape.taps,
        slots=len(states),
        slot_stride=states.stride(0),
        eps=net.eps,
        length_eps=LENGTH_EPS,
    )
    run("delta_net", job)
    return out
