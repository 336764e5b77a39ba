"""MiniCPM-V 2 and 2.6: an image is an overview and up to nine slices, each resampled to the same number of tokens."""

import math
import re
from dataclasses import replace
from typing import Any

from PIL import Image

from ..checkpoint import Checkpoint, Fields
from ..errors import RequestError, SetupError
from ..inputs.text.chat_format import SLOT, VIEW, ChatFormat, Template, message, words
from ..inputs.text.messages import Turn, media_of
from ..inputs.vision import (
    Footage,
    ImagePlan,
    PixelRange,
    Size,
    VideoPlan,
    VisionProcessor,
    evenly_spaced,
    padding_for,
    tiles_of,
)
from ..models.decoder.spec import DecoderNames
from ..models.encoders.vision_spec import PositionTable, Resampler, VisionNames, VisionSpec
from ..parsing.boxes import Grounding
from . import configs
from .family import Architecture, Family, Files, OwnCode

_NAMES = DecoderNames(body="llm.model.", head="llm.lm_head")
_MOST_FRAMES, _FRAME_SLICES = 64, 2  # as in the model card's video example
_TYPED_MARK = re.compile("(?<=[<\ud800-\udbff])(?=(AI|用户)>)")  # just after its "<", which may be escaped
_TIMM_TOWER = "vit_so400m_patch14_siglip_384"


def describe(checkpoint: Checkpoint) -> Family:
    version = checkpoint.config.values.get("version", 2.0)
    if version not in (2.0, 2.6):
        raise SetupError(f"MiniCPM-V {version} is not supported; versions 2 and 2.6 are.")
    return _version_2_6(checkpoint) if version == 2.6 else _version_2(checkpoint)


def _processor_files(checkpoint: Checkpoint) -> Files:
    config = checkpoint.config.overlaid(checkpoint.config.section("slice_config"))
    values: dict[str, Any] = {
        **{"image_processor_type": "MiniCPMVImageProcessor", "processor_class": "MiniCPMVProcessor"},
        "max_slice_nums": config.count("max_slice_nums", 9),
        "scale_resolution": config.count("scale_resolution", 448),
        "patch_size": config.count("patch_size", 14),
        "image_feature_size": config.count("query_num", 64),
        **{"im_start": "<image>", "im_end": "</image>", "slice_start": "<slice>", "slice_end": "</slice>"},
        **{"unk": "<unk>", "norm_mean": [0.5] * 3, "norm_std": [0.5] * 3},
    }
    if version := config.values.get("version"):
        values |= {"version": version, "slice_mode": config.get("slice_mode", bool, True), "use_image_id": True}
        values |= {"im_id_start": "<image_id>", "im_id_end": "</image_id>"}
    if checkpoint.has("processing_minicpmv.py") and checkpoint.has("image_processing_minicpmv.py"):
        values["auto_map"] = {
            "AutoProcessor": "processing_minicpmv.MiniCPMVProcessor",
            "AutoImageProcessor": "image_processing_minicpmv.MiniCPMVImageProcessor",
        }
    return {configs.IMAGE_FILE: values}


def _own_code(checkpoint: Checkpoint) -> OwnCode:
    name = "MiniCPM-V 2.6" if "vision_config" in checkpoint.config.values else "MiniCPM-V 2"
    return OwnCode(name, "transformers==4.40.0 timm==0.9.10 sentencepiece")


ARCHITECTURES = [Architecture("minicpmv", "MiniCPM-V 2 and 2.6", describe, _processor_files, _own_code)]


def _version_2_6(checkpoint: Checkpoint) -> Family:
    config, vision = checkpoint.config, checkpoint.config.section("vision_config")
    tied = config.get("tie_word_embeddings", bool, False)
    decoder = configs.llama_like(config, theta=10_000.0, eps=1e-6, qkv_bias=True, tied=tied, has_window_switch=True)
    settings, notes = _settings(checkpoint)
    width, patch = vision.count("hidden_size", 1152), vision.count("patch_size", 14)
    spec = VisionSpec(
        layers=vision.count("num_hidden_layers", 27) - config.get("drop_vision_last_layer", bool, True),
        width=width,
        heads=configs.heads(vision, "num_attention_heads", of=width, default=16),
        mlp_width=vision.count("intermediate_size", 4304),
        activation=configs.activation(vision, "hidden_act", "gelu_pytorch_tanh"),
        eps=vision.get("layer_norm_eps", float, 1e-6),
        patch=patch,
        connector=_resampler(config, settings, patch, query_positions=False),
        positions=PositionTable(vision.count("image_size", 980) // patch, "buckets"),
        **_normalisation(settings),
    )
    processor = NumberedSliceProcessor(spec, configs.siglip_names("vpm", connector="resampler"), settings)
    return Family("MiniCPM-V 2.6", decoder, _NAMES, ChatML(), processor, notes=notes)


def _version_2(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    if not config.get("vision_encoder", str).startswith(_TIMM_TOWER):
        raise SetupError(f"config.json: only the vision_encoder {_TIMM_TOWER} is supported.")
    tied = config.get("tie_word_embeddings", bool, True)
    decoder = configs.llama_like(config, theta=10_000.0, eps=1e-6, qkv_bias=False, tied=tied, has_window_switch=True)
    decoder = replace(
        decoder,
        embedding_scale=config.get("scale_emb", float, 1.0),
        branch_scale=config.get("scale_depth", float, 1.0) / math.sqrt(decoder.layers),
        logit_scale=config.count("dim_model_base", 1) / decoder.width,
    )
    settings, notes = _settings(checkpoint)
    spec = VisionSpec(
        layers=27 - config.get("drop_vision_last_layer", bool, True),
        width=1152,
        heads=16,
        mlp_width=4304,
        activation="gelu",
        eps=1e-6,
        patch=14,
        connector=_resampler(config, settings, 14, query_positions=True),
        positions=PositionTable(27, "bicubic"),
        **_normalisation(settings),
    )
    names = VisionNames("vpm.patch_embed.proj", "vpm.blocks", ("resampler",), "vpm.norm", positions="vpm.pos_embed")
    vision = SliceProcessor(spec, names, settings)
    return Family("MiniCPM-V 2", decoder, _NAMES, Plain(), vision, notes=notes, tower_from_tensors=True)


def _settings(checkpoint: Checkpoint) -> tuple[Fields, tuple[str, ...]]:
    own = checkpoint.config.overlaid(checkpoint.config.section("slice_config"))
    if checkpoint.has(configs.IMAGE_FILE):
        return own.overlaid(checkpoint.fields(configs.IMAGE_FILE)), ()
    return own, ("There is no preprocessor_config.json, so the slicing settings are taken from config.json.",)


def _normalisation(settings: Fields) -> configs.Normalisation:
    renamed = {f"image_{name}": settings.values.get(f"norm_{name}") for name in ("mean", "std")}
    return configs.normalisation(Fields(renamed, settings.file), [0.5] * 3, [0.5] * 3)


def _resampler(config: Fields, settings: Fields, patch: int, query_positions: bool) -> Resampler:
    # Snapping a view's sides to whole patches adds less than half to its area.
    most_patches = 3 * (settings.count("scale_resolution", 448) // patch + 1) ** 2 // 2
    return Resampler(config.count("hidden_size"), config.count("query_num", 64), most_patches, query_positions)


class ChatML(ChatFormat):
    tokenizer_class = "Qwen2Tokenizer"
    needed = ("<unk>", "<image>", "</image>", "<slice>", "</slice>", "<image_id>", "</image_id>")
    stop_tokens, penalises_prompt = ("<|im_end|>", "<|endoftext|>"), False
    grounding = Grounding(1000)

    def write(self, turns: list[Turn], template: Template) -> str:
        return template([message(turn) | {"content": words(turn, between="\n")} for turn in turns])


class Plain(ChatFormat):
    own_format, tokenizer_class = True, "SentencePiece"
    needed = ("<s>", "<unk>", "<image>", "</image>", "<slice>", "</slice>")
    text_marks, penalises_prompt = ("<AI>", "<用户>"), False
    generation_prompt, grounding = "<AI>", Grounding(1000)

    def write(self, turns: list[Turn], template: Template) -> str:
        if any(turn.role == "system" for turn in turns):
            raise RequestError("MiniCPM-V 2 has no system role. Put that text in the first question.", "messages")
        if (images := len(media_of(turns))) > 1:
            raise RequestError(
                f"MiniCPM-V 2 takes one image in a conversation, not {images}; 2.6 takes several.", "messages"
            )
        text = "<s>"
        for index, turn in enumerate(turns):
            # The turn markers are ordinary text, so one that a user typed is broken by a zero-width space.
            said = _TYPED_MARK.sub("\u200b", "\n".join(part for part in turn.parts if isinstance(part, str)))
            text += ("<用户>" if turn.role == "user" else "<AI>") + (f"{SLOT}\n" if images and not index else "") + said
        return text + self.generation_prompt


class SliceProcessor(VisionProcessor):
    placeholder, filter = "<unk>", Image.Resampling.BICUBIC

    def __init__(self, spec: VisionSpec, names: VisionNames, settings: Fields) -> None:
        settings.require(slice_mode=True, patch_size=spec.patch)
        self.spec, self.names, self.side = spec, names, settings.count("scale_resolution", 448)
        self.smallest_view = (self.side, self.side)
        slices = settings.count("max_slice_nums", 9)
        self.own_range = PixelRange(self.least_pixels, self.least_pixels * (slices + (slices > 1)))

    def plan(self, size: Size, pixels: PixelRange) -> ImagePlan:
        """Every view counts as the smallest, although its shape follows the picture's."""
        padding = padding_for(size, (self.side // self.spec.patch) ** 2)  # a view of one row of patches
        shape = padding or size
        grid = self.grid(shape, self._most_slices(pixels), -(-pixels.least // self.least_pixels) - 1)
        if grid is None:
            return self.planned([self.fit(shape)], [self.fit(shape)], padding=padding)
        piece = self.slice_size(shape, grid)
        whole = (piece[0] * grid[0], piece[1] * grid[1])
        return self.planned([whole], [self.fit(shape), *[piece] * math.prod(grid)], grid, padding)

    def cut(self, picture: Image.Image, plan: ImagePlan) -> list[Image.Image]:
        overview = self.resized(picture, plan.views[0], plan.padding)
        if len(plan.views) == 1:
            return [overview]
        return [overview, *tiles_of(self.resized(picture, plan.resizes[0], plan.padding), plan.tiles)]

    def processor_settings(self, plan: ImagePlan, pixels: PixelRange) -> dict[str, object]:
        return {"max_slice_nums": self._most_slices(pixels)}

    def markup(self, plan: ImagePlan, number: int) -> str:
        view = f"<image>{VIEW}</image>"
        return view + (f"<slice>{_rows_of(view, plan)}</slice>" if len(plan.views) > 1 else "")

    def grid(self, size: Size, most: int, least: int = 0) -> tuple[int, int] | None:
        """Columns and rows, of about as many slices as the picture fills."""
        wanted = min(max(math.ceil(size[0] * size[1] / self.side**2), least, 2 * (least > 0)), most)
        counts = [count for count in (wanted - 1, wanted, wanted + 1) if max(2, min(least, most)) <= count <= most]
        grids = [(columns, n // columns) for n in counts for columns in range(1, n + 1) if n % columns == 0]
        if wanted <= 1:
            return None
        return min(grids, key=lambda grid: abs(math.log(size[0] / size[1]) - math.log(grid[0] / grid[1])))

    def slice_size(self, size: Size, grid: tuple[int, int]) -> Size:
        return self.fit((_snap(size[0], grid[0]) // grid[0], _snap(size[1], grid[1]) // grid[1]))

    def fit(self, size: Size) -> Size:
        aspect = size[0] / size[1]
        height = int(self.side / math.sqrt(aspect))
        return _snap(int(height * aspect), self.spec.patch), _snap(height, self.spec.patch)

    def _most_slices(self, pixels: PixelRange) -> int:
        return max(1, pixels.most // self.least_pixels - 1)


class NumberedSliceProcessor(SliceProcessor):
    video_placeholder = "<unk>"

    def __init__(self, spec: VisionSpec, names: VisionNames, settings: Fields) -> None:
        super().__init__(spec, names, settings)
        self.numbered = settings.get("use_image_id", bool, True)

    def markup(self, plan: ImagePlan, number: int) -> str:
        return (f"<image_id>{number}</image_id>" if self.numbered else "") + self._unnumbered(plan)

    def plan_video(
        self, video: Footage, pixels: PixelRange, tokens: int, most_frames: int, fps: float | None = None
    ) -> VideoPlan:
        seconds = evenly_spaced(video, fps)
        count = min(len(seconds), _MOST_FRAMES, most_frames)
        gap = len(seconds) / count
        indices = [seconds[int(index * gap + gap / 2)] for index in range(count)]
        most = min(pixels.most, (_FRAME_SLICES + 1) * self.least_pixels, tokens // count * self.token_pixels)
        frame = self.plan(video.size, bounds := PixelRange(min(pixels.least, most), most))
        settings = self.processor_settings(frame, bounds) | {"use_image_id": False}
        return VideoPlan(indices, frame, "\n".join([self._unnumbered(frame)] * count), settings=settings)

    def _unnumbered(self, plan: ImagePlan) -> str:
        return f"<image>{VIEW}</image>" + (_rows_of(f"<slice>{VIEW}</slice>", plan) if len(plan.views) > 1 else "")


def _rows_of(view: str, plan: ImagePlan) -> str:
    return "\n".join([view * plan.tiles[0]] * plan.tiles[1])


def _snap(length: int, multiple: int) -> int:
    return max(round(length / multiple), 1) * multiple
