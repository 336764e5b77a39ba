"""SmolVLM and SmolVLM2: an image is a grid of square tiles followed by one view of the whole, or that view alone."""

import math

from PIL import Image

from ..checkpoint import Checkpoint
from ..models.decoder_spec import DecoderNames
from ..models.vision import VisionNames, VisionSpec
from . import configs
from .family import Family, ImagePlan, PixelRange, Sight, Size

_FENCE = "<fake_token_around_image>"
_MOST_TILES_A_SIDE = 6  # the vocabulary's row and column markers end here


def describe(checkpoint: Checkpoint) -> Family:
    config, text = checkpoint.config, checkpoint.config.section("text_config")
    text.require(model_type="llama")
    tied = config.get("tie_word_embeddings", bool, False)
    spec = configs.llama_like(text, theta=10_000.0, eps=1e-6, qkv_bias=False, tied=tied)
    title = "SmolVLM2" if config.get("model_type", str) == "smolvlm" else "SmolVLM"
    return Family(title, spec, DecoderNames(body="model.text_model."), SmolSight(checkpoint, spec.width))


class SmolSight(Sight):
    placeholder = "<image>"
    rows_first = tiled = True
    names = VisionNames(
        patches="model.vision_model.embeddings.patch_embedding",
        positions="model.vision_model.embeddings.position_embedding",
        final_norm="model.vision_model.post_layernorm",
        connector=("model.connector.modality_projection.proj",),
        blocks="model.vision_model.encoder.layers",
        attention_norm="layer_norm1",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_out="self_attn.out_proj",
        mlp_norm="layer_norm2",
    )

    def __init__(self, checkpoint: Checkpoint, decoder_width: int) -> None:
        config, settings = checkpoint.config.section("vision_config"), configs.image_processor(checkpoint)
        width, patch = config.count("hidden_size", 1152), config.count("patch_size", 32)
        self.tile = config.count("image_size", 224)
        self.spec = VisionSpec(
            layers=config.count("num_hidden_layers", 12),
            width=width,
            heads=configs.heads(config, "num_attention_heads", of=width, default=16),
            mlp_width=config.count("intermediate_size", 3072),
            activation=configs.activation(config, "hidden_act", "gelu_pytorch_tanh"),
            eps=config.get("layer_norm_eps", float, 1e-6),
            patch=patch,
            merge=checkpoint.config.count("scale_factor", 2),
            connector=(decoder_width,),
            patch_bias=True,
            connector_bias=False,
            position_side=self.tile // patch,
            **configs.normalisation(settings, [0.5] * 3, [0.5] * 3),
        )
        settings.section("max_image_size").require(longest_edge=self.tile)
        self.filter = configs.resampling(settings, Image.Resampling.LANCZOS)
        self.smallest_view = (self.tile, self.tile)
        self.edge = settings.section("size").count("longest_edge", 4 * self.tile)
        self.side = math.ceil(self.edge / self.tile)  # tiles along the longer side
        splits = settings.get("do_image_splitting", bool, True) and self.side > 1
        self.own_range = PixelRange(self.least_pixels, self.least_pixels * (self.side**2 + 1 if splits else 1))

    def plan(self, size: Size, pixels: PixelRange) -> ImagePlan:
        """The checkpoint's own grid, or the nearest one within `pixels`."""
        grids = [self._grid(size, side) for side in range(1, max(self.side, _MOST_TILES_A_SIDE) + 1)]
        fitting = [plan for plan in grids if plan.pixels <= pixels.most]
        return next((plan for plan in fitting[self.side - 1 :] if plan.pixels >= pixels.least), fitting[-1])

    def cut(self, picture: Image.Image, plan: ImagePlan) -> list[Image.Image]:
        for size in plan.resizes:
            picture = picture.resize(size, self.filter)
        if len(plan.views) == 1:
            return [picture]
        corners = [(x, y) for y in range(0, picture.height, self.tile) for x in range(0, picture.width, self.tile)]
        tiles = [picture.crop((x, y, x + self.tile, y + self.tile)) for x, y in corners]
        return [*tiles, picture.resize(self.smallest_view, self.filter)]

    def processor_settings(self, plan: ImagePlan, pixels: PixelRange) -> dict[str, object]:
        return {"do_image_splitting": len(plan.views) > 1, "size": {"longest_edge": max(plan.resizes[0])}}

    def markup(self, plan: ImagePlan) -> str:
        overview = f"{_FENCE}<global-img>{self.placeholder}{_FENCE}"
        if len(plan.views) == 1:
            return overview
        columns, rows = (range(1, count + 1) for count in plan.tiles)
        lines = ["".join(f"{_FENCE}<row_{row}_col_{column}>{self.placeholder}" for column in columns) for row in rows]
        return "\n".join([*lines, "", overview])

    def _grid(self, size: Size, side: int) -> ImagePlan:
        """Resizes twice, as the published code does: to a longest edge, then to whole tiles."""

        def scaled(shape: Size, long: int, multiple: int) -> Size:
            aspect = shape[0] / shape[1]
            short = int(long / aspect if aspect >= 1 else long * aspect)
            short = max(1, math.ceil(short / multiple) * multiple)
            return (long, short) if aspect >= 1 else (short, long)

        first = scaled(size, self.edge if side in (1, self.side) else side * self.tile, multiple=2)
        width, height = (max(length, self.tile) for length in scaled(first, side * self.tile, multiple=self.tile))
        columns, rows = width // self.tile, height // self.tile
        views = 1 if side == 1 else columns * rows + 1
        return ImagePlan((first, (width, height)), (self.smallest_view,) * views, (columns, rows))
