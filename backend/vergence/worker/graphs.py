"""CUDA graphs of the decode step, one for each of a few batch sizes."""

from collections.abc import Callable

import torch
from torch import Tensor

from vergence_kernels.torch.paged_attention import Extent

from ..hardware import staged
from ..models.decoder.parts import Batch
from ..runtime.protocol import ScheduledChunk, Setup
from .batching import Layout


def batch_sizes(request_slots: int) -> list[int]:
    return [*(size for size in (1, 2, 4, 8, *range(16, request_slots, 16)) if size < request_slots), request_slots]


class DecodeGraphs:
    def __init__(self, forward: Callable[[Batch], Tensor], setup: Setup, axes: int, device: torch.device) -> None:
        layouts = [Layout(size, size, axes, setup.block_size) for size in batch_sizes(setup.request_slots)]
        tables = setup.request_slots * -(-setup.max_length // setup.block_size)
        self._packed = torch.zeros(layouts[-1].tables_at + tables, dtype=torch.int32, device=device)
        self._graphs: list[tuple[Layout, torch.cuda.CUDAGraph, Tensor]] = []
        pool = torch.cuda.graph_pool_handle()
        for layout in reversed(layouts):  # the smaller ones then fit in the memory of the largest
            batch = layout.unpack(self._packed, self._fill(layout, []), setup.max_length)
            forward(batch)  # compiles what the capture will launch
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                hidden = forward(batch)
            self._graphs.insert(0, (layout, graph, hidden))

    def replay(self, runs: list[ScheduledChunk]) -> Tensor:
        """The hidden states of runs of one token each. They last until the next replay."""
        layout, graph, hidden = next(entry for entry in self._graphs if entry[0].rows >= len(runs))
        self._fill(layout, runs)
        graph.replay()
        return hidden[: len(runs)]

    def _fill(self, layout: Layout, runs: list[ScheduledChunk]) -> list[Extent]:
        packed, extents = layout.pack(runs)
        self._packed[: len(packed)].copy_(staged(packed, self._packed.device), non_blocking=True)
        return extents
