"""VITA's audio encoder: filter-bank frames in, one row for each audio token out.

Two convolutions take four frames to one, a transformer follows, and an adapter takes two of its rows to one token.
The convolutions run as matrix products, so that they keep the dtype's precision and need no plan for each length.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vergence_kernels.ops import Ops
from vergence_kernels.torch.activation import activate
from vergence_kernels.torch.norm import Norm
from vergence_kernels.torch.packed_attention import Packing

from ...transfers import upload
from ..layers import Recorder, linear, stack
from ..loading.weights import Source, Table, Weights, whole
from .fbank import FilterBank
from .protocol import Encoding
from .slices import attend, finish

_CHUNK = 64  # rows that the convolutions make at a time: each needs some 250 times its own size on the way
_EPS, _ADAPTER_EPS = 1e-5, 1e-3
_POSITION_BASE = 10_000.0


@dataclass(frozen=True)
class AudioSpec:
    bank: FilterBank
    dither: float  # the model's own amount
    layers: int
    width: int
    heads: int
    mlp_width: int
    positions: int  # the most rows that the transformer takes
    adapter_kernel: int
    out_width: int

    @property
    def most_seconds(self) -> float:
        return 4 * self.positions * self.bank.hop / self.bank.rate

    @property
    def least_seconds(self) -> float:
        return (self.bank.window + 6 * self.bank.hop) / self.bank.rate

    @property
    def most_tokens(self) -> int:
        return self.tokens(self.bank.frames(4 * self.positions * self.bank.hop))

    def tokens(self, frames: int) -> int:
        return (_quartered(frames) + 1) // 2

    def working_bytes(self, item_size: int) -> int:
        """A bound on what `AudioEncoder.encode` allocates for the longest clip."""
        convolutions = (4 * _CHUNK + 2) * self.bank.bins * self.width * item_size * 3 // 2
        per_row = (12 * item_size + 24) * self.width + item_size * (self.mlp_width + self.out_width)
        return convolutions + self.positions * (per_row + 48 * self.bank.bins)

    def paused_bytes(self, item_size: int, in_attention: bool) -> int:
        """What it holds between two slices: the features, the stream, the positions and a block's activations."""
        return self.positions * ((6 + (10 if in_attention else 2) * item_size) * self.width + 32 * self.bank.bins)


def audio_table(spec: AudioSpec) -> Table:
    width, bins = spec.width, spec.bank.bins
    encoder, adapter = "model.audio_encoder.encoder.", "model.audio_encoder.adpter."  # sic
    table: Table = {name: [Source(f"{encoder}global_cmvn.{name}", (bins,))] for name in ("mean", "istd")}
    for ours, (theirs, shape) in {
        "first": (f"{encoder}enc.0.core.conv.0", (width, 1, 3, 3)),
        "second": (f"{encoder}enc.0.core.conv.2", (width, width, 3, 3)),
        "join": (f"{encoder}enc.0.core.out.0", (width, width * _quartered(bins))),
        "embed": (f"{encoder}enc.1.embed.0", (width, width)),
        "embed_norm": (f"{encoder}enc.1.embed.1", (width,)),
        "final_norm": (f"{encoder}enc.1.after_norm", (width,)),
        "adapter": (f"{adapter}conv1d2", (2 * width, width, spec.adapter_kernel)),
        "adapter_norm": (f"{adapter}bn2", (2 * width,)),
        "project": (f"{adapter}project", (spec.out_width, 2 * width)),
    }.items():
        table |= whole(ours, theirs, shape, bias=True)
    for index in range(spec.layers):
        block = f"{encoder}enc.1.encoders.{index}."
        for kind, size in {"weight": (width, width), "bias": (width,)}.items():
            table[f"{index}.qkv.{kind}"] = [Source(f"{block}self_attn.linear_{x}.{kind}", size) for x in "qkv"]
        per_head = (spec.heads, width // spec.heads)
        table[f"{index}.query_biases"] = [Source(f"{block}self_attn.pos_bias_{x}", per_head) for x in "uv"]
        table |= whole(f"{index}.positions", f"{block}self_attn.linear_pos", (width, width), bias=False)
        for ours, (theirs, shape) in {
            "attention_norm": ("norm1", (width,)),
            "attention_out": ("self_attn.linear_out", (width, width)),
            "mlp_norm": ("norm2", (width,)),
            "mlp_in": ("feed_forward.w_1", (spec.mlp_width, width)),
            "mlp_out": ("feed_forward.w_2", (width, spec.mlp_width)),
        }.items():
            table |= whole(f"{index}.{ours}", block + theirs, shape, bias=True)
    return table


class Clip(Protocol):
    @property
    def features(self) -> np.ndarray: ...


class AudioEncoder:
    packs = False

    def __init__(self, spec: AudioSpec, weights: Weights, ops: Ops) -> None:
        self.spec, self.weights, self.ops = spec, weights, ops
        self.first_norm, self.blocks = stack(weights, spec.layers, _EPS, True, ops)
        self.device, self.dtype = self.first_norm.weight.device, self.first_norm.weight.dtype
        exponents = torch.arange(0, spec.width, 2).float() * -(math.log(_POSITION_BASE) / spec.width)
        self.frequencies = exponents.exp().to(self.device)

    def encode_items(self, items: Sequence[Clip], records: Sequence[Recorder | None]) -> Encoding:
        (clip,), (record,) = items, records
        return self.encode(upload(clip.features, self.device), record)

    def warm_up(self) -> None:
        finish(self.encode(torch.zeros(64, self.spec.bank.bins)))

    def capture(self, most_tokens: int) -> None:
        """None: a clip is encoded once, while its speaker would not notice a few milliseconds."""

    def encode(self, features: Tensor, record: Recorder | None = None) -> Encoding:
        """`features` are one clip's, float32 `[frames, bins]`. Every row attends to the whole clip."""
        ops, stages = self.ops, len(self.blocks) + 1  # the convolutions count as a block
        if record:
            record("audio_features", features)
        residual = yield from self._embed(features.to(self.device), 1 / stages)
        packing = Packing.of([len(residual)], self.device)
        angles = torch.arange(len(residual), device=self.device)[:, None] * self.frequencies
        sinusoids = torch.stack((angles.sin(), angles.cos()), dim=2).flatten(1).to(self.dtype)

        x = ops.add_norm(residual, self.first_norm)
        for index, block in enumerate(self.blocks):
            x = yield from attend(ops, self._widened(index, block.qkv.bulk(x), sinusoids), packing, index + 1, stages)
            x = x[:, :, : x.shape[2] // 2].reshape(len(x), -1)
            x = ops.add_norm(residual, block.mlp_norm, block.attention_out.bulk(x)[None])
            x = block.mlp_out.bulk(block.mlp_in.bulk(x).relu_())
            x = ops.add_norm(residual, block.next_norm, x[None])
            if record:
                record(f"audio.{index}", residual)
            yield (index + 2) / stages

        kernel = self.spec.adapter_kernel
        x = self._linear("adapter", F.pad(x, (0, 0, 0, kernel - 1)).unfold(0, kernel, 2).flatten(1))
        x = ops.add_norm(x, Norm(*linear(self.weights, "adapter_norm"), _ADAPTER_EPS, centered=True))
        return self._linear("project", activate(x, "gelu", position_free=True))

    def _embed(self, features: Tensor, share: float) -> Encoding:
        """The residual stream, in float32. This is `share` of the whole encoding."""
        # Log energies lie near 15, where bfloat16 has steps of 1/16: they are centred before they are rounded.
        x = ((features - self.weights["mean"].float()) * self.weights["istd"].float()).to(self.dtype)[:, :, None]
        chunks = []
        for start in range(0, 4 * _quartered(len(x)), 4 * _CHUNK):
            yield share * start / len(x)
            chunks.append(self._subsample(x[start : start + 4 * _CHUNK + 3]))
        x = self._linear("embed", torch.cat(chunks))
        x = self.ops.add_norm(x, Norm(*linear(self.weights, "embed_norm"), _EPS, centered=True))
        return x.float().relu_() * math.sqrt(self.spec.width)

    def _subsample(self, x: Tensor) -> Tensor:
        """`x` is `[time, frequency, channels]`."""
        for name in ("first", "second"):
            squares = x.unfold(0, 3, 2).unfold(1, 3, 2)
            x = self._linear(name, squares.flatten(2).flatten(0, 1)).relu_().unflatten(0, squares.shape[:2])
        return self._linear("join", x.transpose(1, 2).flatten(1))

    def _widened(self, index: int, qkv: Tensor, sinusoids: Tensor) -> Sequence[Tensor]:
        """The scores (q + u)·k + (q + v)·p, with p at the key's position, are plain scores of heads twice as wide."""
        heads = self.spec.heads
        q, k, v = qkv.unflatten(1, (3, heads, -1)).unbind(1)
        size = q.shape[2]
        biases = self.weights[f"{index}.query_biases"].view(2, heads, size).transpose(0, 1)
        wide = qkv.new_zeros(len(qkv), 3, heads, 2, size)
        wide[:, 0] = (q[:, :, None].float() + biases).mul_(math.sqrt(2))  # attention divides by the wider head's root
        wide[:, 1, :, 0], wide[:, 1, :, 1] = k, self._linear(f"{index}.positions", sinusoids).view_as(k)
        wide[:, 2, :, 0] = v
        return wide.flatten(3).unbind(1)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return self.ops.bulk_linear(x, *linear(self.weights, name))


def _quartered(length: int) -> int:
    """What two unpadded convolutions of size 3 and stride 2 leave."""
    return ((length - 1) // 2 - 1) // 2
