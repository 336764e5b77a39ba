"""The description of a vision tower and its connector, and what a checkpoint calls their tensors."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Literal

from vergence_kernels.torch.activation import Activation

from ..linear import Matrix
from ..loading.weights import Source, Table, whole

# Everything but attention works on this many patches at a time, so a large image needs little more than its q, k, v.
CHUNK = 8192
_GRAPH_SIZES = (*range(256, 4096, 256), *range(4096, CHUNK + 1, 512))


@dataclass(frozen=True)
class Merger:
    """Joins each square of patches into one row, and passes that through layers with GELU between them."""

    side: int  # patches on a token's side
    widths: tuple[int, ...]  # of each layer's output
    bias: bool = True
    input_scale: float = 1.0
    norm_eps: float | None = None  # of a LayerNorm over the joined row


@dataclass(frozen=True)
class Resampler:
    """A fixed number of learned queries attend to a view's patches."""

    width: int
    queries: int
    most_patches: int  # of a view
    query_positions: bool


@dataclass(frozen=True)
class PositionTable:
    side: int  # patches
    fit: Literal["exact", "buckets", "bilinear", "bicubic"]  # how it is stretched over a view's own grid


@dataclass(frozen=True)
class VisionSpec:
    layers: int
    width: int
    heads: int
    mlp_width: int
    activation: Activation
    eps: float
    patch: int  # pixels on a patch's side
    connector: Merger | Resampler
    scale: float  # a pixel becomes (value * scale - mean) / std
    mean: tuple[float, ...]
    std: tuple[float, ...]
    patch_bias: bool = True
    frames: int | None = None  # that a patch embedding with a time axis takes at once; a picture is repeated
    positions: PositionTable | None = None
    rotary: bool = False
    class_token: bool = False
    centered_norm: bool = True  # LayerNorm with a bias, not RMSNorm
    gated: bool = False
    window: int | None = None  # tokens on the side of the squares that attention keeps to
    whole_view_blocks: tuple[int, ...] = ()  # which ignore `window`
    tapped_blocks: tuple[int, ...] = ()  # each feeds a merger of its own, whose rows go to one decoder layer

    @property
    def merge(self) -> int:
        return self.connector.side if isinstance(self.connector, Merger) else 1

    @property
    def token_side(self) -> int:
        """The sides of a view are multiples of this."""
        return self.patch * self.merge

    @property
    def row_width(self) -> int:
        """Of the encoder's output: the embedding, then the features of each tapped block."""
        width = self.connector.widths[-1] if isinstance(self.connector, Merger) else self.connector.width
        return width * (1 + len(self.tapped_blocks))

    @property
    def window_rows(self) -> int:
        return ((self.window or 0) * self.merge) ** 2

    def tokens(self, width: int, height: int) -> int:
        return self.connector.queries if isinstance(self.connector, Resampler) else width * height // self.token_side**2

    def rows(self, width: int, height: int) -> int:
        """What the blocks work on, for a view of this size."""
        return width * height // self.patch**2 + self.class_token

    def working_bytes(self, tokens: int, item_size: int, fused: bool) -> int:
        """A bound on what `Tower.encode` allocates for this many image tokens. Unfused steps copy to float32."""
        connector, pixels = self.connector, 3 * self.patch**2 * (self.frames or 1)
        patches, connecting = self._most_patches(tokens), 2 * tokens * self.row_width * item_size
        if isinstance(connector, Resampler):
            connecting += connector.most_patches * connector.width * 32
        per_patch = 5 * self.width * item_size + 8 * self.width // self.heads + 2 * pixels + 32
        per_chunk_row = (3 * item_size if fused else 14) * max(self.mlp_width * (1 + self.gated), pixels)
        return patches * per_patch + min(patches, CHUNK) * per_chunk_row + connecting

    def graph_sizes(self, tokens: int) -> list[int]:
        """The row counts that have a CUDA graph, where a pass takes up to this many image tokens."""
        rows = self._most_patches(tokens) + self.class_token
        return list(_GRAPH_SIZES[: bisect_left(_GRAPH_SIZES, rows) + 1])

    def graph_bytes(self, tokens: int, item_size: int) -> int:
        """A bound on what those graphs keep for good: their inputs and outputs, and one block's working space."""
        per_row = (9 + len(self.tapped_blocks)) * self.width + (2 + self.gated) * self.mlp_width
        return self.graph_sizes(tokens)[-1] * (per_row * item_size + 4 * self.width // self.heads)

    def _most_patches(self, tokens: int) -> int:
        if isinstance(self.connector, Resampler):
            return -(-tokens // self.connector.queries) * self.connector.most_patches
        return tokens * self.merge**2

    def paused_bytes(self, tokens: int, item_size: int, in_attention: bool) -> int:
        """What `Tower.encode` holds between two slices: the stream, activations, rotation, pixels, deepstack rows."""
        patches, pixels = tokens * self.merge**2, 3 * self.patch**2 * (self.frames or 1)
        per_patch = (5 if in_attention else 2) * self.width * item_size + 4 * self.width // self.heads + pixels + 32
        return patches * per_patch + (min(patches, CHUNK) * self.width + tokens * self.row_width) * item_size


@dataclass(frozen=True)
class VisionNames:
    """The defaults are timm's. Names from `attention_norm` on are inside a block. An empty name is an absent part."""

    patches: str
    blocks: str
    connector: tuple[str, ...]  # a merger's norm, if it has one, and its layers; or the resampler
    final_norm: str = ""
    positions: str = ""  # an embedding's `.weight`, or a bare parameter with a batch axis
    class_token: str = ""
    taps: tuple[str, ...] = ()  # as `connector`, with {} for the tap's number
    attention_norm: str = "norm1"
    qkv: tuple[str, ...] = ("attn.qkv",)  # or three tensors
    attention_out: str = "attn.proj"
    mlp_norm: str = "norm2"
    mlp_in: tuple[str, ...] = ("mlp.fc1",)  # if gated, the gate comes first
    mlp_out: str = "mlp.fc2"
    branch_scales: tuple[str, ...] = ()  # attention's and the MLP's


def vision_table(spec: VisionSpec, names: VisionNames) -> Table:
    def stacked(ours: str, theirs: list[str], rows: int, columns: int, gated: bool = False) -> Table:
        return {
            f"{ours}.weight": Matrix([Source(f"{name}.weight", (rows, columns)) for name in theirs], gated),
            f"{ours}.bias": [Source(f"{name}.bias", (rows,)) for name in theirs],
        }

    width, time_axis = spec.width, (spec.frames,) if spec.frames else ()
    table = whole("patches", names.patches, (width, 3, *time_axis, spec.patch, spec.patch), spec.patch_bias)
    if spec.positions:
        batch_axis = () if names.positions.endswith(".weight") else (1,)
        table["positions"] = [Source(names.positions, (*batch_axis, spec.positions.side**2 + spec.class_token, width))]
    if spec.class_token:
        table["class_token"] = [Source(names.class_token, (1, 1, width))]
    for index in range(spec.layers):
        block = f"{names.blocks}.{index}."
        table |= whole(f"{index}.attention_norm", block + names.attention_norm, (width,), spec.centered_norm)
        table |= stacked(f"{index}.qkv", [block + name for name in names.qkv], 3 * width // len(names.qkv), width)
        table |= stacked(f"{index}.attention_out", [block + names.attention_out], width, width)
        table |= whole(f"{index}.mlp_norm", block + names.mlp_norm, (width,), spec.centered_norm)
        table |= stacked(f"{index}.mlp_in", [block + name for name in names.mlp_in], spec.mlp_width, width, spec.gated)
        table |= stacked(f"{index}.mlp_out", [block + names.mlp_out], width, spec.mlp_width)
        for ours, theirs in zip(("attention_scale", "mlp_scale"), names.branch_scales, strict=False):
            table[f"{index}.{ours}"] = [Source(block + theirs, (width,))]
    if names.final_norm:
        table |= whole("final_norm", names.final_norm, (width,), spec.centered_norm)
    if isinstance(spec.connector, Resampler):
        return table | _resampler_table(spec.connector, names.connector[0], width)
    for index in range(len(spec.tapped_blocks)):
        table |= _merger_table(f"tap.{index}", spec.connector, [name.format(index) for name in names.taps], width)
    return table | _merger_table("connector", spec.connector, list(names.connector), width)


def _merger_table(ours: str, merger: Merger, names: list[str], tower_width: int) -> Table:
    inputs, layers = (tower_width * merger.side**2, *merger.widths), names[-len(merger.widths) :]
    table = whole(f"{ours}.norm", names[0], inputs[:1], bias=True) if len(names) > len(layers) else {}
    for index, name in enumerate(layers):
        table |= whole(f"{ours}.{index}", name, (merger.widths[index], inputs[index]), merger.bias)
    return table


def _resampler_table(resampler: Resampler, name: str, tower_width: int) -> Table:
    width = resampler.width
    table: Table = {
        "resampler.queries": [Source(f"{name}.query", (resampler.queries, width))],
        "resampler.qkv.weight": [Source(f"{name}.attn.in_proj_weight", (3 * width, width))],
        "resampler.qkv.bias": [Source(f"{name}.attn.in_proj_bias", (3 * width,))],
        "resampler.out.weight": [Source(f"{name}.proj", (width, width), transposed=True)],
    }
    if resampler.query_positions:
        table["resampler.query_positions"] = [Source(f"{name}.pos_embed", (resampler.queries, width))]
    for ours, theirs in {"query_norm": "ln_q", "patch_norm": "ln_kv", "out_norm": "ln_post"}.items():
        table |= whole(f"resampler.{ours}", f"{name}.{theirs}", (width,), bias=True)
    table |= whole("resampler.widen", f"{name}.kv_proj", (width, tower_width), bias=False)
    return table | whole("resampler.attention_out", f"{name}.attn.out_proj", (width, width), bias=True)
