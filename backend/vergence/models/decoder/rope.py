"""Rotary positions: their settings, the ways to stretch them over a longer context, and the table of angles."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LinearScaling:
    """Slows every frequency by `factor`. The other kinds spare the fast ones, which tell near tokens apart."""

    factor: float

    def spared(self, frequencies: Tensor, theta: float) -> Tensor:
        """For each frequency, the share of it that is left as it was."""
        return torch.zeros_like(frequencies)


@dataclass(frozen=True)
class Llama3Scaling(LinearScaling):
    trained_context: int
    turns: tuple[float, float]  # within that context: with fewer a frequency is slowed in full, with more not at all

    def spared(self, frequencies: Tensor, theta: float) -> Tensor:
        few, many = self.turns
        return ((self.trained_context * frequencies / math.tau - few) / (many - few)).clamp(0, 1)


@dataclass(frozen=True)
class YarnScaling(Llama3Scaling):
    """Its ramp is straight in the frequency's index, not in its turns."""

    truncate: bool  # the ramp starts and ends at whole indices

    def spared(self, frequencies: Tensor, theta: float) -> Tensor:
        count = len(frequencies)
        last, first = (count * math.log(self.trained_context / (math.tau * turns), theta) for turns in self.turns)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * count - 1)
        return 1 - ((torch.arange(count) - first) / (last - first or 0.001)).clamp(0, 1)


@dataclass(frozen=True)
class RopeSpec:
    size: int  # how many of a head's values turn, from its first
    theta: float
    sections: tuple[int, ...] = ()  # M-RoPE: how many frequencies follow each axis
    interleaved: bool = False  # the axes take turns, instead of each having one stretch of frequencies
    scaling: LinearScaling | None = None
    amplitude: float = 1.0  # of the cosines and sines; YaRN's "attention factor"
    turning: int | None = None  # Gemma 4's "proportional" kind: all but the first so many frequencies are 0

    def frequencies(self) -> Tensor:
        plain = 1.0 / self.theta ** (torch.arange(0, self.size, 2).float() / self.size)
        if self.turning is not None:
            plain[self.turning :] = 0
        if self.scaling is None:
            return plain
        spared = self.scaling.spared(plain, self.theta)
        return (1 - spared) * plain / self.scaling.factor + spared * plain


class Rotary:
    """A table of cosines and sines by position. With M-RoPE, each frequency reads the position on its own axis."""

    def __init__(self, spec: RopeSpec, max_length: int, device: torch.device) -> None:
        angles = torch.outer(torch.arange(max_length, device=device).float(), spec.frequencies().to(device))
        self.table = torch.cat((angles.cos(), angles.sin()), dim=1).mul_(spec.amplitude)
        sections = torch.tensor(spec.sections or (spec.size // 2,))
        if spec.sections and spec.interleaved:  # the first axis takes whatever the others have no more use for
            turn, lap = torch.arange(spec.size // 2) % 3, torch.arange(spec.size // 2) // 3
            axes = torch.where(lap < sections[turn], turn, 0)
        else:
            axes = torch.repeat_interleave(sections)
        self.axis_of_column = axes.repeat(2).to(device)

    def at(self, positions: Tensor) -> Tensor:
        return self.table.gather(0, positions.T.index_select(1, self.axis_of_column).long())
