"""The vision tower that the families share: pixels in, one row for each image token out.

Patches are laid out so that those which merge into one token are neighbours. Attention does not care about their
order, and merging is then a mere reshape.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from vergence_kernels.activation import Activation
from vergence_kernels.ops import Ops
from vergence_kernels.packed_attention import Packing

from .layers import Recorder, linear, stack
from .weights import Source, Table, Weights, whole

# Everything but attention works on this many patches at a time, so a large image needs little more than its q, k, v.
CHUNK = 8192
_ROPE_THETA = 10_000.0


@dataclass(frozen=True)
class VisionSpec:
    layers: int
    width: int
    heads: int
    mlp_width: int
    activation: Activation
    eps: float
    patch: int  # pixels on a patch's side
    merge: int  # patches on a token's side
    connector: tuple[int, ...]  # the output widths of the layers after the merge, with GELU between them
    scale: float  # a pixel becomes (value * scale - mean) / std
    mean: tuple[float, ...]
    std: tuple[float, ...]
    patch_bias: bool
    connector_bias: bool
    frames: int | None = None  # a patch embedding with a time axis sees a picture this many times
    position_side: int | None = None  # patches on the side of a learned position table; None: rotary positions

    @property
    def token_side(self) -> int:
        return self.patch * self.merge

    def working_bytes(self, tokens: int, item_size: int, fused: bool) -> int:
        """A bound on what `Tower.encode` allocates for this many image tokens. Unfused steps copy to float32."""
        patches, pixels = tokens * self.merge**2, 3 * self.patch**2
        per_patch = 5 * self.width * item_size + 8 * self.width // self.heads + 2 * pixels + 32
        per_chunk_row = (3 * item_size if fused else 14) * max(self.mlp_width, pixels * (self.frames or 1))
        return patches * per_patch + min(patches, CHUNK) * per_chunk_row


@dataclass(frozen=True)
class VisionNames:
    """Names from `attention_norm` on are inside a block."""

    patches: str
    positions: str
    final_norm: str
    connector: tuple[str, ...]
    blocks: str
    attention_norm: str
    qkv: tuple[str, ...]  # three tensors, or one fused
    attention_out: str
    mlp_norm: str
    mlp_in: str = "mlp.fc1"
    mlp_out: str = "mlp.fc2"


def vision_table(spec: VisionSpec, names: VisionNames) -> Table:
    width, time_axis = spec.width, (spec.frames,) if spec.frames else ()
    table = whole("patches", names.patches, (width, 3, *time_axis, spec.patch, spec.patch), spec.patch_bias)
    if spec.position_side:
        table |= whole("positions", names.positions, (spec.position_side**2, width), bias=False)
    for index in range(spec.layers):
        block, rows = f"{names.blocks}.{index}.", 3 * width // len(names.qkv)
        table[f"{index}.qkv.weight"] = [Source(f"{block}{name}.weight", (rows, width)) for name in names.qkv]
        table[f"{index}.qkv.bias"] = [Source(f"{block}{name}.bias", (rows,)) for name in names.qkv]
        for ours, shape in {
            "attention_norm": (width,),
            "attention_out": (width, width),
            "mlp_norm": (width,),
            "mlp_in": (spec.mlp_width, width),
            "mlp_out": (width, spec.mlp_width),
        }.items():
            table |= whole(f"{index}.{ours}", block + getattr(names, ours), shape, bias=True)
    table |= whole("final_norm", names.final_norm, (width,), bias=True)
    inputs = (width * spec.merge**2, *spec.connector)
    for index, name in enumerate(names.connector):
        table |= whole(f"connector.{index}", name, (spec.connector[index], inputs[index]), spec.connector_bias)
    return table


class Tower:
    def __init__(self, spec: VisionSpec, weights: Weights, ops: Ops) -> None:
        self.spec, self.ops = spec, ops
        self.patches = linear(weights, "patches")
        self.learned_positions = weights.get("positions.weight")
        self.first_norm, self.blocks = stack(weights, spec.layers, spec.eps, centered=True)
        self.connector = [linear(weights, f"connector.{index}") for index in range(len(spec.connector))]
        self.device = self.patches.weight.device
        self.mean, self.std = torch.tensor([spec.mean, spec.std], device=self.device).view(2, 3, 1, 1)
        half = spec.width // spec.heads // 2
        self.frequencies = (1.0 / _ROPE_THETA ** (torch.arange(0, half, 2).float() / half)).to(self.device)

    def encode(self, views: list[Tensor], record: Recorder | None = None) -> Tensor:
        """`views` are uint8 `[height, width, 3]`. Returns their tokens' rows, end to end."""
        spec, ops, heads = self.spec, self.ops, self.spec.heads
        packing = Packing.of([view.shape[0] * view.shape[1] // spec.patch**2 for view in views], self.device)
        residual, cos_sin = self._embed(views, record)

        x = torch.empty_like(residual)
        for rows, normed in zip(residual.split(CHUNK), x.split(CHUNK), strict=True):
            ops.add_norm(rows, self.first_norm, out=normed)
        del normed
        for index, block in enumerate(self.blocks):
            # `x` is rebound at each stage, so that no more than two whole-image tensors live beside the residual.
            x = ops.bulk_linear(x, *block.qkv).unflatten(1, (3 * heads, -1))
            if cos_sin is not None:
                ops.rotate_and_cache(x, heads, cos_sin)
            x = ops.packed_attention(x[:, :heads], x[:, heads:-heads], x[:, -heads:], packing).flatten(1)
            for start in range(0, len(x), CHUNK):
                rows = residual[start : start + CHUNK]
                y = ops.bulk_linear(x[start : start + CHUNK], *block.attention_out)
                y = ops.bulk_linear(ops.add_norm(rows, block.mlp_norm, y[None]), *block.mlp_in, spec.activation)
                y = ops.bulk_linear(y, *block.mlp_out)
                ops.add_norm(rows, block.next_norm, y[None], out=x[start : start + CHUNK])
            if record:
                record(f"vision.{index}", residual)
        merged = x.view(-1, spec.width * spec.merge**2)
        return torch.cat([self._connect(rows) for rows in merged.split(CHUNK // spec.merge**2)])

    def _embed(self, views: list[Tensor], record: Recorder | None) -> tuple[Tensor, Tensor | None]:
        spec = self.spec
        patches = torch.cat([self._patches(view) for view in views])
        places = torch.cat([self._places(view) for view in views])
        residual = self.patches.weight.new_empty(len(patches), spec.width)
        for rows, pixels, at in zip(residual.split(CHUNK), patches.split(CHUNK), places.split(CHUNK), strict=True):
            values = (pixels[:, :, None].float() * spec.scale - self.mean) / self.std
            if record:
                record("pixels", values.flatten(1))
            values = values.to(rows.dtype).expand(-1, -1, spec.frames or 1, -1).flatten(1)
            rows.copy_(self.ops.bulk_linear(values, *self.patches))
            if self.learned_positions is not None and spec.position_side:
                rows += self.learned_positions[at[:, 0] * spec.position_side + at[:, 1]]
        if spec.position_side:
            return residual, None
        angles = (places[:, :, None] * self.frequencies).flatten(1)
        return residual, torch.cat((angles.cos(), angles.sin()), dim=1)

    def _patches(self, view: Tensor) -> Tensor:
        """uint8 `[patches, 3, pixels of a patch]`."""
        merge, patch, side = self.spec.merge, self.spec.patch, self.spec.token_side
        grid = view.view(view.shape[0] // side, merge, patch, view.shape[1] // side, merge, patch, 3)
        return grid.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, patch * patch)

    def _places(self, view: Tensor) -> Tensor:
        """The row and the column of each patch."""
        merge = self.spec.merge
        rows, columns = (torch.arange(size // self.spec.patch, device=self.device) for size in view.shape[:2])
        both = torch.broadcast_tensors(rows.view(-1, 1, merge, 1), columns.view(1, -1, 1, merge))
        return torch.stack(both, dim=-1).view(-1, 2)

    def _connect(self, rows: Tensor) -> Tensor:
        for layer in self.connector[:-1]:
            rows = self.ops.bulk_linear(rows, *layer, "gelu")
        return self.ops.bulk_linear(rows, *self.connector[-1])
