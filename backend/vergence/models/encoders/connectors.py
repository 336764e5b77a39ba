"""From a vision tower's rows to the decoder's."""

import torch
from torch import Tensor

from vergence_kernels.ops import Ops
from vergence_kernels.torch.norm import Norm

from ..layers import Linear, linear
from ..loading.weights import Weights
from .patches import PatchOrder
from .vision_spec import CHUNK, Merger, Resampler

_RESAMPLER_EPS, _RESAMPLER_HEAD_SIZE = 1e-6, 128


class Merging:
    def __init__(self, spec: Merger, weights: Weights, name: str, ops: Ops) -> None:
        self.spec, self.ops = spec, ops
        self.norm = Norm(*linear(weights, f"{name}.norm"), spec.norm_eps, True) if spec.norm_eps else None
        self.layers = [linear(weights, f"{name}.{index}") for index in range(len(spec.widths))]

    def __call__(self, patches: Tensor, orders: list[PatchOrder]) -> Tensor:
        joined = patches.view(-1, patches.shape[1] * self.spec.side**2)
        tokens = torch.cat([self._project(rows) for rows in joined.split(CHUNK // self.spec.side**2)])
        start = 0
        for order in orders:
            if order.tokens is not None:
                rows = tokens[start : (start := start + len(order.tokens))]
                rows[order.tokens] = rows.clone()
        return tokens

    def _project(self, rows: Tensor) -> Tensor:
        if self.spec.input_scale != 1:
            rows = rows * self.spec.input_scale
        if self.norm:
            rows = self.ops.add_norm(rows, self.norm)
        for layer in self.layers[:-1]:
            rows = self.ops.bulk_linear(rows, *layer, "gelu")
        return self.ops.bulk_linear(rows, *self.layers[-1])


class Resampling:
    """Its queries are few, so their scores are a thin matrix and need no flash kernel."""

    def __init__(self, spec: Resampler, weights: Weights, ops: Ops) -> None:
        def norm(name: str) -> Norm:
            return Norm(*linear(weights, f"resampler.{name}"), _RESAMPLER_EPS, True)

        self.ops, self.patch_norm, self.out_norm = ops, norm("patch_norm"), norm("out_norm")
        self.widen, self.attention_out, self.out = (
            linear(weights, f"resampler.{name}") for name in ("widen", "attention_out", "out")
        )
        to_queries, self.to_keys, self.to_values = map(
            Linear, weights["resampler.qkv.weight"].chunk(3), weights["resampler.qkv.bias"].chunk(3)
        )
        queries = ops.add_norm(weights["resampler.queries"], norm("query_norm"))
        if spec.query_positions:
            queries += weights["resampler.query_positions"]
        self.queries = self._heads(queries, to_queries) * _RESAMPLER_HEAD_SIZE**-0.5
        self.frequencies = 10_000.0 ** -(torch.arange(spec.width // 4, device=queries.device) / (spec.width // 4))

    def __call__(self, patches: Tensor, orders: list[PatchOrder]) -> Tensor:
        views = patches.split([order.rows for order in orders])
        x = torch.cat([self._attend(view, order) for view, order in zip(views, orders, strict=True)])
        x = self.ops.add_norm(self.ops.bulk_linear(x, *self.attention_out), self.out_norm)
        return self.ops.bulk_linear(x, *self.out)

    def _attend(self, patches: Tensor, order: PatchOrder) -> Tensor:
        x = self.ops.add_norm(self.ops.bulk_linear(patches, *self.widen), self.patch_norm)
        angles = order.places.flip(1)[:, :, None] * self.frequencies  # the column comes first
        placed = (x + torch.cat((angles.sin(), angles.cos()), dim=2).flatten(1)).to(x.dtype)
        weights = (self.queries @ self._heads(placed, self.to_keys).mT).softmax(-1)
        return (weights @ self._heads(x, self.to_values)).transpose(0, 1).flatten(1).to(x.dtype)

    def _heads(self, x: Tensor, projection: Linear) -> Tensor:
        return self.ops.bulk_linear(x, *projection).float().unflatten(1, (-1, _RESAMPLER_HEAD_SIZE)).transpose(0, 1)
