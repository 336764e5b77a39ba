"""The decoder for one rank on the CPU's C kernels, where Python between the kernels would slow a decode step."""

from dataclasses import dataclass, replace

from torch import Tensor

from vergence_kernels.cpu.graph import CpuGraph

from ..layers import Recorder
from .model import Batch, Decoder

_MOST_ROWS = 4  # a tape keeps the outputs of every layer, and with more rows Python's share is small


@dataclass(frozen=True)
class _Recorded:
    key: object
    tape: CpuGraph
    inputs: list[Tensor]
    hidden: Tensor


class CpuGraphDecoder(Decoder):
    """Replays the last step's layers while the shapes stay the same. Every matrix must be in panels."""

    _last: _Recorded | None = None

    def _layers(
        self, residual: Tensor, cos_sin: Tensor | None, batch: Batch, cache: list[Tensor], record: Recorder | None
    ) -> Tensor:
        paged, last, self._last = batch.paged, self._last, None
        if record or batch.deepstack_features or paged.decodes != len(residual) or len(residual) > _MOST_ROWS:
            return super()._layers(residual, cos_sin, batch, cache, record)
        inputs = [residual, batch.slot_mapping, paged.table, paged.blocks, *([] if cos_sin is None else [cos_sin])]
        key = len(residual), len(paged.blocks), cache[0].shape, [layer.data_ptr() for layer in cache]
        if last and last.key == key:
            for old, new in zip(last.inputs, inputs, strict=True):
                old.copy_(new)
            last.tape.replay()
        else:
            del last
            inputs, tape = [tensor.clone() for tensor in inputs], CpuGraph()
            residual, slot_mapping, table, blocks = inputs[:4]
            batch = replace(batch, slot_mapping=slot_mapping, paged=replace(paged, table=table, blocks=blocks))
            with tape.recording():
                hidden = super()._layers(residual, None if cos_sin is None else inputs[4], batch, cache, None)
            last = _Recorded(key, tape, inputs, hidden)
        self._last = last
        return last.hidden.clone()
