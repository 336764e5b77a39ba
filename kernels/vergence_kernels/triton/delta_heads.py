"""What the two forms of the gated delta net share: where a head's numbers lie, and its gates."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..torch import delta_net
from ..torch.delta_net import DeltaShape
from .launch import overlapped, power_of_two

CONTINUED, LENGTH_EPS = tl.constexpr(delta_net.CONTINUED), tl.constexpr(delta_net.LENGTH_EPS)


def head_settings(shape: DeltaShape, states: Tensor) -> dict[str, Any]:
    """The constants from which each kernel takes those that it names."""
    return {
        "KEY_HEADS": shape.key_heads,
        "HEADS": shape.value_heads,
        "GROUP": shape.grouping.size,
        "GROUP_OFFSET": shape.grouping.offset,
        "KEY_SIZE": shape.key_size,
        "VALUE_SIZE": shape.value_size,
        "KEY_BLOCK": power_of_two(shape.key_size),
        "VALUE_BLOCK": power_of_two(shape.value_size),
        "TAPS": shape.taps,
        "CHANNELS": sum(shape.columns[:3]),  # that are convolved. The gates follow them
        "WIDTH": sum(shape.columns),
        "HEAD_STATE": shape.state[1],
        "SLOT_STRIDE": states.stride(0),
        "CHUNK": delta_net.CHUNK,
    }


def launch(kernel: Any, grid: tuple[int, ...], settings: dict[str, Any], *arguments: Any, **options: Any) -> None:
    constants = {name: settings[name] for name in kernel.arg_names if name in settings}
    kernel[grid](*arguments, **constants | options, **overlapped(arguments[0].device))


@triton.jit
def first_channels(
    head: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_OFFSET: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Of a value head's query, key and value."""
    key_head = (head + GROUP_OFFSET) // GROUP
    return key_head * KEY_SIZE, (KEY_HEADS + key_head) * KEY_SIZE, 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE


@triton.jit
def decay_and_strength(
    row: tl.tensor,
    real: tl.tensor,
    head: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The logarithm of the decay, and the write strength, from where a `row` of the projection starts."""
    strength = tl.sigmoid(tl.load(row + (WIDTH - 2 * HEADS) + head, real, 0.0).to(tl.float32))
    step = tl.load(row + (WIDTH - HEADS) + head, real, 0.0).to(tl.float32) + dt_bias.to(tl.float32)
    small = tl.exp(-tl.abs(step))
    rounded = 1 + small
    softplus = tl.maximum(step, 0.0) + (tl.log(rounded) + (small - (rounded - 1)) / rounded)  # with log1p's accuracy
    return -tl.exp(a_log.to(tl.float32)) * softplus, strength
