"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: each image is one view of nearly its own size, with positions on three axes."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from ..checkpoint import Checkpoint, Fields
from ..errors import SetupError
from ..inputs.text.chat_format import VIEW, PlaceholderFormat
from ..inputs.vision import Footage, ImagePlan, PixelRange, Size, VideoPlan, VisionProcessor, padding_for
from ..models.decoder.names import ExpertLayout
from ..models.decoder.spec import DecoderNames, DecoderSpec
from ..models.encoders.vision_spec import Merger, PositionTable, VisionNames, VisionSpec
from ..parsing.boxes import Grounding, in_html, in_json, in_tags
from . import configs
from .experts import expert_sizes, sparse_layers
from .family import Architecture, Family, Files

_CLIP_MEAN, _CLIP_STD = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
_MAX_ASPECT = 200  # the published code refuses thinner pictures; we pad them
_OPEN, _CLOSE = "<|vision_start|>", "<|vision_end|>"
QWEN_CONTROLS = (
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    *(_OPEN, _CLOSE, "<|vision_pad|>", "<|image_pad|>", "<|video_pad|>"),
)
_FRAMES_A_SECOND, _FEWEST_FRAMES, _MOST_FRAMES = 2.0, 4, 768
_FRAME_TOKENS = (128, 768)  # the publisher's video loader shrinks a frame to the second, or the first if room is short

_QWEN2_DEFAULTS = {"theta": 1e6, "eps": 1e-5, "qkv_bias": True, "has_window_switch": True}
_QWEN3_DEFAULTS = {"theta": 5e5, "eps": 1e-6, "qkv_bias": False, "interleaved": (24, 20, 20)}
_OLD_NAMES = VisionNames(
    patches="visual.patch_embed.proj",
    blocks="visual.blocks",
    final_norm="visual.merger.ln_q",
    connector=("visual.merger.mlp.0", "visual.merger.mlp.2"),
)
_QWEN3_NAMES = VisionNames(
    patches="model.visual.patch_embed.proj",
    positions="model.visual.pos_embed.weight",
    blocks="model.visual.blocks",
    final_norm="model.visual.merger.norm",
    connector=("model.visual.merger.linear_fc1", "model.visual.merger.linear_fc2"),
    taps=tuple(f"model.visual.deepstack_merger_list.{{}}.{name}" for name in ("norm", "linear_fc1", "linear_fc2")),
    mlp_in=("mlp.linear_fc1",),
    mlp_out="mlp.linear_fc2",
)


def _chat_format(box_scale: int | None) -> PlaceholderFormat:
    """Qwen2.5-VL alone writes boxes in the pixels of the resized picture. The others write thousandths."""
    return PlaceholderFormat(
        image="<|image_pad|>",
        video=f"{_OPEN}<|video_pad|>{_CLOSE}",
        needed=("<|video_pad|>", _OPEN, _CLOSE),
        reserved=QWEN_CONTROLS,
        grounding=Grounding(box_scale, (in_tags, in_json, in_html)),
        video_token_id="<|video_pad|>",
        vision_start_token_id=_OPEN,
        vision_end_token_id=_CLOSE,
    )


def describe_2(checkpoint: Checkpoint) -> Family:
    decoder, config = _decoder(checkpoint, **_QWEN2_DEFAULTS), _vision_config(checkpoint)
    width = config.count("embed_dim", 1280)
    mlp_width = int(width * config.get("mlp_ratio", float, 4.0))
    vision = Qwen2VLProcessor(checkpoint, _tower(checkpoint, decoder, width, mlp_width, "quick_gelu"), _OLD_NAMES)
    return Family("Qwen2-VL", decoder, DecoderNames(body="model."), _chat_format(1000), vision)


def describe_2_5(checkpoint: Checkpoint) -> Family:
    decoder, config = _decoder(checkpoint, **_QWEN2_DEFAULTS), _vision_config(checkpoint)
    spec = _tower(checkpoint, decoder, config.count("hidden_size"), config.count("intermediate_size", 3420), "silu")
    spec = replace(
        spec,
        centered_norm=False,
        gated=True,
        window=max(1, config.count("window_size", 112) // spec.token_side),
        whole_view_blocks=configs.whole_numbers(config, "fullatt_block_indexes", [7, 15, 23, 31]),
    )
    names = replace(_OLD_NAMES, mlp_in=("mlp.gate_proj", "mlp.up_proj"), mlp_out="mlp.down_proj")
    vision = Qwen2VLProcessor(checkpoint, spec, names, positions_a_second=config.get("tokens_per_second", float, 4.0))
    family = Family("Qwen2.5-VL", decoder, DecoderNames(body="model."), _chat_format(None), vision)
    return replace(family, tower_overflows_float16=True)


def describe_3(checkpoint: Checkpoint) -> Family:
    return with_qwen3_tower("Qwen3-VL", checkpoint, replace(_decoder(checkpoint, **_QWEN3_DEFAULTS), head_norm=True))


def describe_3_moe(checkpoint: Checkpoint) -> Family:
    text, tied = text_config(checkpoint), checkpoint.config.get("tie_word_embeddings", bool, False)
    experts = expert_sizes(text, sparse_layers(text), normalized=True)
    decoder = replace(_decoder(checkpoint, **_QWEN3_DEFAULTS), head_norm=True, tied=tied, experts=experts)
    return with_qwen3_tower("Qwen3-VL MoE", checkpoint, decoder, ExpertLayout.FUSED_TRANSPOSED)


def with_qwen3_tower(
    title: str,
    checkpoint: Checkpoint,
    decoder: DecoderSpec,
    layout: ExpertLayout = ExpertLayout.FUSED,
    deepstack: bool = True,
) -> Family:
    """`layout` is the published one of any experts."""
    config = _vision_config(checkpoint)
    width, mlp_width = config.count("hidden_size", 1152), config.count("intermediate_size", 4304)
    spec = replace(
        _tower(checkpoint, decoder, width, mlp_width, "gelu_pytorch_tanh", layers=27, patch=16),
        patch_bias=True,
        positions=PositionTable(math.isqrt(config.count("num_position_embeddings", 2304)), "bilinear"),
        tapped_blocks=configs.whole_numbers(config, "deepstack_visual_indexes", [8, 16, 24]) if deepstack else (),
    )
    if not set(spec.tapped_blocks) <= set(range(spec.layers)) or len(set(spec.tapped_blocks)) < len(spec.tapped_blocks):
        raise SetupError(f"config.json: deepstack_visual_indexes should be different blocks below {spec.layers}.")
    names = DecoderNames(body="model.language_model.", expert_layout=layout)
    return Family(title, decoder, names, _chat_format(1000), Qwen3VLProcessor(checkpoint, spec, _QWEN3_NAMES))


def _patch_settings(checkpoint: Checkpoint, patch: int) -> dict[str, Any]:
    vision = _vision_config(checkpoint)
    return {
        "patch_size": vision.count("patch_size", patch),
        "temporal_patch_size": vision.count("temporal_patch_size", 2),
        "merge_size": vision.count("spatial_merge_size", 2),
    }


def _processor_files_2(processor_class: str, checkpoint: Checkpoint) -> Files:
    settings = {"min_pixels": 3136, "max_pixels": 12_845_056, "image_mean": _CLIP_MEAN, "image_std": _CLIP_STD}
    classes = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": processor_class}
    return {configs.IMAGE_FILE: settings | _patch_settings(checkpoint, 14) | classes}


def processor_files_3(checkpoint: Checkpoint) -> Files:
    shared = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "processor_class": "Qwen3VLProcessor"}
    shared |= _patch_settings(checkpoint, 16)
    images = {"size": {"shortest_edge": 2**16, "longest_edge": 2**24}, "image_processor_type": "Qwen2VLImageProcessor"}
    video = {
        "size": {"shortest_edge": 4096, "longest_edge": 3 * 2**23},
        "video_processor_type": "Qwen3VLVideoProcessor",
    }
    return {configs.IMAGE_FILE: shared | images, configs.VIDEO_FILE: shared | video}


ARCHITECTURES = [
    Architecture("qwen2_vl", "Qwen2-VL", describe_2, partial(_processor_files_2, "Qwen2VLProcessor")),
    Architecture("qwen2_5_vl", "Qwen2.5-VL", describe_2_5, partial(_processor_files_2, "Qwen2_5_VLProcessor")),
    Architecture("qwen3_vl", "Qwen3-VL", describe_3, processor_files_3),
    Architecture("qwen3_vl_moe", "Qwen3-VL MoE", describe_3_moe, processor_files_3),
]


def text_config(checkpoint: Checkpoint) -> Fields:
    return checkpoint.config.overlaid(checkpoint.config.section("text_config"))


def _decoder(checkpoint: Checkpoint, **defaults: Any) -> DecoderSpec:
    text = text_config(checkpoint)
    tied = any(config.get("tie_word_embeddings", bool, False) for config in (checkpoint.config, text))
    spec = configs.llama_like(text, tied=tied, **defaults)
    if not (spec.rope and spec.rope.sections):
        raise SetupError("config.json has no 'mrope_section'.")
    return spec


def _vision_config(checkpoint: Checkpoint) -> Fields:
    return checkpoint.config.section("vision_config")


def _tower(
    checkpoint: Checkpoint,
    decoder: DecoderSpec,
    width: int,
    mlp_width: int,
    act: str,
    layers: int = 32,
    patch: int = 14,
) -> VisionSpec:
    """`act`, `layers` and `patch` are the config class's defaults, which a re-saved file leaves out."""
    config, merge = _vision_config(checkpoint), _vision_config(checkpoint).count("spatial_merge_size", 2)
    config.overlaid(config.section("rope_parameters")).require(rope_theta=10_000)
    return VisionSpec(
        layers=config.count("depth", layers),
        width=width,
        heads=configs.heads(config, "num_heads", of=width, default=16),
        mlp_width=mlp_width,
        activation=configs.activation(config, "hidden_act", act),
        eps=1e-6,
        patch=config.count("patch_size", patch),
        connector=Merger(merge, (width * merge**2, decoder.width)),
        patch_bias=False,
        frames=config.count("temporal_patch_size", 2),
        rotary=True,
        **configs.normalisation(configs.image_processor(checkpoint), _CLIP_MEAN, _CLIP_STD),
    )


def _pixel_range(settings: Fields, default: PixelRange) -> PixelRange:
    size = settings.section("size")  # whose "edges" are areas
    return PixelRange(
        settings.count("min_pixels", size.count("shortest_edge", size.count("min_pixels", default.least))),
        settings.count("max_pixels", size.count("longest_edge", size.count("max_pixels", default.most))),
    )


class Qwen2VLProcessor(VisionProcessor):
    placeholder, video_placeholder = "<|image_pad|>", "<|video_pad|>"
    rows_first = tiled = False

    def __init__(
        self, checkpoint: Checkpoint, spec: VisionSpec, names: VisionNames, positions_a_second: float | None = None
    ) -> None:
        """Without `positions_a_second`, a video's time axis counts its views."""
        self.spec, self.names, self.positions_a_second = spec, names, positions_a_second
        settings = configs.image_processor(checkpoint)
        settings.require(patch_size=spec.patch, merge_size=spec.merge)
        self.filter = configs.resampling(settings, Image.Resampling.BICUBIC)
        self.smallest_view = (spec.token_side, spec.token_side)
        self.own_range = _pixel_range(settings, PixelRange(56 * 56, 1280 * 28 * 28))
        self.together = spec.frames or 1
        video = configs.video_processor(checkpoint)
        self.video_range = _pixel_range(video, self.own_range)
        self.frames_a_second = video.get("fps", float, _FRAMES_A_SECOND)
        self.frame_range = video.count("min_frames", _FEWEST_FRAMES), video.count("max_frames", _MOST_FRAMES)

    def plan(self, size: Size, pixels: PixelRange) -> ImagePlan:
        padding = padding_for(size, _MAX_ASPECT)
        view = self._fit(padding or size, pixels)
        return self.planned([view], [view], padding=padding)

    def cut(self, picture: Image.Image, plan: ImagePlan) -> list[Image.Image]:
        return [self.resized(picture, plan.views[0], plan.padding)]

    def processor_settings(self, plan: ImagePlan, pixels: PixelRange) -> dict[str, object]:
        return {"size": {"shortest_edge": pixels.least, "longest_edge": pixels.most}}

    def plan_video(
        self, video: Footage, pixels: PixelRange, tokens: int, most_frames: int, fps: float | None = None
    ) -> VideoPlan:
        views = max(1, self._frame_count(video, most_frames, fps) // self.together)
        frames = views * self.together
        indices = [int(np.float32(index * (video.count / frames))) for index in range(frames)]
        share = min(max(tokens // views, _FRAME_TOKENS[0]), _FRAME_TOKENS[1]) * self.token_pixels
        bounds = self._frame_bounds(pixels, self.video_range.least, min(share, self.video_range.most))
        frame = self.plan(video.size, bounds)
        step = np.float32(1)
        if self.positions_a_second:  # from the rate at which the frames were really taken, not the nominal one
            step = np.float32(self.together / (frames / video.count * video.rate)) * np.float32(self.positions_a_second)
        times = (np.arange(views, dtype=np.float32) * step).astype(int).tolist()
        settings = self.processor_settings(frame, bounds)
        return VideoPlan(indices, frame, _OPEN + VIEW * views + _CLOSE, self.together, times, settings)

    def _frame_count(self, video: Footage, most_frames: int, fps: float | None) -> int:
        wanted = max(int(video.count / video.rate * (fps or self.frames_a_second)), self.frame_range[0])
        return min(wanted, self.frame_range[1], video.count, most_frames)

    def _frame_bounds(self, asked: PixelRange, least: int, most: int) -> PixelRange:
        """A video has bounds of its own. The images' minimum counts only where someone has raised it."""
        raised = asked.least if asked.least > self.own_range.least else 0
        most = max(min(max(most, raised), asked.most), self.least_pixels)
        return PixelRange(min(max(least, raised), most), most)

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


class Qwen3VLProcessor(Qwen2VLProcessor):
    """Its video bounds are for all the frames together, and each view follows its time in words."""

    def plan_video(
        self, video: Footage, pixels: PixelRange, tokens: int, most_frames: int, fps: float | None = None
    ) -> VideoPlan:
        indices = (
            np.linspace(0, video.count - 1, self._frame_count(video, most_frames, fps)).round().astype(int).tolist()
        )
        indices += indices[-1:] * (-len(indices) % self.together)
        share = max(tokens * self.together // len(indices), _FRAME_TOKENS[0]) * self.token_pixels
        least, most = -(-self.video_range.least // len(indices)), self.video_range.most // len(indices)
        ends = zip(indices[:: self.together], indices[self.together - 1 :: self.together], strict=True)
        seconds = [(first / video.rate + last / video.rate) / 2 for first, last in ends]
        markup = "".join(f"<{second:.1f} seconds>{_OPEN}{VIEW}{_CLOSE}" for second in seconds)
        frame = self.plan(video.size, bounds := self._frame_bounds(pixels, least, min(share, most)))
        settings = self.processor_settings(frame, PixelRange(*(len(indices) * bound for bound in bounds)))
        return VideoPlan(indices, frame, markup, self.together, settings=settings)
