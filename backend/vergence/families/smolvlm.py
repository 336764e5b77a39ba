"""SmolVLM, SmolVLM2 and granite-docling: an image is a grid of square tiles and a view of the whole, or that alone."""

import math
from datetime import timedelta
from functools import partial

import numpy as np
from PIL import Image

from ..checkpoint import Checkpoint
from ..inputs.text.chat_format import VIEW, PlaceholderFormat
from ..inputs.vision import Footage, ImagePlan, PixelRange, Size, VideoPlan, VisionProcessor, tiles_of
from ..models.decoder.spec import DecoderNames
from ..models.encoders.vision_spec import Merger, PositionTable, VisionSpec
from ..parsing.boxes import Grounding, in_doc_tags
from . import configs
from .family import Architecture, Family, Files

_FENCE = "<fake_token_around_image>"
_OVERVIEW = f"{_FENCE}<global-img>{VIEW}{_FENCE}"
_MOST_TILES_A_SIDE = 6  # the vocabulary's row and column markers end here
_TILE_MARKS = [
    f"<row_{row + 1}_col_{column + 1}>" for row, column in np.ndindex(_MOST_TILES_A_SIDE, _MOST_TILES_A_SIDE)
]
_CHAT_FORMAT = PlaceholderFormat(
    "<image>",
    reserved=(_FENCE, "<global-img>", "<video>", "<|pad|>", *_TILE_MARKS),
    grounding=Grounding(500, (in_doc_tags,), token="<doctag>"),
)


def describe(title: str, processor: type["SmolVLMProcessor"], checkpoint: Checkpoint) -> Family:
    config, text = checkpoint.config, checkpoint.config.section("text_config")
    text.require(model_type="llama")
    tied = config.get("tie_word_embeddings", bool, False)
    spec = configs.llama_like(text, theta=10_000.0, eps=1e-6, qkv_bias=False, tied=tied)
    return Family(title, spec, DecoderNames(body="model.text_model."), _CHAT_FORMAT, processor(checkpoint, spec.width))


def _processor_files(prefix: str, checkpoint: Checkpoint) -> Files:
    vision, named = checkpoint.config.section("vision_config"), {"processor_class": f"{prefix}Processor"}
    tile = vision.count("image_size", 224)
    side = tile // vision.count("patch_size", 32) // checkpoint.config.count("scale_factor", 2)
    images = {
        **{"size": {"longest_edge": 4 * tile}, "max_image_size": {"longest_edge": tile}, "resample": 1},
        **{"do_image_splitting": True, "image_processor_type": f"{prefix}ImageProcessor"},
        **{"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    }
    return {configs.IMAGE_FILE: images | named, configs.PROCESSOR_FILE: {"image_seq_len": side**2} | named}


class SmolVLMProcessor(VisionProcessor):
    placeholder = "<image>"
    names = configs.siglip_names("model.vision_model", connector="model.connector.modality_projection.proj")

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
            connector=Merger(checkpoint.config.count("scale_factor", 2), (decoder_width,), bias=False),
            positions=PositionTable(self.tile // patch, "exact"),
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
        return [*tiles_of(picture, plan.tiles), picture.resize(self.smallest_view, self.filter)]

    def processor_settings(self, plan: ImagePlan, pixels: PixelRange) -> dict[str, object]:
        return {"do_image_splitting": len(plan.views) > 1, "size": {"longest_edge": max(plan.resizes[0])}}

    def markup(self, plan: ImagePlan, number: int) -> str:
        if len(plan.views) == 1:
            return _OVERVIEW
        columns, rows = (range(1, count + 1) for count in plan.tiles)
        lines = ["".join(f"{_FENCE}<row_{row}_col_{column}>{VIEW}" for column in columns) for row in rows]
        return "\n".join([*lines, "", _OVERVIEW])

    def _grid(self, size: Size, side: int) -> ImagePlan:
        """Resizes twice, as the published code does: to a longest edge, then to whole tiles."""
        first = _scaled(size, self.edge if side in (1, self.side) else side * self.tile, multiple=2)
        width, height = (max(length, self.tile) for length in _scaled(first, side * self.tile, multiple=self.tile))
        columns, rows = width // self.tile, height // self.tile
        views = 1 if side == 1 else columns * rows + 1
        return self.planned([first, (width, height)], [self.smallest_view] * views, (columns, rows))


class SmolVLM2Processor(SmolVLMProcessor):
    video_placeholder = "<image>"

    def __init__(self, checkpoint: Checkpoint, decoder_width: int) -> None:
        super().__init__(checkpoint, decoder_width)
        video = configs.video_processor(checkpoint)
        sampling = video.section("video_sampling")
        self.frames_a_second = sampling.get("fps", float, video.get("fps", float, 1.0))
        self.most_frames = sampling.count("max_frames", video.count("num_frames", 64))
        # As in transformers, `size` wins: a frame is enlarged like an image before it is shrunk to one view.
        self.frame_edge = (
            sampling.section("video_size").overlaid(video.section("size")).count("longest_edge", self.tile)
        )

    def plan_video(
        self, video: Footage, pixels: PixelRange, tokens: int, most_frames: int, fps: float | None = None
    ) -> VideoPlan:
        from num2words import num2words

        seconds, first, last = video.count / video.rate, 0, video.count - 1
        if seconds - 2 > self.most_frames * self.frames_a_second:  # a long video loses a second at each end
            first, last = int(video.rate), min(int(video.count - video.rate), last)
        count = max(1, min(round((fps or self.frames_a_second) * seconds), self.most_frames, most_frames))
        indices = np.unique(np.linspace(first, last, count, dtype=int)).tolist()
        # The words are those that the model was trained with.
        markup = (
            f"You are provided the following series of {num2words(len(indices))} frames from a "
            f"{timedelta(seconds=int(seconds))} [H:MM:SS] video.\n"
        )
        for index in indices:
            markup += "\nFrame from {:02d}:{:02d}:".format(*divmod(int(index / video.rate), 60)) + _OVERVIEW
        resizes = [_scaled(video.size, self.frame_edge, multiple=2), self.smallest_view]
        return VideoPlan(indices, self.planned(resizes, [self.smallest_view]), markup + "\n\n")


def _scaled(shape: Size, long: int, multiple: int) -> Size:
    aspect = shape[0] / shape[1]
    short = int(long / aspect if aspect >= 1 else long * aspect)
    short = max(1, math.ceil(short / multiple) * multiple)
    return (long, short) if aspect >= 1 else (short, long)


ARCHITECTURES = [
    Architecture(model_type, title, partial(describe, title, processor), partial(_processor_files, prefix))
    for model_type, title, processor, prefix in (
        ("idefics3", "SmolVLM", SmolVLMProcessor, "Idefics3"),
        ("smolvlm", "SmolVLM2", SmolVLM2Processor, "SmolVLM"),
    )
]
