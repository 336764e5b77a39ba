"""The vision tower that the families share: pixels in, one row for each image token out."""

from collections.abc import Generator
from dataclasses import replace

import torch
from torch import Tensor

from vergence_kernels.ops import Ops
from vergence_kernels.torch.packed_attention import Packing

from ..layers import Recorder, linear, stack
from ..loading.weights import Weights
from .connectors import Merging, Resampling
from .patches import PatchOrder, learned_positions
from .vision_spec import CHUNK, Resampler, VisionSpec

_ROPE_THETA = 10_000.0
_ALIGNMENT = 8  # cuBLAS has its fast kernels only for such widths


class Tower:
    def __init__(self, spec: VisionSpec, weights: Weights, ops: Ops) -> None:
        self.spec, self.ops = spec, ops
        self.patches = linear(weights, "patches")
        self.positions, self.class_token = weights.get("positions"), weights.get("class_token")
        self.first_norm, self.blocks = stack(weights, spec.layers, spec.eps, spec.centered_norm, ops)
        if missing := -spec.mlp_width % _ALIGNMENT:  # zeros, which change nothing
            for index, block in enumerate(self.blocks):
                mlp_in, mlp_out = block.mlp_in.padded(missing, gated=spec.gated), block.mlp_out.padded(inputs=missing)
                self.blocks[index] = replace(block, mlp_in=mlp_in, mlp_out=mlp_out)
        self.ends_with_norm = "final_norm.weight" in weights
        self.connector: Merging | Resampling
        self.taps: dict[int, Merging] = {}
        if isinstance(spec.connector, Resampler):
            self.connector = Resampling(spec.connector, weights, ops)
        else:
            self.connector = Merging(spec.connector, weights, "connector", ops)
            for index, tapped in enumerate(spec.tapped_blocks):
                self.taps[tapped] = Merging(replace(spec.connector, norm_eps=spec.eps), weights, f"tap.{index}", ops)
        self.device = self.patches.weight.device
        self.mean, self.std = torch.tensor([spec.mean, spec.std], device=self.device).view(2, 3, 1, 1)
        half = spec.width // spec.heads // 2
        self.frequencies = (1.0 / _ROPE_THETA ** (torch.arange(0, half, 2).float() / half)).to(self.device)

    def encode(self, views: list[Tensor], record: Recorder | None = None) -> Generator[float, None, Tensor]:
        """`views` are uint8 `[height, width, 3]`, or have an axis of frames first. Returns their tokens' rows.

        After each block it yields the share that is done, so that the caller can do other work in between.
        """
        spec, ops, heads = self.spec, self.ops, self.spec.heads
        orders = [PatchOrder(spec, view.shape[-3], view.shape[-2], self.device) for view in views]
        whole = Packing.of([order.rows for order in orders], self.device)
        windows = (
            Packing.of([rows for order in orders for rows in order.windows], self.device) if spec.window else whole
        )
        residual = self.patches.weight.new_empty(sum(whole.lengths), spec.width)
        places = [self._embed(*one, record) for one in zip(views, orders, residual.split(whole.lengths), strict=True)]
        cos_sin = self._rotation(torch.cat(places)) if spec.rotary else None

        x, deepstack_features = torch.empty_like(residual), []
        for rows, normed in zip(residual.split(CHUNK), x.split(CHUNK), strict=True):
            ops.add_norm(rows, self.first_norm, out=normed)
        del normed
        for index, block in enumerate(self.blocks):
            # `x` is rebound at each stage, so that no more than two whole-image tensors live beside the residual.
            x = block.qkv.bulk(x).unflatten(1, (3 * heads, -1))
            if cos_sin is not None:
                ops.rotate_and_cache(x, heads, cos_sin)
            packing = whole if index in spec.whole_view_blocks else windows
            x = ops.packed_attention(x[:, :heads], x[:, heads:-heads], x[:, -heads:], packing).flatten(1)
            for start in range(0, len(x), CHUNK):
                rows = residual[start : start + CHUNK]
                y = block.attention_out.bulk(x[start : start + CHUNK])
                y = ops.add_norm(rows, block.mlp_norm, y[None], None, block.attention_scale)
                y = block.mlp_out.bulk(block.mlp_in.bulk(y, spec.activation, spec.gated))
                ops.add_norm(rows, block.next_norm, y[None], None, block.mlp_scale, out=x[start : start + CHUNK])
            if record:
                record(f"vision.{index}", residual)
            if index in self.taps:
                deepstack_features.append(self.taps[index](residual, orders))
            yield (index + 1) / len(self.blocks)

        x = x if self.ends_with_norm else residual
        del residual, rows, y
        if spec.class_token:
            x = torch.cat([view[1:] for view in x.split(whole.lengths)])
        tokens = self.connector(x, orders)
        return torch.cat((tokens, *deepstack_features), dim=1) if deepstack_features else tokens

    def _embed(self, view: Tensor, order: PatchOrder, out: Tensor, record: Recorder | None) -> Tensor:
        """Fills `out`, and returns the patches' places."""
        spec, table, places = self.spec, self.positions, order.places()
        if self.class_token is not None and table is not None:
            out[0] = self.class_token[0] + table[0]
            out, table = out[1:], table[1:]
            if record:  # so that every stage has the same rows
                record("pixels", torch.zeros(1, self.patches.weight.shape[1]))
        for rows, pixels, at in zip(*(t.split(CHUNK) for t in (out, order.pixels(view), places)), strict=True):
            values = ((pixels.float() * spec.scale - self.mean) / self.std).expand(-1, -1, spec.frames or 1, -1)
            if record:
                record("pixels", values.flatten(1))
            rows.copy_(self.ops.bulk_linear(values.to(rows.dtype).flatten(1), *self.patches))
            if table is not None and spec.positions:
                rows += learned_positions(table, spec.positions, order.grid, at)
        return places

    def _rotation(self, places: Tensor) -> Tensor:
        angles = (places[:, :, None] * self.frequencies).flatten(1)
        return torch.cat((angles.cos(), angles.sin()), dim=1)
