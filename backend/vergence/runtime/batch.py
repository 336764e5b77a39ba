"""Lays the scheduler's choice out as arrays, with as little Python as possible for each decoding request."""

from dataclasses import replace
from itertools import accumulate, compress, repeat
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from vergence_kernels import sample_params

from .protocol import ScheduledBatch, Splice
from .request import Request


class ScheduledChunk(NamedTuple):
    """One request's share of a step."""

    request: Request
    start: int  # tokens already in the cache
    tokens: int
    samples: bool  # false while the prompt is unfinished
    splices: tuple[Splice, ...] = ()  # their rows count from the chunk's first


def decode_chunks(requests: list[Request]) -> list[ScheduledChunk]:
    """One token each. `tuple.__new__` takes half the time of the class's own constructor."""
    fields = [(request, request.scheduled, 1, True, ()) for request in requests]
    return list(map(tuple.__new__, repeat(ScheduledChunk), fields))


def lay_out(chunks: list[ScheduledChunk], decodes: int, block_size: int) -> tuple[ScheduledBatch, list[Request]]:
    """The first `decodes` chunks are one token of a reply each. Also returns the requests that need a mask."""
    # Not `zip(*chunks)`, whose iterator for each chunk would set off the garbage collector.
    requests, starts, counts, samples = (list(map(itemgetter(field), chunks)) for field in range(4))
    tables = [request.blocks for request in requests]
    extents = np.empty((len(chunks), 4), np.int32)
    first_rows, queries, lengths, first_blocks = extents.T
    queries[:], lengths[:], first_blocks[:] = counts, starts, list(map(len, tables))
    lengths += queries
    first_rows[:] = queries.cumsum() - queries
    first_blocks[:] = first_blocks.cumsum() - first_blocks
    blocks, rows = np.frombuffer(b"".join(tables), np.int32), sum(counts)

    index = _index_in_sequence(extents)
    positions = np.empty((len(requests[0].prompt.positions), rows), np.int32)
    positions[:] = index - np.repeat([request.position_lag for request in requests], queries)
    tokens = np.empty(rows, np.int32)
    tokens[:decodes] = [request.next_input() for request in requests[:decodes]]
    splices, scored_rows, scored_params, drafting = [], [], b"", []
    for (request, start, count, _, own), row in zip(chunks[decodes:], first_rows[decodes:].tolist(), strict=True):
        if request.draft:
            tokens[row : row + count] = request.tokens[start:] + request.draft.tokens
            drafting.append(request)
            continue
        tokens[row : row + count] = request.tokens[start : start + count]
        in_prompt = request.prompt.positions[:, start : start + count]
        positions[:, row : row + in_prompt.shape[1]] = in_prompt
        splices += [replace(splice, row=row + splice.row) for splice in own]
        if request.scores:
            places = request.scores.places(start, count)
            scored_rows += [row + place - 1 - start for place in places]
            scored_params += request.scores.sample_rows(
                request.request_slot or 0, [request.tokens[at] for at in places]
            )

    sampling = list(compress(requests, samples))
    masked = [request for request in sampling if request.needs_masks]
    setups = [request.set_up_slot() for request in sampling if not request.slot_is_set_up]
    if drafting:  # then there are no prompts, and every row is sampled
        sampled_rows = np.arange(rows, dtype=np.int32)
        first_masks = accumulate((chunk.tokens for chunk in chunks if chunk.request.needs_masks), initial=0)
        mask_rows, sample_rows = dict(zip(masked, first_masks, strict=False)), Request.sample_rows
    else:
        sampled_rows = (first_rows + queries - 1)[samples]
        mask_rows, sample_rows = {request: row for row, request in enumerate(masked)}, Request.sample_row
    params = b"".join([sample_rows(request, mask_rows.get(request, sample_params.NONE)) for request in sampling])
    batch = ScheduledBatch(
        tokens=tokens,
        positions=positions,
        slot_mapping=slot_mapping(extents, blocks, block_size, index),
        extents=extents,
        blocks=blocks,
        splices=splices,
        sampled_rows=sampled_rows,
        sample_params=sample_params.as_array(params),
        slot_setups=[setup for setup in setups if setup],
        kept_logits=[place for place, request in enumerate(sampling) if request.probe],
        recorded=[place for place, request in enumerate(requests) if request.probe and request.probe.record],
        scored_rows=np.array(scored_rows, np.int32) if scored_rows else None,
        scored_params=sample_params.as_array(scored_params) if scored_rows else None,
        slot_forks=[fork for request in drafting if (fork := request.fork_slot())],
    )
    return batch, masked


def slot_mapping(extents: np.ndarray, blocks: np.ndarray, size: int, index: np.ndarray | None = None) -> np.ndarray:
    index = _index_in_sequence(extents) if index is None else index
    return blocks[extents[:, 3].repeat(extents[:, 1]) + index // size] * size + index % size


def _index_in_sequence(extents: np.ndarray) -> np.ndarray:
    first_rows, queries, lengths, _ = extents.T
    offsets = (lengths - queries - first_rows).repeat(queries)
    return np.arange(len(offsets), dtype=np.int32) + offsets
