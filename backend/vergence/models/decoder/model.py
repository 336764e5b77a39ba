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
from ..linear import Projection
from ..loading.weights import Weights
from .parts import Batch, FeedForward, Mixer
from .per_layer_inputs import PerLayerInputs
from .residual import Junction, ResidualStream
from .rope import Rotary
from .spec import DecoderSpec, Shard


class Layer(NamedTuple):
    mixer: Mixer
    feed_forward: FeedForward


class Decoder:
    def __init__(
        self, spec: DecoderSpec, part: Shard, weights: Weights, ops: Ops, peers: Collectives, max_length: int
    ) -> None:
        self.spec, self.part, self.ops, self.peers = spec, part, ops, peers
        self.embedding = weights.projection("embedding", ops)
        self.head = self.embedding if spec.tied else weights.projection("head", ops)
        self.layers = []
        for index, (mixer, feed_forward) in enumerate(part.layers):
            own = weights.under(f"{index}.")
            self.layers.append(Layer(mixer.build(own, ops), feed_forward.build(own, ops)))
        inputs = spec.per_layer_inputs
        self.per_layer_inputs = PerLayerInputs(inputs, weights, ops, spec.eps) if inputs else None
        self.junctions = _junctions(spec, weights)
        self.dtype, self.device = (last := self.junctions[-1].norm.weight).dtype, last.device
        self.embedding_scale = spec.embedding_scale
        if spec.rounds_embedding_scale:
            self.embedding_scale = torch.tensor(spec.embedding_scale).to(self.dtype).item()
        scaled = spec.branch_scale != 1
        self.branch_scale = torch.full((spec.width,), spec.branch_scale, device=self.device) if scaled else None
        self.learned_positions = weights.get("positions.weight")
        self.rotary = Rotary(spec.rope, max_length, self.device) if spec.rope else None
        self.window_rotary = self.rotary
        if spec.sliding and spec.sliding.rope != spec.rope:
            self.window_rotary = Rotary(spec.sliding.rope, max_length, self.device)

    def embed(self, tokens: Tensor) -> Tensor:
        """float32 `[rows, width]`: the start of the residual stream."""
        rows = self._look_up(self.embedding, tokens)
        return rows if self.embedding_scale == 1 else rows * self.embedding_scale

    def forward(self, residual: Tensor, batch: Batch, cache: list[Tensor], record: Recorder | None = None) -> Tensor:
        """The hidden states after the final norm."""
        if self.learned_positions is not None:
            residual += F.embedding(batch.positions[0], self.learned_positions)
        if self.rotary:
            batch = replace(batch, cos_sin=self.rotary.at(batch.positions))
        if self.window_rotary and batch.windowed:
            batch = replace(batch, windowed=replace(batch.windowed, cos_sin=self.window_rotary.at(batch.positions)))
        if record:
            record("positions", batch.positions.T)
            record("embeddings", residual)
        return self._layers(residual, batch, cache, record)

    def _layers(self, residual: Tensor, batch: Batch, cache: list[Tensor], record: Recorder | None) -> Tensor:
        if inputs := self.per_layer_inputs:
            vectors = inputs.vectors(self._look_up(inputs.table, inputs.rows_for(batch.tokens)), residual)
        stream = ResidualStream(residual, self.junctions, self.ops, self.peers, self.branch_scale)
        for index, (layer, layer_cache) in enumerate(zip(self.layers, cache, strict=True)):
            layer.mixer.forward(stream, batch, layer_cache)
            layer.feed_forward.forward(stream, record and partial(record, f"router.{index}"))
            if inputs:
                inputs.forward(stream, index, vectors[index])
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
        if cap := self.spec.logit_cap:
            ours.div_(cap).tanh_().mul_(cap)
        if self.peers.ranks == 1:
            return ours
        padded = F.pad(ours[None], (0, self.part.vocabulary_stride - len(self.part.vocabulary)))
        return self.peers.gather(padded).transpose(0, 1).flatten(1)[:, : self.spec.vocabulary]

    def _look_up(self, table: Projection, tokens: Tensor) -> Tensor:
        if self.peers.ranks == 1:
            return table.look_up(tokens).float()
        local = tokens - self.part.vocabulary.start
        ours = local.clamp(0, len(self.part.vocabulary) - 1)
        # All ranks but one add zeros, so this sum is exact in any order.
        return self.peers.sum(torch.where((local == ours)[:, None], table.look_up(ours).float(), 0))


def _junctions(spec: DecoderSpec, weights: Weights) -> list[Junction]:
    def norm(name: str) -> Norm:
        return Norm(*linear(weights, name), spec.eps, spec.centered_norm, spec.unit_offset)

    def after(index: int, part: str, reading: Norm, scale: Tensor | None = None) -> Junction:
        name = f"{index}.{part}_branch_norm"
        return Junction(reading, norm(name) if f"{name}.weight" in weights else None, scale)

    openings = [norm(f"{index}.mixer_norm") for index in range(spec.layers)] + [norm("final_norm")]
    junctions = [Junction(openings[0])]
    for index, following in enumerate(openings[1:]):
        *earlier, last = ("feed_forward", "per_layer") if spec.per_layer_inputs else ("feed_forward",)
        junctions.append(after(index, "mixer", norm(f"{index}.feed_forward_norm")))
        junctions += [after(index, part, following) for part in earlier]  # the last part reads through no norm
        junctions.append(after(index, last, following, weights.get(f"{index}.scale")))
    return junctions
