"""Gemma 4's per-layer inputs: a token brings a short vector for each layer, which a third part of that layer reads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vergence_kernels.ops import Ops
from vergence_kernels.torch.activation import Activation
from vergence_kernels.torch.norm import Norm

from ..linear import Matrix
from ..loading.source import Source
from ..loading.weights import Table, Weights, whole
from .names import LayerTables
from .parts import StepSize
from .residual import ResidualStream

_FLOAT32_COPIES = 5  # of all the vectors, while they are made


@dataclass(frozen=True)
class PerLayerInputsSpec:
    """Ranks share the table of vectors as they do the embedding. The matrices are small, so each holds them whole."""

    layers: int
    width: int  # of the residual stream
    size: int  # of one vector
    activation: Activation
    placeholders: tuple[int, ...] = ()  # tokens that stand for media, and look up the row of `padding` instead
    padding: int = 0

    def table(self, body: str, vocabulary: int, rows: range) -> Table:
        columns = self.layers * self.size
        projection = Source(f"{body}per_layer_model_projection.weight", (columns, self.width))
        return {
            "per_layer.table.weight": [Source(f"{body}embed_tokens_per_layer.weight", (vocabulary, columns), rows)],
            "per_layer.projection.weight": Matrix([projection]),
            **whole("per_layer.norm", f"{body}per_layer_projection_norm", (self.size,), bias=False),
        }

    def layer_table(self, layer: LayerTables) -> Table:
        def matrix(name: str, *shape: int) -> Matrix:
            return Matrix([Source(f"{layer.stored(name)}.weight", shape)])

        return {
            "per_layer_in.weight": matrix("per_layer_input_gate", self.size, self.width),
            "per_layer_out.weight": matrix("per_layer_projection", self.width, self.size),
            **layer.norm("per_layer_branch_norm", "post_per_layer_input_norm", self.width),
        }

    def working_bytes(self, step: StepSize) -> int:
        return step.tokens * self.layers * self.size * 4 * _FLOAT32_COPIES

    def flop(self, tokens: int) -> int:
        return 6 * tokens * self.layers * self.size * self.width


class PerLayerInputs:
    def __init__(self, spec: PerLayerInputsSpec, weights: Weights, ops: Ops, eps: float) -> None:
        self.spec, self.ops = spec, ops
        self.table, self.projection = (weights.projection(f"per_layer.{name}", ops) for name in ("table", "projection"))
        self.norm = Norm(weights["per_layer.norm.weight"], None, eps, False)
        self.parts = [
            tuple(weights.projection(f"{index}.per_layer_{name}", ops) for name in ("in", "out"))
            for index in range(spec.layers)
        ]

    def rows_for(self, tokens: Tensor) -> Tensor:
        """Which rows of `table` these tokens look up."""
        for placeholder in self.spec.placeholders:
            tokens = torch.where(tokens == placeholder, self.spec.padding, tokens)
        return tokens

    def vectors(self, looked_up: Tensor, embeddings: Tensor) -> Tensor:
        """`[layers, rows, size]`, from the table's rows and the decoder's input."""
        spec, dtype = self.spec, self.norm.weight.dtype
        projected = self.projection(embeddings.to(dtype)).float().mul_(spec.width**-0.5)
        normed = self.ops.add_norm(projected.view(-1, spec.size), self.norm)
        both = looked_up.mul_(spec.size**0.5).add_(normed.view(looked_up.shape)).mul_(0.5**0.5)
        return both.unflatten(1, (spec.layers, spec.size)).transpose(0, 1)

    def forward(self, stream: ResidualStream, layer: int, vectors: Tensor) -> None:
        """The stream opens the gate as it is, with no norm."""
        into, out_of = self.parts[layer]
        if fused := stream.one_row(into):
            branch = fused.project(
                fused.project(stream.values, into.weight, None, self.spec.activation) * vectors, out_of.weight
            )
        else:
            dtype = self.norm.weight.dtype
            branch = out_of((into(stream.values.to(dtype), self.spec.activation) * vectors).to(dtype))
        stream.add_whole(branch[None])
