"""The one decoder. It keeps no request state: the batch and the cache are arguments."""

from dataclasses import replace
from functools import partial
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
from .rope import Rotary
from .spec import DecoderSpec, Shard


class Layer(NamedTuple):
    mixer: Mixer
    feed_forward: FeedForward


class Decoder:
    def __init__(
        self, spec: DecoderSpec, part: Shard, weights: Weights, ops: Ops, peers: Collectives, max_length: int
    ) -> None:
        def norm(name: str) -> Norm:
            return Norm(*linear(weights, name), spec.eps, spec.centered_norm, spec.unit_offset)

        self.spec, self.part, self.ops, self.peers = spec, part, ops, peers
        self.embedding = weights.projection("embedding", ops)
        self.head = self.embedding if spec.tied else weights.projection("head", ops)
        self.layers, self.norms = [], []
        for index, (mixer, feed_forward) in enumerate(part.layers):
            own = weights.under(f"{index}.")
            self.layers.append(Layer(mixer.build(own, ops), feed_forward.build(own, ops)))
            self.norms += [norm(f"{index}.mixer_norm"), norm(f"{index}.feed_forward_norm")]
        self.norms.append(last := norm("final_norm"))
        self.dtype, self.device = last.weight.dtype, last.weight.device
        scaled = spec.branch_scale != 1
        self.branch_scale = torch.full((spec.width,), spec.branch_scale, device=self.device) if scaled else None
        self.learned_positions = weights.get("positions.weight")
        self.rotary = Rotary(spec.rope, max_length, self.device) if spec.rope else None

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
        stream = ResidualStream(residual, self.norms, self.ops, self.peers, self.branch_scale)
        for index, (layer, layer_cache) in enumerate(zip(self.layers, cache, strict=True)):
            layer.mixer.forward(stream, batch, layer_cache)
            layer.feed_forward.forward(stream, record and partial(record, f"router.{index}"))
            if record:
                record(f"decoder.{index}", stream.values)
            for first, features in batch.deepstack_features:
                if index < features.shape[1]:
                    stream.add_to_rows(first, features[:, index])
        return stream.normed()

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 `[rows, vocabulary]`, the same on every rank."""
        ours = self.head.logits(hidden)
        if self.spec.logit_scale != 1:
            ours *= self.spec.logit_scale
        if self.peers.ranks == 1:
            return ours
        padded = F.pad(ours[None], (0, self.part.vocabulary_stride - len(self.part.vocabulary)))
        return self.peers.gather(padded).transpose(0, 1).flatten(1)[:, : self.spec.vocabulary]
