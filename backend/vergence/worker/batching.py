"""Packs a step's arrays into one, so that a step costs one copy to the device."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from vergence_kernels.torch.delta_net import StateSlots
from vergence_kernels.torch.paged_attention import Extent, PagedBatch

from ..models.decoder.parts import Batch
from ..models.decoder.spec import DecoderSpec
from ..runtime.protocol import ScheduledBatch, Setup


def count_decodes(batch: ScheduledBatch) -> int:
    """Sequences of one token, which come first."""
    return int(np.count_nonzero(batch.extents[:, 1] == 1))


def token_by_token(batch: ScheduledBatch) -> ScheduledBatch:
    """The same work as sequences of one token each.

    Attention caches all its keys before any is read, and recurrent state follows the rows' state slots.
    """
    if len(batch.extents) == len(batch.tokens):
        return batch
    windowed = None if batch.window_extents is None else _one_for_each_row(batch.window_extents)
    return replace(batch, extents=_one_for_each_row(batch.extents), window_extents=windowed)


def _one_for_each_row(extents: np.ndarray) -> np.ndarray:
    extents = extents.repeat(extents[:, 1], axis=0)
    (first_rows, queries, lengths, _), rows = extents.T, np.arange(len(extents))
    lengths += rows - first_rows + 1 - queries
    first_rows[:], queries[:] = rows, 1
    return extents


@dataclass(frozen=True)
class Layout:
    """Arrays with a number for each row, then the extents, then the block tables, then block 0 for the padding.

    The arrays are: tokens, KV slots, any state slots, any window's slots, any counts of tokens ahead, and positions.
    Rows and sequences past the real ones are padding, whose slots are -1. Sequences of one token have the first
    `decodes` places among the extents, and the others follow those places.
    """

    rows: int
    sequences: int
    decodes: int
    axes: int
    block_size: int
    recurrent: bool
    windowed: bool
    looks_ahead: bool

    @classmethod
    def of(cls, rows: int, sequences: int, spec: DecoderSpec, setup: Setup, decodes: int = 0) -> Self:
        kinds = spec.delta_net, spec.sliding, spec.two_way_layers
        return cls(rows, sequences, decodes, spec.axes, setup.block_size, *map(bool, kinds))

    @property
    def slots_end(self) -> int:
        return 2 + 2 * self.recurrent + self.windowed

    @property
    def positions_at(self) -> int:
        return self.slots_end + self.looks_ahead

    @property
    def stride(self) -> int:
        return -(-self.rows // 4) * 4  # Triton compiles anew for a pointer that is not 16-byte aligned

    @property
    def extents_at(self) -> int:
        return (self.positions_at + self.axes) * self.stride

    @property
    def tables_at(self) -> int:
        return self.extents_at + 4 * self.sequences * (1 + self.windowed)

    def pack(self, batch: ScheduledBatch | None) -> np.ndarray:
        blocks = len(batch.blocks) if batch else 0
        packed = np.zeros(self.tables_at + blocks + 1, np.int32)
        by_row = packed[: self.extents_at].reshape(-1, self.stride)
        extents = packed[by_row.size : self.tables_at].reshape(-1, self.sequences, 4)
        by_row[1 : self.slots_end] = -1
        if self.decodes == self.sequences:  # a decode step, whose padding reads one token of block 0
            extents[..., 0], extents[..., 1:3], extents[..., 3] = np.arange(self.rows), 1, blocks
        if batch:
            rows = len(batch.tokens)
            by_row[0, :rows], by_row[1, :rows] = batch.tokens, batch.slot_mapping
            by_row[self.positions_at :, :rows] = batch.positions
            packed[self.tables_at : -1] = batch.blocks
            single = min(self.decodes, count_decodes(batch))
            for table, own in zip(extents, (batch.extents, batch.window_extents), strict=False):
                own = batch.extents if own is None else own
                table[:single], table[self.decodes :][: len(own) - single] = own[:single], own[single:]
            if batch.state_slots is not None:
                by_row[2:4, :rows] = batch.state_slots
            if batch.window_slots is not None:
                by_row[self.slots_end - 1, :rows] = batch.window_slots
            for splice in batch.splices if self.looks_ahead else ():
                by_row[self.slots_end, splice.row : splice.row + splice.count] = np.arange(splice.count)[::-1]
        return packed

    def unpack(self, packed: Tensor, extents: list[Extent], max_length: int) -> Batch:
        """In a graph, `extents` and `max_length` are only bounds: the kernels read the real ones on the device."""
        by_row = packed[: self.extents_at].view(-1, self.stride)[:, : self.rows]
        tables = packed[self.extents_at : self.tables_at].view(-1, self.sequences, 4)
        decodes = sum(extent.queries == 1 for extent in extents)
        ahead = by_row[self.slots_end] if self.looks_ahead else None
        paged = PagedBatch(extents, tables[0], packed[self.tables_at :], self.block_size, decodes, max_length, ahead)
        state_slots = StateSlots(by_row[2], by_row[3]) if self.recurrent else None
        batch = Batch(by_row[0], by_row[self.positions_at :], by_row[1], paged, state_slots)
        if not self.windowed:
            return batch
        windowed = replace(batch, slot_mapping=by_row[self.slots_end - 1], paged=replace(paged, table=tables[1]))
        return replace(batch, windowed=windowed)

    def exactly(self, scheduled: ScheduledBatch, packed: Tensor) -> Batch:
        """For a step without padding, whose kernels may also read the extents on the host."""
        batch = self.unpack(packed, _listed(scheduled.extents), int(scheduled.extents[:, 2].max()))
        if not batch.windowed or scheduled.window_extents is None:
            return batch
        paged = replace(batch.windowed.paged, extents=_listed(scheduled.window_extents))
        return replace(batch, windowed=replace(batch.windowed, paged=paged))


def _listed(extents: np.ndarray) -> list[Extent]:
    return list(map(Extent._make, extents.tolist()))
