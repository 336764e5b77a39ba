"""The vision tower that the families share: pixels in, one row for each image token out."""

from collections.abc import Generator, Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from vergence_kernels.cpu.kernels import PackedWeight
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
    def __init__(self, spec: VisionSpec, weights: Weights, ops: Ops, panels: Mapping[str, PackedWeight] = {}) -> None:
        self.spec, self.ops = spec, ops
        if not panels:
            _align_mlps(spec, weights)
        self.patches = linear(weights, "patches")
        self.positions, self.class_token = weights.get("positions"), weights.get("class_token")
        self.first_norm, self.blocks = stack(weights, spec.layers, spec.eps, spec.centered_norm, panels)
        self.ends_with_norm = "final_norm.weight" in weights
        self.connector: Merging | Resampling
        self.taps: dict[int, Merging] = {}
        if isinstance(spec.connector, Resampler):
            self.connector = Resampling(spec.connector, weights, ops)
        else:
            self.connector = Merging(spec.connector, weights, "connector", ops)
            for index, block in enumerate(spec.tapped_blocks):
                self.taps[block] = Merging(replace(spec.connector, norm_eps=spec.eps), weights, f"tap.{index}", ops)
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
            x = ops.bulk_linear(x, *block.qkv).unflatten(1, (3 * heads, -1))
            if cos_sin is not None:
                ops.rotate_and_cache(x, heads, cos_sin)
            packing = whole if index in spec.whole_view_blocks else windows
            x = ops.packed_attention(x[:, :heads], x[:, heads:-heads], x[:, -heads:], packing).flatten(1)
            for start in range(0, len(x), CHUNK):
                rows = residual[start : start + CHUNK]
                y = ops.bulk_linear(x[start : start + CHUNK], *block.attention_out)
                y = ops.add_norm(rows, block.mlp_norm, y[None], None, block.attention_scale)
                y = ops.bulk_linear(ops.bulk_linear(y, *block.mlp_in, spec.activation, spec.gated), *block.mlp_out)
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


def _align_mlps(spec: VisionSpec, weights: Weights) -> None:
    """Widens each MLP with zeros, which change nothing."""
    if not (missing := -spec.mlp_width % _ALIGNMENT):
        return
    for index in range(spec.layers):
        weights[f"{index}.mlp_out.weight"] = F.pad(weights[f"{index}.mlp_out.weight"], (0, missing))
        for name in (f"{index}.mlp_in.weight", f"{index}.mlp_in.bias"):
            halves = weights[name].split(spec.mlp_width)
            weights[name] = torch.cat([rows for h in halves for rows in (h, h.new_zeros(missing, *h.shape[1:]))])
