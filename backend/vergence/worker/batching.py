"""Packs a step's arrays into one, so that a step costs one copy to the device."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from vergence_kernels.torch.delta_net import StateSlots
from vergence_kernels.torch.paged_attention import Extent, PagedBatch

from ..models.decoder.parts import Batch
from ..runtime.protocol import ScheduledBatch, Setup


def token_by_token(batch: ScheduledBatch) -> ScheduledBatch:
    """The same work as sequences of one token each.

    Attention caches all its keys before any is read, and recurrent state follows the rows' state slots.
    """
    if len(batch.extents) == len(batch.tokens):
        return batch
    extents, rows = batch.extents.repeat(batch.extents[:, 1], axis=0), np.arange(len(batch.tokens))
    first_rows, queries, lengths, _ = extents.T
    lengths += rows - first_rows + 1 - queries
    first_rows[:], queries[:] = rows, 1
    return replace(batch, extents=extents)


@dataclass(frozen=True)
class Layout:
    """Tokens, KV slots, any state slots, positions, extents, then the block tables.

    Rows and sequences past the real ones are padding, whose slots are -1.
    """

    rows: int
    sequences: int
    axes: int
    block_size: int
    recurrent: bool

    @classmethod
    def of(cls, rows: int, sequences: int, axes: int, setup: Setup) -> Self:
        return cls(rows, sequences, axes, setup.block_size, setup.state_slots > 0)

    @property
    def positions_at(self) -> int:
        return 4 if self.recurrent else 2

    @property
    def stride(self) -> int:
        return -(-self.rows // 4) * 4  # Triton compiles anew for a pointer that is not 16-byte aligned

    @property
    def tables_at(self) -> int:
        return (self.positions_at + self.axes) * self.stride + 4 * self.sequences

    def pack(self, batch: ScheduledBatch | None) -> np.ndarray:
        packed = np.zeros(self.tables_at + (len(batch.blocks) if batch else 0), np.int32)
        by_row = packed[: (self.positions_at + self.axes) * self.stride].reshape(-1, self.stride)
        extents = packed[by_row.size : self.tables_at].reshape(-1, 4)
        by_row[1 : self.positions_at] = -1
        if self.rows == self.sequences:  # a decode step, whose padding reads one token from any block
            extents[:, 0], extents[:, 1:3] = np.arange(self.rows), 1
        if batch:
            rows = len(batch.tokens)
            by_row[0, :rows], by_row[1, :rows] = batch.tokens, batch.slot_mapping
            by_row[self.positions_at :, :rows] = batch.positions
            if batch.state_slots is not None:
                by_row[2:4, :rows] = batch.state_slots
            extents[: len(batch.extents)], packed[self.tables_at :] = batch.extents, batch.blocks
        return packed

    def unpack(self, packed: Tensor, extents: list[Extent], max_length: int) -> Batch:
        """In a graph, `extents` and `max_length` are only bounds: the kernels read the real ones on the device."""
        by_row = packed[: (self.positions_at + self.axes) * self.stride].view(-1, self.stride)[:, : self.rows]
        table = packed[self.tables_at - 4 * self.sequences : self.tables_at].view(-1, 4)
        decodes = sum(extent.queries == 1 for extent in extents)
        paged = PagedBatch(extents, table, packed[self.tables_at :], self.block_size, decodes, max_length)
        state_slots = StateSlots(by_row[2], by_row[3]) if self.recurrent else None
        return Batch(by_row[0], by_row[self.positions_at :], by_row[1], paged, state_slots)
