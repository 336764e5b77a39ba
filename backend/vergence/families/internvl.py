"""InternVL2: an image is a grid of square tiles followed by a thumbnail. VITA tiles images alike."""

from dataclasses import replace

import numpy as np
from PIL import Image

from ..checkpoint import Checkpoint, Fields
from ..errors import SetupError
from ..inputs.text.chat_format import VIEW, ChatFormat, Template, with_media_on_lines
from ..inputs.text.messages import Turn
from ..inputs.vision import ImagePlan, PixelRange, Size, VisionProcessor, tiles_of
from ..models.decoder.spec import DecoderNames
from ..models.encoders.vision_spec import Merger, PositionTable, VisionNames, VisionSpec
from ..parsing.boxes import Grounding
from . import configs
from .family import Architecture, Family, OwnCode

_NAMES = DecoderNames(
    body="language_model.model.",
    head="language_model.output",
    embedding="tok_embeddings",
    attention_norm="attention_norm",
    qkv=("attention.wqkv",),
    qkv_by_group=True,
    attention_out="attention.wo",
    mlp_norm="ffn_norm",
    mlp_in=("feed_forward.w1", "feed_forward.w3"),
    mlp_out="feed_forward.w2",
)
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# OpenGVLab's own, which the model was trained with.
_SYSTEM = "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。"


def describe(checkpoint: Checkpoint) -> Family:
    config, text, vision = checkpoint.config, *map(checkpoint.config.section, ("llm_config", "vision_config"))
    if (kind := text.get("model_type", str)) != "internlm2":
        raise SetupError(
            f"This InternVL has a {kind} language model.", "Vergence runs those with InternLM2, as the 8B has."
        )
    config.require(ps_version="v2", select_layer=-1, template="internlm2-chat", use_backbone_lora=0, use_llm_lora=0)
    config.require(force_image_size=vision.count("image_size", 448))
    text.require(bias=False)
    if "dynamic" in text.section("rope_scaling").values.values():  # it acts only beyond the context, where we never go
        text = Fields(text.values | {"rope_scaling": None}, text.file)
    tied = text.get("tie_word_embeddings", bool, False)
    decoder = configs.llama_like(text, theta=10_000.0, eps=1e-6, qkv_bias=False, tied=tied, has_window_switch=True)
    names = intern_vit_names("vision_model", connector=("mlp1.0", "mlp1.1", "mlp1.3"))
    processor = InternVLProcessor(intern_vit(vision, Merger(2, (decoder.width,) * 2, norm_eps=1e-5)), names, config)
    return Family("InternVL2", decoder, _NAMES, InternChat(), processor)


def _reference_tiles(checkpoint: Checkpoint, picture: Image.Image, settings: dict[str, object]) -> np.ndarray:
    """InternVL2 keeps its tiling in its model card. This is the processor of transformers' own InternVL."""
    import transformers
    from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

    config = checkpoint.config
    side = config.count("force_image_size", config.section("vision_config").count("image_size", 448))
    processor = transformers.GotOcr2ImageProcessorPil(
        size={"height": side, "width": side},
        image_mean=IMAGENET_DEFAULT_MEAN,
        image_std=IMAGENET_DEFAULT_STD,
        crop_to_patches=True,
        min_patches=settings.get("min_num", 1),
        max_patches=settings.get("max_num", config.count("max_dynamic_patch", 12)),
    )
    return processor(picture, return_tensors="np")["pixel_values"]


_PACKAGES = "transformers==4.40.0 timm==0.9.10 sentencepiece==0.2.0 protobuf einops"
_OWN_CODE = OwnCode("InternVL2", _PACKAGES, tiles=_reference_tiles)
ARCHITECTURES = [Architecture("internvl_chat", "InternVL2", describe, own_code=lambda checkpoint: _OWN_CODE)]


def intern_vit(config: Fields, connector: Merger) -> VisionSpec:
    config.require(norm_type="layer_norm", qk_normalization=False, qkv_bias=True)
    width, patch = config.count("hidden_size"), config.count("patch_size", 14)
    return VisionSpec(
        layers=config.count("num_hidden_layers"),
        width=width,
        heads=configs.heads(config, "num_attention_heads", of=width),
        mlp_width=config.count("intermediate_size"),
        activation=configs.activation(config, "hidden_act", "gelu"),
        eps=config.get("layer_norm_eps", float, 1e-6),
        patch=patch,
        connector=connector,
        scale=1 / 255,
        mean=_IMAGENET_MEAN,
        std=_IMAGENET_STD,
        positions=PositionTable(config.count("image_size", 448) // patch, "exact"),
        class_token=True,
    )


def intern_vit_names(tower: str, connector: tuple[str, ...]) -> VisionNames:
    names = VisionNames(f"{tower}.embeddings.patch_embedding", f"{tower}.encoder.layers", connector)
    return replace(
        names,
        positions=f"{tower}.embeddings.position_embedding",
        class_token=f"{tower}.embeddings.class_embedding",
        branch_scales=("ls1", "ls2"),
    )


class InternChat(ChatFormat):
    """The published chat code's format, which differs from the chat template in the same folder."""

    own_format, tokenizer_class, penalises_prompt = True, "SentencePiece", False
    needed, stop_tokens = ("<s>", "<|im_start|>", "<img>", "</img>", "<IMG_CONTEXT>"), ("<|im_end|>",)
    reserved = ("<unk>", "<|plugin|>", "<|interpreter|>", "<|action_start|>", "<|action_end|>")
    text_marks, generation_prompt, grounding = ("<image>",), "<|im_start|>assistant\n", Grounding(1000)

    def write(self, turns: list[Turn], template: Template) -> str:
        turns = turns if turns[0].role == "system" else [Turn("system", [_SYSTEM]), *turns]
        text = "".join(f"<|im_start|>{turn.role}\n{with_media_on_lines(turn)}<|im_end|>" for turn in turns)
        return f"<s>{text}{self.generation_prompt}"


class TileProcessor(VisionProcessor):
    filter = Image.Resampling.BICUBIC

    def __init__(self, spec: VisionSpec, names: VisionNames, config: Fields) -> None:
        assert spec.positions
        config.require(downsample_ratio=0.5, use_thumbnail=True)
        self.spec, self.names, self.tile = spec, names, spec.positions.side * spec.patch
        self.smallest_view = (self.tile, self.tile)
        tiles = [config.count("min_dynamic_patch", 1), config.count("max_dynamic_patch", 12)]
        views = [count + (count > 1) for count in tiles] if config.get("dynamic_image_size", bool, True) else [1, 1]
        self.own_range = PixelRange(*(count * self.least_pixels for count in views))

    def plan(self, size: Size, pixels: PixelRange) -> ImagePlan:
        """The grid nearest in shape. Of two that are equally near, the larger if the picture fills half of it."""
        best, gap = (1, 1), float("inf")
        for count in self._tile_counts(pixels):
            for grid in [(columns, count // columns) for columns in range(1, count + 1) if count % columns == 0]:
                distance = abs(size[0] / size[1] - grid[0] / grid[1])
                if distance < gap or (distance == gap and 2 * size[0] * size[1] > count * self.least_pixels):
                    best, gap = grid, distance
        views = [self.smallest_view] * (best[0] * best[1] + (best != (1, 1)))
        return self.planned([(best[0] * self.tile, best[1] * self.tile)], views, best)

    def cut(self, picture: Image.Image, plan: ImagePlan) -> list[Image.Image]:
        tiles = tiles_of(self.resized(picture, plan.resizes[0]), plan.tiles)
        return tiles if len(tiles) == 1 else [*tiles, self.resized(picture, self.smallest_view)]

    def processor_settings(self, plan: ImagePlan, pixels: PixelRange) -> dict[str, object]:
        return {"min_num": self._tile_counts(pixels)[0], "max_num": self._tile_counts(pixels)[-1]}

    def _tile_counts(self, pixels: PixelRange) -> range:
        """The thumbnail counts as a view."""
        most, least = max(1, pixels.most // self.least_pixels - 1), -(-pixels.least // self.least_pixels)
        return range(min(max(least - 1, min(least, 2)), most), most + 1)


class InternVLProcessor(TileProcessor):
    placeholder = "<IMG_CONTEXT>"

    def markup(self, plan: ImagePlan, number: int) -> str:
        return f"<img>{VIEW * len(plan.views)}</img>"
