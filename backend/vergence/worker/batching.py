"""Packs a step's runs into one int32 array, so that a step costs one copy to the device."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from vergence_kernels.torch.paged_attention import Extent, PagedBatch

from ..models.decoder.parts import Batch
from ..runtime.protocol import LAST_SAMPLED, ScheduledChunk


def token_by_token(run: ScheduledChunk) -> list[ScheduledChunk]:
    """The same work as decoding runs that share one step. A layer caches all its keys before any is read."""
    if len(run.tokens) == 1:
        return [run]
    places = run.positions
    return [
        ScheduledChunk(
            run.request_slot,
            run.start + i,
            [token],
            places + i if isinstance(places, int) else places[:, i : i + 1],
            run.blocks,
            [],
            None,
        )
        for i, token in enumerate(run.tokens)
    ]


@dataclass(frozen=True)
class Layout:
    """Tokens, slots, positions, extents, then the block tables. Rows and sequences past the real ones are padding."""

    rows: int
    sequences: int
    axes: int
    block_size: int

    @property
    def stride(self) -> int:
        return -(-self.rows // 4) * 4  # Triton compiles anew for a pointer that is not 16-byte aligned

    @property
    def tables_at(self) -> int:
        return (2 + self.axes) * self.stride + 4 * self.sequences

    def pack(self, runs: list[ScheduledChunk]) -> tuple[np.ndarray, list[Extent]]:
        """A token `-1 - seat` stands for the one that the seat drew last."""
        head = np.zeros(self.tables_at, np.int32)
        by_row = head[: (2 + self.axes) * self.stride].reshape(-1, self.stride)
        tokens, slot_mapping, positions = by_row[0], by_row[1], by_row[2:]
        slot_mapping[:] = -1
        extents, row, first_block, size = [], 0, 0, self.block_size
        for run in runs:
            count = len(run.tokens)
            if count == 1:  # the hot case, without temporary arrays
                tokens[row] = -1 - run.request_slot if run.tokens[0] == LAST_SAMPLED else run.tokens[0]
                slot_mapping[row] = run.blocks[run.start // size] * size + run.start % size
                positions[:, row : row + 1] = run.positions
            else:
                index = np.arange(run.start, run.start + count)
                tokens[row : row + count] = run.tokens
                slot_mapping[row : row + count] = run.blocks[index // size] * size + index % size
                positions[:, row : row + count] = (
                    run.positions + np.arange(count) if isinstance(run.positions, int) else run.positions
                )
            extents.append(Extent(row, count, run.start + count, first_block))
            row, first_block = row + count, first_block + len(run.blocks)
        extents += [Extent(row + index, 1, 0, 0) for index in range(self.sequences - len(runs))]
        head[by_row.size :] = [number for extent in extents for number in extent]
        return np.concatenate((head, *(run.blocks for run in runs))), extents

    def unpack(self, packed: Tensor, extents: list[Extent], max_length: int) -> Batch:
        by_row = packed[: (2 + self.axes) * self.stride].view(-1, self.stride)[:, : self.rows]
        table = packed[self.tables_at - 4 * self.sequences : self.tables_at].view(-1, 4)
        decodes = sum(extent.queries == 1 for extent in extents)
        paged = PagedBatch(extents, table, packed[self.tables_at :], self.block_size, decodes, max_length)
        return Batch(tokens=by_row[0], positions=by_row[2:], slot_mapping=by_row[1], paged=paged)
