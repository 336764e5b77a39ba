"""Tiny random checkpoints of transformers' image-and-text architectures, made from their default configs.

Depths and widths shrink. Pictures keep their sizes, so that a default processor fits its default tower.
"""

import inspect
import re

import transformers
from transformers.models.auto import image_processing_auto, modeling_auto, processing_auto, video_processing_auto

from support import tiny
from support.reference import Reference

CLASSES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
TEMPLATE = tiny.QWEN_TEMPLATE.replace("'<|vision_start|><|' + p.type + '_pad|><|vision_end|>'", "'IMAGE'")
_WIDTH, _TOWER_WIDTH, _VOCABULARY = 64, 32, 400
_TEXT = {
    **{"vocab_size": _VOCABULARY, "hidden_size": _WIDTH, "intermediate_size": 96, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 32768},
}
_TOWER = {
    **dict.fromkeys(("hidden_size", "embed_dim", "output_channels"), _TOWER_WIDTH),
    **dict.fromkeys(("intermediate_size", "mlp_dim", "projection_intermediate"), 48),
    **dict.fromkeys(("num_hidden_layers", "depth", "num_attention_heads", "num_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("out_hidden_size", "projection_dim"), _WIDTH),
    **{"head_dim": 16, "global_attn_indexes": [1], "fullatt_block_indexes": [1], "vocab_size": 40},
}
_CLIP = {"patch_size": 14, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
_AT_336 = {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}}
_SMALL_TILES = {
    "size": {"height": 56, "width": 56},
    "image_grid_pinpoints": [[56, 112], [112, 56], [112, 112], [168, 112]],
}
_GEMMA4_TEXT = tiny.GEMMA4_TEXT | {"vocab_size_per_layer_input": _VOCABULARY}
_MINICPM = {
    "text": {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_hidden_layers": 4, "head_dim": 64},
    "tower": {"patch_size": 14, "image_size": 980, "insert_layer_id": 0},
    "config": {"insert_layer_id": 0},
}
# Where the defaults of a config, an image processor and a processor do not fit each other, or are slow.
_SETTINGS = {
    "deepseek_vl": {"tower": {"image_size": 384}},
    "deepseek_vl_hybrid": {"vision_config": {"image_size": 384}, "high_res_vision_config": {"num_pos_feats": 16}},
    "llava_onevision1_5": {"images": {"temporal_patch_size": 1}},
    **dict.fromkeys(("minicpm_ocr", "minicpmv4_6", "minicpmv4_7"), _MINICPM),
    "ovis2": {
        "tower": {"image_size": 56},
        "config": {"hidden_size": _WIDTH, "vocab_size": _VOCABULARY},
        "images": {"size": {"height": 56, "width": 56}},
        "processor": {"image_seq_length": 16},
    },
    "video_llama_3": {"tower": {"patch_size": 14}},
    "gemma3": {
        "text": tiny.GEMMA3_TEXT,
        "tower": {"image_size": 84, "patch_size": 7},
        "config": {"mm_tokens_per_image": 36},
        "images": {"size": {"height": 84, "width": 84}},
        "processor": {"image_seq_length": 36},
    },
    "gemma4": {"text": _GEMMA4_TEXT, "config": {"vision_config": {}}, "images": {"max_soft_tokens": 70}},
    "internvl": {
        "tower": {"image_size": [56, 56]},
        "images": {"size": {"height": 56, "width": 56}},
        "processor": {"image_seq_length": 4},
    },
    "llava": {"images": _AT_336, "processor": _CLIP},
    "llava_next": {"images": _AT_336, "processor": _CLIP},
    "llava_next_video": {"images": _AT_336, "processor": _CLIP},
    "llava_onevision": {
        "tower": {"image_size": 56},
        "config": {"image_grid_pinpoints": _SMALL_TILES["image_grid_pinpoints"]},
        "images": _SMALL_TILES,
        "processor": {"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
    },
    "mistral3": {"images": {"size": {"longest_edge": 448}}, "processor": {"patch_size": 14, "spatial_merge_size": 2}},
    "video_llava": {"processor": _CLIP},
    "vipllava": {"config": {"vision_feature_layers": [-2, -1]}, "images": _AT_336, "processor": _CLIP},
}


class Canonical(Reference):
    """By the way that transformers' documentation shows, with Pillow's resize."""

    def inputs(self, messages):
        made = self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        return made.to(self.model.device, self.model.dtype)


def build(model_type, folder, **changes):
    """`changes` add to the `text`, `tower`, `config`, `images` or `processor` settings."""
    if model_type in tiny.BUILDERS:
        return tiny.BUILDERS[model_type](folder)
    settings = _SETTINGS.get(model_type, {})

    def given(part):
        return settings.get(part, {}) | changes.get(part, {})

    processor = _processor(model_type, given("images"), given("processor"))
    config = _config(model_type, processor, given)
    tiny.save(getattr(transformers, CLASSES[model_type]), config, folder)
    return processor.save_pretrained(folder)


def _processor(model_type, images, settings):
    kind = getattr(transformers, processing_auto.PROCESSOR_MAPPING_NAMES[model_type])
    source, keywords = inspect.getsource(kind), inspect.signature(kind.__init__).parameters
    # The tokens that it asks its tokenizer for by name, and those that it spells itself.
    named = set(re.findall(r"""tokenizer(?:\.|, ")(\w+_token)(?:_id)?\b""", source)) - {
        "bos_token",
        "eos_token",
        "pad_token",
    }
    spelled = re.findall(r"<[\w|/]+>|\[IMG\w*\]", source)
    extras = {name: f"<{name}>" for name in sorted(named)}
    specials = list(dict.fromkeys([*tiny.QWEN_TOKENS[:3], "<s>", *spelled]))
    parts = {"tokenizer": tiny.tokenizer(specials, bos_token="<s>", extra_special_tokens=extras)}
    image_kind = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES[model_type]
    image_kind = image_kind.get("torchvision") or image_kind["pil"]
    parts["image_processor"] = getattr(transformers, image_kind)(**images)
    if "video_processor" in keywords:
        video_kind = video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES[model_type]
        parts["video_processor"] = getattr(
            transformers, video_kind["torchvision"] if isinstance(video_kind, dict) else video_kind
        )()
    if "feature_extractor" in keywords:
        parts["feature_extractor"] = transformers.Gemma4AudioFeatureExtractor()
    processor = kind(**parts, **settings)
    processor.chat_template = TEMPLATE.replace("IMAGE", str(processor.image_token))
    return processor


def _config(model_type, processor, given):
    kind, words = type(transformers.AutoConfig.for_model(model_type)), processor.tokenizer
    default = kind(**(others := given("config")))
    values = {
        name: value
        for name, value in default.to_diff_dict().items()
        if name not in ("model_type", "transformers_version")
    }
    for name in kind.sub_configs:
        if (section := getattr(default, name, None)) is None:
            continue
        own = {key: value for key, value in section.to_dict().items() if key not in ("layer_types", "per_layer_config")}
        if name == "text_config":
            ends = dict.fromkeys(("eos_token_id", "pad_token_id"), words.eos_token_id) | {
                "bos_token_id": words.bos_token_id
            }
            values[name] = own | _TEXT | ends | given("text")
        else:
            values[name] = (
                own | {key: value for key, value in _TOWER.items() if key in own} | given("tower") | given(name)
            )
    config = kind(**values | {key: value for key, value in others.items() if key not in kind.sub_configs})
    for name in config.to_dict():
        if name.endswith("_token_id") and (token := getattr(words, name.removesuffix("_id"), None)):
            setattr(config, name, words.convert_tokens_to_ids(token))
    repeated = {"gemma3": "<image_token>", "ovis2": "<IMG_ATOM>"}.get(model_type, str(processor.image_token))
    config.image_token_id = words.convert_tokens_to_ids(repeated)
    if model_type == "ovis2":
        marks = [f"<IMG_{name}>" for name in ("START", "GRID", "COL", "ROW", "END")]
        config.visual_indicator_token_ids = words.convert_tokens_to_ids(marks)
    return config
