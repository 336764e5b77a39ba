"""The one decoder. It keeps no request state: the batch and the cache are arguments."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from vergence_kernels.cpu.kernels import PackedWeight
from vergence_kernels.ops import Ops
from vergence_kernels.torch.paged_attention import PagedBatch

from ..collectives import Collectives
from ..layers import Recorder, stack
from ..loading.weights import Weights
from .spec import DecoderSpec, Shard


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # int32 [rows]
    positions: Tensor  # int32 [axes, rows]; after an image these run behind the cache index
    slot_mapping: Tensor  # int32 [rows]: where each row's key and value go
    paged: PagedBatch
    # A first row, and `[rows, layers, width]` that are added to the stream from there, after each of the first layers.
    deepstack_features: tuple[tuple[int, Tensor], ...] = ()


class Decoder:
    def __init__(
        self,
        spec: DecoderSpec,
        part: Shard,
        weights: Weights,
        ops: Ops,
        peers: Collectives,
        max_length: int,
        panels: Mapping[str, PackedWeight] = {},
    ) -> None:
        self.spec, self.part, self.ops, self.peers = spec, part, ops, peers
        self.embedding = panels["embedding"] if "embedding" in panels else weights["embedding"]
        self.head = panels["head"] if "head" in panels else weights.get("head", self.embedding)
        self.first_norm, self.blocks = stack(weights, spec.layers, spec.eps, spec.centered_norm, panels)
        device = self.first_norm.weight.device
        if spec.branch_scale != 1:
            scale = torch.full((spec.width,), spec.branch_scale, device=device)
            self.blocks = [replace(block, attention_scale=scale, mlp_scale=scale) for block in self.blocks]
        self.learned_positions = weights.get("positions.weight")
        self.rotary = Rotary(spec, max_length, device) if spec.rope_theta else None

    def embed(self, tokens: Tensor) -> Tensor:
        """The residual stream, which stays in float32 whatever the weights' dtype."""
        rows = self._look_up(tokens)
        return rows if self.spec.embedding_scale == 1 else rows * self.spec.embedding_scale

    def _look_up(self, tokens: Tensor) -> Tensor:
        if self.peers.ranks == 1:
            return self._rows(tokens)
        local = tokens - self.part.vocabulary.start
        ours = local.clamp(0, len(self.embedding) - 1)
        # All ranks but one add zeros, so this sum is exact in any order.
        return self.peers.sum(torch.where((local == ours)[:, None], self._rows(ours), 0))

    def _rows(self, tokens: Tensor) -> Tensor:
        table = self.embedding
        return (table.look_up(tokens) if isinstance(table, PackedWeight) else F.embedding(tokens, table)).float()

    def forward(self, residual: Tensor, batch: Batch, cache: list[Tensor], record: Recorder | None = None) -> Tensor:
        """The hidden states after the final norm."""
        if self.learned_positions is not None:
            residual += F.embedding(batch.positions[0], self.learned_positions)
        cos_sin = self.rotary.at(batch.positions) if self.rotary else None
        if record:
            record("positions", batch.positions.T)
            record("embeddings", residual)
        return self._layers(residual, cos_sin, batch, cache, record)

    def _layers(
        self, residual: Tensor, cos_sin: Tensor | None, batch: Batch, cache: list[Tensor], record: Recorder | None
    ) -> Tensor:
        spec, part, ops, peers = self.spec, self.part, self.ops, self.peers
        heads = len(part.heads)
        x = ops.add_norm(residual, self.first_norm)
        for index, (block, layer_cache) in enumerate(zip(self.blocks, cache, strict=True)):
            qkv = ops.linear(x, *block.qkv).unflatten(1, (-1, spec.head_size))
            ops.rotate_and_cache(qkv, heads, cos_sin, layer_cache, batch.slot_mapping, block.head_norm)
            x = ops.paged_attention(qkv, heads, layer_cache, batch.paged, part.grouping).flatten(1)
            branch = peers.combine(ops.k_splits(x, block.attention_out.weight, part.attention_bounds))
            x = ops.add_norm(residual, block.mlp_norm, branch, block.attention_out.bias, block.attention_scale)

            x = ops.linear(x, *block.mlp_in, spec.activation, spec.gated)
            branch = peers.combine(ops.k_splits(x, block.mlp_out.weight, part.mlp_bounds))
            x = ops.add_norm(residual, block.next_norm, branch, block.mlp_out.bias, block.mlp_scale)
            if record:
                record(f"decoder.{index}", residual)
            for first, deepstack_features in batch.deepstack_features:
                if index < deepstack_features.shape[1]:
                    rows = slice(first, first + len(deepstack_features))
                    ops.add_norm(residual[rows].add_(deepstack_features[:, index]), block.next_norm, out=x[rows])
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 `[rows, vocabulary]`, the same on every rank."""
        ours = self.ops.k_splits(hidden, self.head, (0, self.spec.width)).float()
        if self.spec.logit_scale != 1:
            ours *= self.spec.logit_scale
        if self.peers.ranks == 1:
            return ours[0]
        padded = F.pad(ours, (0, self.part.vocabulary_stride - len(self.head)))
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
