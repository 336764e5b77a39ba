"""The vision tower that the families share: pixels in, one row for each image token out."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from vergence_kernels.ops import Ops
from vergence_kernels.torch.packed_attention import Packing
from vergence_kernels.torch.patchify import PatchFormat

from ...transfers import upload
from ..layers import Recorder, linear, stack
from ..loading.weights import Weights
from .connectors import Merging, Resampling
from .patches import PatchOrder, learned_positions
from .protocol import Encoding
from .slices import attend
from .tower_graphs import AfterBlock, PatchBatch, TowerGraphs
from .vision_spec import CHUNK, Resampler, VisionSpec

_ROPE_THETA = 10_000.0
_ALIGNMENT = 8  # cuBLAS has its fast kernels only for such widths
_GRAPHABLE = ("triton", "cuda")  # attention that reads its lengths on the device


class Picture(Protocol):
    @property
    def pixels(self) -> np.ndarray: ...


class Tower:
    packs = True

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
        self.graphs: TowerGraphs | None = None
        self.dtype, self.device = self.patches.weight.dtype, self.patches.weight.device
        self.row_width, self.attention = spec.row_width, ops.packed_name
        mean_std = torch.tensor([spec.mean, spec.std], dtype=torch.float32, device=self.device)
        self.patch_format = PatchFormat(spec.patch, spec.merge, spec.frames or 1, spec.scale, mean_std)
        half = spec.width // spec.heads // 2
        self.frequencies = (1.0 / _ROPE_THETA ** (torch.arange(0, half, 2).float() / half)).to(self.device)

    def encode_items(self, items: Sequence[Picture], records: Sequence[Recorder | None]) -> Encoding:
        return self.encode([upload(item.pixels, self.device) for item in items], records)

    def warm_up(self) -> None:
        spec, table = self.spec, self.spec.positions
        side = spec.patch * table.side if table and table.fit == "exact" else 2 * spec.token_side
        list(self.encode([torch.zeros(side, side, 3, dtype=torch.uint8, device=self.device)]))

    def capture(self, most_tokens: int) -> None:
        if self.device.type == "cuda" and self.ops.packed_name in _GRAPHABLE:
            self.graphs = TowerGraphs(self.spec, self.run_blocks, most_tokens, self.patches.weight)

    def encode(self, views: list[Tensor], records: Sequence[Recorder | None] = ()) -> Encoding:
        """`views` are uint8 `[height, width, 3]`, or have an axis of frames first."""
        spec, records = self.spec, records or [None] * len(views)
        orders = [PatchOrder(spec, view.shape[-3], view.shape[-2], self.device) for view in views]
        lengths, deepstack_features = [order.rows for order in orders], []

        def after_block(index: int, residual: Tensor) -> None:
            for record, rows in zip(records, residual.split(lengths), strict=True) if any(records) else ():
                if record:
                    record(f"vision.{index}", rows)
            if index in self.taps:
                deepstack_features.append(self.taps[index](residual, orders))

        windows = [rows for order in orders for rows in order.windows]
        graphed = self.graphs and self.graphs.empty_batch(lengths, windows)
        batch = graphed or self._empty_batch(lengths, windows)
        for view, order, record, stop in zip(views, orders, records, accumulate(lengths), strict=True):
            self._embed(view, order, batch, stop - order.rows, record)
        if self.graphs and graphed:
            x = self.graphs.run(sum(lengths), after_block, every_block=any(records))
        else:
            x = yield from self.run_blocks(batch, after_block)
        del batch
        if spec.class_token:
            x = torch.cat([view[1:] for view in x.split(lengths)])
        tokens = self.connector(x, orders)
        return torch.cat((tokens, *deepstack_features), dim=1) if deepstack_features else tokens

    def run_blocks(self, batch: PatchBatch, after_block: AfterBlock) -> Encoding:
        spec, ops, heads, residual = self.spec, self.ops, self.spec.heads, batch.residual
        cos_sin = self._rotation(batch.places) if spec.rotary else None
        x = torch.empty_like(residual)
        for rows, normed in zip(residual.split(CHUNK), x.split(CHUNK), strict=True):
            ops.add_norm(rows, self.first_norm, out=normed)
        del normed
        for index, block in enumerate(self.blocks):
            # `x` is rebound at each stage, so that no more than two whole-image tensors live beside the residual.
            x = block.qkv.bulk(x).unflatten(1, (3 * heads, -1))
            if cos_sin is not None:
                ops.rotate_and_cache(x, heads, cos_sin)
            packing = batch.views if index in spec.whole_view_blocks else batch.windows
            x = (yield from attend(ops, x.split(heads, dim=1), packing, index, len(self.blocks))).flatten(1)
            for start in range(0, len(x), CHUNK):
                rows = residual[start : start + CHUNK]
                y = block.attention_out.bulk(x[start : start + CHUNK])
                y = ops.add_norm(rows, block.mlp_norm, y[None], None, block.attention_scale)
                y = block.mlp_out.bulk(block.mlp_in.bulk(y, spec.activation, spec.gated))
                ops.add_norm(rows, block.next_norm, y[None], None, block.mlp_scale, out=x[start : start + CHUNK])
            after_block(index, residual)
            yield (index + 1) / len(self.blocks)
        return x if self.ends_with_norm else residual

    def _empty_batch(self, views: list[int], windows: list[int]) -> PatchBatch:
        residual, whole = self.patches.weight.new_empty(sum(views), self.spec.width), Packing.of(views, self.device)
        in_windows = Packing.of(windows, self.device) if self.spec.window else whole
        places = residual.new_zeros(sum(views), 2, dtype=torch.int64)  # valid even while start-up skips the kernels
        return PatchBatch(residual, places, whole, in_windows)

    def _embed(self, view: Tensor, order: PatchOrder, batch: PatchBatch, start: int, record: Recorder | None) -> None:
        """Fills the view's rows of `batch`, from `start` on."""
        spec, table, depth, stop = self.spec, self.positions, self.patches.weight.shape[1], start + order.rows
        if self.class_token is not None and table is not None:
            batch.residual[start] = self.class_token[0] + table[0]
            start, table = start + 1, table[1:]
            if record:  # so that every stage has the same rows
                record("pixels", torch.zeros(1, depth))
        out, order.places = batch.residual[start:stop], batch.places[start:stop]
        for first in range(0, len(out), CHUNK):
            rows, places = out[first : first + CHUNK], order.places[first : first + CHUNK]
            values = rows.new_empty(len(rows), depth, dtype=torch.float32 if record else None)
            self.ops.patchify(view, self.patch_format, order.tokens, first, values, places)
            if record:
                record("pixels", values)
            rows.copy_(self.ops.bulk_linear(values.to(rows.dtype), *self.patches))
            if table is not None and spec.positions:
                rows += learned_positions(table, spec.positions, order.grid, places)

    def _rotation(self, places: Tensor) -> Tensor:
        angles = (places[:, :, None] * self.frequencies).flatten(1)
        return torch.cat((angles.cos(), angles.sin()), dim=1)
