"""Qwen2-VL: each image is one view of nearly its own size, and its tokens have positions on three axes."""

import math

from PIL import Image

from ..checkpoint import Checkpoint
from ..errors import SetupError
from ..models.decoder_spec import DecoderNames
from ..models.vision import VisionNames, VisionSpec
from . import configs
from .family import Family, ImagePlan, PixelRange, Sight, Size

_CLIP_MEAN, _CLIP_STD = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
_MAX_ASPECT = 200  # the published code refuses thinner pictures; we pad them


def describe(checkpoint: Checkpoint) -> Family:
    text = checkpoint.config.overlaid(checkpoint.config.section("text_config"))
    tied = any(config.get("tie_word_embeddings", bool, False) for config in (checkpoint.config, text))
    spec = configs.llama_like(text, theta=1e6, eps=1e-5, qkv_bias=True, tied=tied)
    if not spec.rope_sections:
        raise SetupError("config.json has no 'mrope_section'. Restore the file from the original checkpoint.")
    renames = (("model.language_model.", "model."), ("model.visual.", "visual."))
    return Family("Qwen2-VL", spec, DecoderNames(body="model."), QwenSight(checkpoint, spec.width), renames)


class QwenSight(Sight):
    placeholder = "<|image_pad|>"
    rows_first = tiled = False
    names = VisionNames(
        patches="visual.patch_embed.proj",
        positions="",
        final_norm="visual.merger.ln_q",
        connector=("visual.merger.mlp.0", "visual.merger.mlp.2"),
        blocks="visual.blocks",
        attention_norm="norm1",
        qkv=("attn.qkv",),
        attention_out="attn.proj",
        mlp_norm="norm2",
    )

    def __init__(self, checkpoint: Checkpoint, decoder_width: int) -> None:
        config, settings = checkpoint.config.section("vision_config"), configs.image_processor(checkpoint)
        width, merge = config.count("embed_dim", 1280), config.count("spatial_merge_size", 2)
        self.spec = VisionSpec(
            layers=config.count("depth", 32),
            width=width,
            heads=configs.heads(config, "num_heads", of=width, default=16),
            mlp_width=int(width * config.get("mlp_ratio", float, 4.0)),
            activation=configs.activation(config, "hidden_act", "quick_gelu"),
            eps=1e-6,
            patch=config.count("patch_size", 14),
            merge=merge,
            connector=(width * merge**2, decoder_width),
            patch_bias=False,
            connector_bias=True,
            frames=config.count("temporal_patch_size", 2),
            **configs.normalisation(settings, _CLIP_MEAN, _CLIP_STD),
        )
        settings.require(patch_size=self.spec.patch, merge_size=merge)
        self.filter = configs.resampling(settings, Image.Resampling.BICUBIC)
        self.smallest_view = (self.spec.token_side, self.spec.token_side)
        size = settings.section("size")  # whose "edges" are areas
        self.own_range = PixelRange(
            settings.count("min_pixels", size.count("shortest_edge", size.count("min_pixels", 56 * 56))),
            settings.count("max_pixels", size.count("longest_edge", size.count("max_pixels", 1280 * 28 * 28))),
        )

    def plan(self, size: Size, pixels: PixelRange) -> ImagePlan:
        thinnest = math.ceil(max(size) / _MAX_ASPECT)
        canvas = (max(size[0], thinnest), max(size[1], thinnest))
        view = self._fit(canvas, pixels)
        width, height = (max(1, round(new * old / whole)) for new, old, whole in zip(view, size, canvas, strict=True))
        return ImagePlan(resizes=((width, height),), views=(view,), padded=canvas != size)

    def cut(self, picture: Image.Image, plan: ImagePlan) -> list[Image.Image]:
        resized = picture.resize(plan.resizes[0], self.filter)
        if not plan.padded:
            return [resized]
        view = Image.new("RGB", plan.views[0], "white")
        view.paste(resized)
        return [view]

    def processor_settings(self, plan: ImagePlan, pixels: PixelRange) -> dict[str, object]:
        return {"size": {"shortest_edge": pixels.least, "longest_edge": pixels.most}}

    def _fit(self, size: Size, pixels: PixelRange) -> Size:
        """Sides in whole tokens. The arithmetic is the published one, since its rounding decides the grid."""
        step, area = self.spec.token_side, size[0] * size[1]
        most = pixels.most // step**2
        columns, rows = (round(side / step) for side in size)
        if columns * rows * step**2 < pixels.least:
            columns, rows = (math.ceil(side * math.sqrt(pixels.least / area) / step) for side in size)
        if columns * rows > most:
            columns, rows = (math.floor(side / math.sqrt(area / pixels.most) / step) for side in size)
        # The published code lets a thin picture pass the maximum here; we hold the limit.
        return step * min(max(columns, 1), most), step * min(max(rows, 1), most)
