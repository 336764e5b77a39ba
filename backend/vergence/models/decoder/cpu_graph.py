"""The decoder for one rank on the CPU's C kernels, where Python between the kernels would slow a decode step."""

from dataclasses import dataclass, replace

from torch import Tensor

from vergence_kernels.cpu.graph import CpuGraph
from vergence_kernels.torch.delta_net import StateSlots

from ..layers import Recorder
from .model import Decoder
from .parts import Batch

_MOST_ROWS = 4  # a graph keeps the outputs of every layer, and with more rows Python's share is small


@dataclass(frozen=True)
class _Recorded:
    key: object
    graph: CpuGraph
    inputs: list[Tensor]
    hidden: Tensor


class CpuGraphDecoder(Decoder):
    """Replays the last step's layers while the shapes stay the same. No work of PyTorch's may lie in them."""

    _last: _Recorded | None = None

    def _layers(self, residual: Tensor, batch: Batch, cache: list[Tensor], record: Recorder | None) -> Tensor:
        paged, last, self._last = batch.paged, self._last, None
        if record or batch.deepstack_features or paged.decodes != len(residual) or len(residual) > _MOST_ROWS:
            return super()._layers(residual, batch, cache, record)
        inputs = [residual, *_arrays(batch)]
        key = len(residual), len(paged.blocks), [(layer.data_ptr(), layer.nbytes) for layer in cache]
        if last and last.key == key:
            for old, new in zip(last.inputs, inputs, strict=True):
                old.copy_(new)
            last.graph.replay()
        else:
            del last
            residual, batch, graph = residual.clone(), _cloned(batch), CpuGraph()
            with graph.recording():
                hidden = super()._layers(residual, batch, cache, None)
            last = _Recorded(key, graph, [residual, *_arrays(batch)], hidden)
        self._last = last
        return last.hidden.clone()


def _arrays(batch: Batch) -> list[Tensor]:
    """Those that the layers read."""
    rotation = [] if batch.cos_sin is None else [batch.cos_sin]
    own = [batch.slot_mapping, batch.paged.table, batch.paged.blocks, *rotation, *(batch.state_slots or ())]
    return own + (_arrays(batch.windowed) if batch.windowed else [])


def _cloned(batch: Batch) -> Batch:
    return replace(
        batch,
        slot_mapping=batch.slot_mapping.clone(),
        paged=replace(batch.paged, table=batch.paged.table.clone(), blocks=batch.paged.blocks.clone(), ahead=None),
        cos_sin=None if batch.cos_sin is None else batch.cos_sin.clone(),
        state_slots=batch.state_slots and StateSlots(*map(Tensor.clone, batch.state_slots)),
        windowed=batch.windowed and _cloned(batch.windowed),
    )
