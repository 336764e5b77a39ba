"""The gated delta net, token by token. One program holds a head's matrix in registers and does all of its work.

`delta_chunks.py` has the form for prefills.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..torch.delta_net import DeltaNet, StateSlots
from ..torch.paged_attention import PagedBatch
from .activation import apply_activation
from .delta_chunks import launch_chunks
from .delta_heads import CONTINUED, LENGTH_EPS, decay_and_strength, first_channels, head_settings, launch
from .launch import await_inputs

THREADS = {"num_warps": 8, "maxnreg": 128}  # two programs to a multiprocessor, so that one loads while one computes


@triton.jit
def _vectors(start: tl.tensor, inside: tl.tensor, STEP: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    vectors = ()  # type: tl.tuple
    for index in tl.static_range(COUNT):
        vectors += (tl.load(start + index * STEP, inside, 0.0).to(tl.float32),)
    return vectors


@triton.jit
def _convolve(earlier: tl.tuple, latest: tl.tensor, taps: tl.tuple) -> tuple[tl.tensor, tl.tuple]:
    """The activated result, and the inputs that are `earlier` for the next token."""
    inputs = earlier + (latest.to(tl.float32),)  # noqa: RUF005 (Triton has no starred tuples)
    later = ()  # type: tl.tuple
    total = inputs[0] * taps[0]
    for tap in tl.static_range(1, len(taps)):
        total = tl.fma(inputs[tap], taps[tap], total)
        later += (inputs[tap],)
    return apply_activation(total, "silu"), later


@triton.jit(do_not_specialize=["rows"])
def _recur(
    projected: tl.tensor,
    convolution: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    norm_weight: tl.tensor,
    states: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    rows: int,
    eps: float,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_OFFSET: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_STATE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head, row = tl.program_id(0), tl.program_id(1)
    source = tl.load(sources + row)
    if source == CONTINUED:
        return
    HEAD_CHANNELS: tl.constexpr = 2 * KEY_SIZE + VALUE_SIZE
    in_key, in_value = tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    is_key, is_value = in_key < KEY_SIZE, in_value < VALUE_SIZE
    cell, is_cell = in_key[:, None] * VALUE_SIZE + in_value[None, :], is_key[:, None] & is_value[None, :]
    first_query, first_key, first_value = first_channels(head, KEY_HEADS, GROUP, GROUP_OFFSET, KEY_SIZE, VALUE_SIZE)
    # These have one entry each for the query, the key and the value.
    channels = first_query + in_key, first_key + in_key, first_value + in_value
    kept, inside = (in_key, KEY_SIZE + in_key, 2 * KEY_SIZE + in_value), (is_key, is_key, is_value)
    taps, earlier = (), ()  # type: tl.tuple, tl.tuple

    # An earlier step wrote the state, so it can be read along with the weights.
    states += head * HEAD_STATE
    state = states + source.to(tl.int64) * SLOT_STRIDE
    matrix = tl.load(state + cell, is_cell & (source >= 0), 0.0)
    for part in tl.static_range(3):
        taps += (_vectors(convolution + channels[part] * TAPS, inside[part], 1, TAPS),)
        oldest = state + KEY_SIZE * VALUE_SIZE + kept[part]
        earlier += (_vectors(oldest, inside[part] & (source >= 0), HEAD_CHANNELS, TAPS - 1),)
    rate, bias = tl.load(a_log + head), tl.load(dt_bias + head)
    gains = tl.load(norm_weight + in_value, is_value, 0.0).to(tl.float32)
    going = row < rows
    await_inputs(OVERLAP, RUN_AHEAD=True)

    while going:
        here = projected + row.to(tl.int64) * WIDTH
        latest = ()  # type: tl.tuple
        for part in tl.static_range(3):
            latest += (tl.load(here + channels[part], inside[part], 0.0),)
        gate = tl.load(here + CHANNELS + head * VALUE_SIZE + in_value, is_value, 0.0).to(tl.float32)
        target, next_source = tl.load(targets + row), tl.load(sources + row + 1, row + 1 < rows, 0)
        log_decay, strength = decay_and_strength(here, going, head, rate, bias, HEADS, WIDTH)
        query, queries = _convolve(earlier[0], latest[0], taps[0])
        key, keys = _convolve(earlier[1], latest[1], taps[1])
        value, values = _convolve(earlier[2], latest[2], taps[2])
        earlier = queries, keys, values
        query *= tl.rsqrt((tl.sum(query * query) + LENGTH_EPS) * KEY_SIZE)
        key *= tl.rsqrt(tl.sum(key * key) + LENGTH_EPS)

        matrix *= tl.exp(log_decay)
        change = (value - tl.sum(matrix * key[:, None], 0)) * strength
        matrix = tl.fma(key[:, None], change[None, :], matrix)
        read = tl.sum(matrix * query[:, None], 0)
        read *= tl.rsqrt(tl.sum(read * read) / VALUE_SIZE + eps) * gains * apply_activation(gate, "silu")
        tl.store(out + (row.to(tl.int64) * HEADS + head) * VALUE_SIZE + in_value, read, is_value)
        if target >= 0:
            tl.debug_barrier()  # the target may be the source, which every warp must have read
            saved = states + target.to(tl.int64) * SLOT_STRIDE
            tl.store(saved + cell, matrix, is_cell)
            for part in tl.static_range(3):
                for age in tl.static_range(TAPS - 1):
                    place = KEY_SIZE * VALUE_SIZE + age * HEAD_CHANNELS + kept[part]
                    tl.store(saved + place, earlier[part][age], inside[part])
        row, going = row + 1, next_source == CONTINUED


def delta_net(projected: Tensor, net: DeltaNet, states: Tensor, slots: StateSlots, batch: PagedBatch) -> Tensor:
    if projected.dtype == torch.float32:  # tensor cores would round it
        return recurrent_delta_net(projected, net, states, slots, batch)
    projected, out = projected.contiguous(), projected.new_empty(len(projected), net.shape.columns[2])
    if batch.decodes:
        _launch(projected, net, states, slots, out, batch.decodes)
    if batch.decodes < len(batch.extents):
        launch_chunks(projected, net, states, slots, batch, out)
    return out


def recurrent_delta_net(
    projected: Tensor, net: DeltaNet, states: Tensor, slots: StateSlots, batch: PagedBatch
) -> Tensor:
    """`delta_net` in which a token's bits depend on its context alone."""
    out = projected.new_empty(len(projected), net.shape.columns[2])
    _launch(projected.contiguous(), net, states, slots, out, len(out))
    return out


def _launch(projected: Tensor, net: DeltaNet, states: Tensor, slots: StateSlots, out: Tensor, rows: int) -> None:
    launch(
        _recur,
        (net.shape.value_heads, rows),
        head_settings(net.shape, states),
        *(projected, net.convolution, net.a_log, net.dt_bias, net.norm_weight, states, *slots, out, rows, net.eps),
        enable_fp_fusion=False,  # which product joins a sum must not depend on a rank's head count
        **THREADS,
    )
