"""Writes a processor's missing settings from config.json and the values that the family's publisher uses."""

from collections.abc import Callable
from typing import Any

from vergence.checkpoint import Fields
from vergence.errors import SetupError
from vergence.families import family_of

from .draft import Draft

_IMAGES, _VIDEO, _PROCESSOR = "preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"
_SECTIONS = {_IMAGES: "image_processor", _VIDEO: "video_processor"}  # where newer releases keep them in _PROCESSOR
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
Files = dict[str, dict[str, Any]]


def supply_processor_files(draft: Draft) -> None:
    recipe = _RECIPES.get(draft.config.get("model_type", str, "?"))
    saved = draft.fields(_PROCESSOR, optional=True)
    files = recipe(draft) if recipe else {}
    for file, values in files.items():
        if draft.has(file) or (file in _SECTIONS and saved.section(_SECTIONS[file]).values):
            continue
        is_needed = not _describable(draft)
        draft.put(file, values)
        if draft.unreadable & {file, _PROCESSOR}:  # only a stand-in, so that the other checks can go on
            continue
        harm = "." if is_needed else ". Vergence does without it, but other loaders need it."
        change = f"Write {file} from config.json and the publisher's usual values."
        if "im_start" in values and "auto_map" not in values:
            change += " transformers also needs the processor's two .py files, which --overlay can add."
        draft.mended("error" if is_needed else "warning", f"{file} is missing{harm}", change)


def _describable(draft: Draft) -> bool:
    try:
        family_of(draft)
    except SetupError:
        return False
    return True


def _qwen_patches(config: Fields, patch: int) -> dict[str, Any]:
    vision = config.section("vision_config")
    return {
        "patch_size": vision.count("patch_size", patch),
        "temporal_patch_size": vision.count("temporal_patch_size", 2),
        "merge_size": vision.count("spatial_merge_size", 2),
    }


def _qwen2(processor: str) -> Callable[[Draft], Files]:
    classes = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": processor}
    limits = {"min_pixels": 3136, "max_pixels": 12_845_056}
    return lambda draft: {_IMAGES: limits | _qwen_patches(draft.config, 14) | _CLIP | classes}


def _qwen3(draft: Draft) -> Files:
    shared = _qwen_patches(draft.config, 16) | _HALVES | {"processor_class": "Qwen3VLProcessor"}
    images = {"size": {"shortest_edge": 2**16, "longest_edge": 2**24}, "image_processor_type": "Qwen2VLImageProcessor"}
    video = {
        "size": {"shortest_edge": 4096, "longest_edge": 25_165_824},
        "video_processor_type": "Qwen3VLVideoProcessor",
    }
    return {_IMAGES: shared | images, _VIDEO: shared | video}


def _smolvlm(prefix: str) -> Callable[[Draft], Files]:
    def files(draft: Draft) -> Files:
        vision, processor = draft.config.section("vision_config"), {"processor_class": f"{prefix}Processor"}
        tile = vision.count("image_size", 224)
        side = tile // vision.count("patch_size", 32) // draft.config.count("scale_factor", 2)
        images = {
            **{"size": {"longest_edge": 4 * tile}, "max_image_size": {"longest_edge": tile}, "resample": 1},
            **{"do_image_splitting": True, "image_processor_type": f"{prefix}ImageProcessor"},
        }
        return {_IMAGES: images | _HALVES | processor, _PROCESSOR: {"image_seq_len": side**2} | processor}

    return files


def _minicpm(draft: Draft) -> Files:
    config = draft.config.overlaid(draft.config.section("slice_config"))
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
    if draft.has("processing_minicpmv.py") and draft.has("image_processing_minicpmv.py"):
        values["auto_map"] = {
            "AutoProcessor": "processing_minicpmv.MiniCPMVProcessor",
            "AutoImageProcessor": "image_processing_minicpmv.MiniCPMVImageProcessor",
        }
    return {_IMAGES: values}


_RECIPES: dict[str, Callable[[Draft], Files]] = {
    "qwen2_vl": _qwen2("Qwen2VLProcessor"),
    "qwen2_5_vl": _qwen2("Qwen2_5_VLProcessor"),
    "qwen3_vl": _qwen3,
    "idefics3": _smolvlm("Idefics3"),
    "smolvlm": _smolvlm("SmolVLM"),
    "minicpmv": _minicpm,
}
