"""The decoder for one rank on the CPU's C kernels, where Python between the kernels would slow a decode step."""

from dataclasses import dataclass, replace

from torch import Tensor

from vergence_kernels.cpu.graph import CpuGraph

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
    """Replays the last step's layers while the shapes stay the same. Every matrix must be packed."""

    _last: _Recorded | None = None

    def _layers(self, residual: Tensor, batch: Batch, cache: list[Tensor], record: Recorder | None) -> Tensor:
        paged, last, self._last = batch.paged, self._last, None
        if record or batch.deepstack_features or paged.decodes != len(residual) or len(residual) > _MOST_ROWS:
            return super()._layers(residual, batch, cache, record)
        rotation = [] if batch.cos_sin is None else [batch.cos_sin]
        inputs = [residual, batch.slot_mapping, paged.table, paged.blocks, *rotation]
        key = len(residual), len(paged.blocks), cache[0].shape, [layer.data_ptr() for layer in cache]
        if last and last.key == key:
            for old, new in zip(last.inputs, inputs, strict=True):
                old.copy_(new)
            last.graph.replay()
        else:
            del last
            inputs, graph = [tensor.clone() for tensor in inputs], CpuGraph()
            residual, slot_mapping, table, blocks, *rotation = inputs
            paged = replace(paged, table=table, blocks=blocks)
            batch = replace(batch, slot_mapping=slot_mapping, paged=paged, cos_sin=next(iter(rotation), None))
            with graph.recording():
                hidden = super()._layers(residual, batch, cache, None)
            last = _Recorded(key, graph, inputs, hidden)
        self._last = last
        return last.hidden.clone()
