"""The decoder for one rank on the CPU's C kernels, where Python between the kernels would slow a decode step."""

from dataclasses import dataclass, replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from vergence_kernels.cpu.graph import CpuGraph
from vergence_kernels.torch.delta_net import StateSlots

from ..layers import Recorder
from .model import Decoder
from .parts import Batch

_MOST_ROWS = 32  # with more, Python's share is small
_MOST_BYTES = 64 << 20
_TABLE_STEP = 1024  # block tables are padded to a multiple, so that a graph lasts while they grow


def most_bytes(weight_bytes: int) -> int:
    """That the graphs hold together."""
    return min(_MOST_BYTES, weight_bytes // 2)


@dataclass(frozen=True)
class _Recorded:
    graph: CpuGraph
    inputs: list[Tensor]
    hidden: Tensor


class CpuGraphDecoder(Decoder):
    """Replays the layers of an earlier step with the same shapes. No work of PyTorch's may lie in them."""

    def __init__(self, *arguments: Any, weight_bytes: int) -> None:
        super().__init__(*arguments)
        self._room = most_bytes(weight_bytes)
        self._recorded: dict[object, _Recorded] = {}  # least recently used first
        self._cache_places: object = None

    def _layers(self, residual: Tensor, batch: Batch, cache: list[Tensor], record: Recorder | None) -> Tensor:
        paged, rows = batch.paged, len(residual)
        if record or batch.deepstack_features or rows > _MOST_ROWS:
            return super()._layers(residual, batch, cache, record)
        if (places := [(layer.data_ptr(), layer.nbytes) for layer in cache]) != self._cache_places:
            self._recorded, self._cache_places = {}, places
        queries = max(extent.queries for extent in paged.extents)
        key = rows, len(paged.extents), queries, len(paged.blocks) // _TABLE_STEP
        if recorded := self._recorded.pop(key, None):
            for old, new in zip(recorded.inputs, [residual, *_arrays(batch)], strict=True):
                old[: len(new)].copy_(new)
            recorded.graph.replay()
            self._recorded[key] = recorded
        else:
            residual, batch, graph = residual.clone(), _cloned(batch), CpuGraph()
            with graph.recording():
                hidden = super()._layers(residual, batch, cache, None)
            self._keep(key, recorded := _Recorded(graph, [residual, *_arrays(batch)], hidden))
        return recorded.hidden.clone()

    def _keep(self, key: object, recorded: _Recorded) -> None:
        while self._recorded and sum(one.graph.nbytes for one in (recorded, *self._recorded.values())) > self._room:
            del self._recorded[next(iter(self._recorded))]
        self._recorded[key] = recorded


def _arrays(batch: Batch) -> list[Tensor]:
    """Those that the layers read."""
    paged = batch.paged
    own = [batch.slot_mapping, paged.table, paged.blocks, paged.ahead, batch.cos_sin, *(batch.state_slots or ())]
    return [array for array in own if array is not None] + (_arrays(batch.windowed) if batch.windowed else [])


def _cloned(batch: Batch) -> Batch:
    paged = batch.paged
    blocks = F.pad(paged.blocks, (0, _TABLE_STEP - len(paged.blocks) % _TABLE_STEP))
    ahead, cos_sin = (None if array is None else array.clone() for array in (paged.ahead, batch.cos_sin))
    return replace(
        batch,
        slot_mapping=batch.slot_mapping.clone(),
        paged=replace(paged, table=paged.table.clone(), blocks=blocks, ahead=ahead),
        cos_sin=cos_sin,
        state_slots=batch.state_slots and StateSlots(*map(Tensor.clone, batch.state_slots)),
        windowed=batch.windowed and _cloned(batch.windowed),
    )
