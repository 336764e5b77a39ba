"""The one decoder. It keeps no request state: the batch and the cache are arguments."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vergence_kernels.ops import Ops
from vergence_kernels.torch.norm import Norm

from ..collectives import Collectives
from ..layers import Recorder, linear
from ..loading.weights import Weights
from .parts import Batch, FeedForward, Mixer
from .residual import ResidualStream
from .spec import DecoderSpec, Shard


class Layer(NamedTuple):
    mixer: Mixer
    feed_forward_norm: Norm
    feed_forward: FeedForward
    next_norm: Norm  # the next layer's first, or the final one


class Decoder:
    def __init__(
        self, spec: DecoderSpec, part: Shard, weights: Weights, ops: Ops, peers: Collectives, max_length: int
    ) -> None:
        def norm(name: str) -> Norm:
            return Norm(*linear(weights, name), spec.eps, spec.centered_norm)

        self.spec, self.part, self.ops, self.peers = spec, part, ops, peers
        self.embedding = weights.projection("embedding", ops)
        self.head = self.embedding if spec.tied else weights.projection("head", ops)
        self.first_norm = norm("0.mixer_norm")
        self.dtype, self.device = self.first_norm.weight.dtype, self.first_norm.weight.device
        self.layers = []
        for index, (mixer, feed_forward) in enumerate(part.layers):
            own, following = weights.under(f"{index}."), f"{index + 1}.mixer_norm"
            norms = norm(f"{index}.feed_forward_norm"), norm(following if index + 1 < spec.layers else "final_norm")
            self.layers.append(Layer(mixer.build(own, ops), norms[0], feed_forward.build(own, ops), norms[1]))
        scaled = spec.branch_scale != 1
        self.branch_scale = torch.full((spec.width,), spec.branch_scale, device=self.device) if scaled else None
        self.learned_positions = weights.get("positions.weight")
        self.rotary = Rotary(spec, max_length, self.device) if spec.rope_theta else None

    def embed(self, tokens: Tensor) -> Tensor:
        """float32 `[rows, width]`: the start of the residual stream."""
        if self.peers.ranks == 1:
            rows = self.embedding.look_up(tokens).float()
        else:  # all ranks but one add zeros, so this sum is exact in any order
            local = tokens - self.part.vocabulary.start
            ours = local.clamp(0, len(self.part.vocabulary) - 1)
            rows = self.peers.sum(torch.where((local == ours)[:, None], self.embedding.look_up(ours).float(), 0))
        return rows if self.spec.embedding_scale == 1 else rows * self.spec.embedding_scale

    def forward(self, residual: Tensor, batch: Batch, cache: list[Tensor], record: Recorder | None = None) -> Tensor:
        """The hidden states after the final norm."""
        if self.learned_positions is not None:
            residual += F.embedding(batch.positions[0], self.learned_positions)
        if self.rotary:
            batch = replace(batch, cos_sin=self.rotary.at(batch.positions))
        if record:
            record("positions", batch.positions.T)
            record("embeddings", residual)
        return self._layers(residual, batch, cache, record)

    def _layers(self, residual: Tensor, batch: Batch, cache: list[Tensor], record: Recorder | None) -> Tensor:
        stream = ResidualStream(residual, self.first_norm, self.ops, self.peers, self.branch_scale)
        for index, (layer, layer_cache) in enumerate(zip(self.layers, cache, strict=True)):
            stream.add(layer.mixer.forward(stream, batch, layer_cache), layer.feed_forward_norm)
            stream.add(layer.feed_forward.forward(stream), layer.next_norm)
            if record:
                record(f"decoder.{index}", stream.values)
            for first, features in batch.deepstack_features:
                if index < features.shape[1]:
                    stream.add_to_rows(first, features[:, index])
        return stream.normed()

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 `[rows, vocabulary]`, the same on every rank."""
        if direct := self.head.products.logits:
            ours = direct(hidden, self.head.weight)[None]
        else:
            ours = self.head.k_splits(hidden, (0, self.spec.width)).float()
        if self.spec.logit_scale != 1:
            ours *= self.spec.logit_scale
        if self.peers.ranks == 1:
            return ours[0]
        padded = F.pad(ours, (0, self.part.vocabulary_stride - len(self.part.vocabulary)))
        return self.peers.gather(padded).transpose(0, 1).flatten(1)[:, : self.spec.vocabulary]


class Rotary:
    """A table of cosines and sines by position. With M-RoPE, each frequency reads the position on its own axis."""

    def __init__(self, spec: DecoderSpec, max_length: int, device: torch.device) -> None:
        assert spec.rope_theta
        frequencies = 1.0 / spec.rope_theta ** (torch.arange(0, spec.head_size, 2).float() / spec.head_size)
        angles = torch.outer(torch.arange(max_length, device=device).float(), frequencies.to(device))
        self.table = torch.cat((angles.cos(), angles.sin()), dim=1)
        sections = torch.tensor(spec.rope_sections or (spec.head_size // 2,))
        axes = torch.repeat_interleave(sections)
        if spec.rope_interleaved:  # the first axis takes whatever the others have no more use for
            turn, lap = torch.arange(len(axes)) % 3, torch.arange(len(axes)) // 3
            axes = torch.where(lap < sections[turn], turn, 0)
        self.axis_of_column = axes.repeat(2).to(device)

    def at(self, positions: Tensor) -> Tensor:
        return self.table.gather(0, positions.T.index_select(1, self.axis_of_column).long())
