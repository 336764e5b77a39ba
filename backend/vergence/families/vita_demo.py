"""The files that VITA's demo lays over a copy of the checkpoint, written from the checkpoint's own values."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoint import Checkpoint, Fields, json_object
from ..errors import SetupError
from ..inputs.vision import VisionProcessor
from ..models.encoders.audio import AudioSpec
from .configs import IMAGE_FILE
from .family import Family, Files, TensorReader
from .vita_audio import train_yaml

_EXTRACTOR = "feature_extractor/preprocessor_config.json"
_CMVN = "model.audio_encoder.encoder.global_cmvn."
_TEXT_KEYS = (
    *("attention_dropout", "bos_token_id", "eos_token_id", "hidden_act", "hidden_size", "initializer_range"),
    *("intermediate_size", "max_position_embeddings", "max_window_layers", "num_attention_heads", "head_dim"),
    *("num_hidden_layers", "num_key_value_heads", "rms_norm_eps", "rope_theta", "rope_parameters", "rope_scaling"),
    *("sliding_window", "tie_word_embeddings", "use_sliding_window", "vocab_size"),
)
_TILING = {"dynamic_image_size": True, "min_dynamic_patch": 1, "max_dynamic_patch": 12}
_KEPT_KEYS = (
    *_TILING,
    *("tokenizer_model_max_length", "tokenizer_padding_side", "vocab_size", "quantization_config"),
)


def is_demo_copy(config: Fields) -> bool:
    """The demo's copy steps leave a nested config.json with no model type."""
    return config.values.get("architectures") == ["Qwen2ForConditionalGeneration"] and "audio_config" in config.values


def demo_files(checkpoint: Checkpoint, family: Family, tower: Fields, read: TensorReader | None) -> Files:
    """Those that it lacks. The audio extractor's needs the weights, so it is left out without `read`."""
    assert family.audio
    files = {}
    if read and not checkpoint.has(_EXTRACTOR):
        files[_EXTRACTOR] = _extractor(family.audio, *_cmvn(checkpoint, read))
    if not checkpoint.has(IMAGE_FILE):
        files[IMAGE_FILE] = _image_settings(family)
    if not is_demo_copy(checkpoint.config):
        files["config.json"] = _config(checkpoint, family, tower, family.audio)
    return files


def _config(checkpoint: Checkpoint, family: Family, tower: Fields, audio: AudioSpec) -> dict[str, Any]:
    own, dtype = checkpoint.config.values, {"torch_dtype": checkpoint.declared_dtype()}
    text = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
    return {
        "architectures": ["Qwen2ForConditionalGeneration"],
        "auto_map": {"AutoConfig": "configuration_qwen2_multimodal.Qwen2MultiModalConfig"},
        **{"image_token_index": 51000, "audio_token_index": 51001},  # the demo's placeholders; Vergence uses neither
        **{"downsample_ratio": 0.5, "use_thumbnail": True, "vision_feature_layer": -1, **_TILING, **dtype},
        **{key: own[key] for key in _KEPT_KEYS if key in own},
        "text_config": text | {key: own[key] for key in _TEXT_KEYS if key in own} | dtype,
        "vision_config": _vision(family, tower) | dtype,
        "audio_config": _audio(audio) | dtype,
    }


def _vision(family: Family, tower: Fields) -> dict[str, Any]:
    assert isinstance(family.vision, VisionProcessor)
    spec = family.vision.spec
    return {
        **{"architectures": ["InternVisionModel"], "model_type": "intern_vit_6b", "num_channels": 3},
        **{"norm_type": "layer_norm", "qk_normalization": False, "qkv_bias": True, "hidden_act": "gelu"},
        **{"image_size": family.vision.smallest_view[0], "patch_size": spec.patch, "layer_norm_eps": spec.eps},
        **tower.values,
        "auto_map": {"AutoConfig": "configuration_intern_vit.InternVisionConfig"},
    }


def _audio(spec: AudioSpec) -> dict[str, Any]:
    code = {
        "AutoConfig": "configuration_whale.WhaleConfig",
        "AutoFeatureExtractor": "processor_whale.WhaleFeatureExtractor",
    }
    return {
        **{"architectures": ["WhaleAudioModel"], "model_type": "whale", "auto_map": code},
        **{"hidden_size": spec.width, "intermediate_size": spec.mlp_width, "num_hidden_layers": spec.layers},
        **{"num_attention_heads": spec.heads, "input_dim": spec.bank.bins, "max_position_embeddings": spec.positions},
        **{"hidden_act": "relu", "norm_type": "layer_norm", "layer_norm_eps": 1e-5, "normalize_before": True},
        **{"concat_after": False, "use_relative_pe": True, "qk_normalization": False, "qkv_bias": False},
        **{"num_channels": 1, "use_flash_attn": False},
    }


def _image_settings(family: Family) -> dict[str, Any]:
    assert isinstance(family.vision, VisionProcessor)
    vision, tile = family.vision, family.vision.smallest_view[0]
    return {
        **{"feature_extractor_type": "CLIPFeatureExtractor", "size": tile, "crop_size": tile},
        **{"do_resize": True, "do_center_crop": True, "do_normalize": True, "resample": vision.filter.value},
        **{"image_mean": vision.spec.mean, "image_std": vision.spec.std},
    }


def _extractor(spec: AudioSpec, means: list[float], inverse_deviations: list[float]) -> dict[str, Any]:
    bank = spec.bank
    return {
        "feature_extractor_type": "WhaleFeatureExtractor",
        "auto_map": {"AutoFeatureExtractor": "processor_whale.WhaleFeatureExtractor"},
        **{"sampling_rate": bank.rate, "feature_size": bank.bins, "num_mel_bins": bank.bins, "dither": spec.dither},
        **{"frame_length": round(1000 * bank.window / bank.rate), "frame_shift": round(1000 * bank.hop / bank.rate)},
        **{"do_ceptral_normalize": True, "normalize_means": True, "normalize_vars": True, "cmvn_preload": True},  # sic
        **{"padding_side": "right", "padding_value": 0.0, "return_attention_mask": True},
        **{"cmvn_means": means, "cmvn_istds": inverse_deviations},
    }


def _cmvn(checkpoint: Checkpoint, read: TensorReader) -> list[list[float]]:
    """The shards' values count. global_cmvn has more digits of them, and is taken where it agrees."""
    stored = np.array([read(_CMVN + name).tolist() for name in ("mean", "istd")])
    if (settings := train_yaml(checkpoint)) and (exact := _from_sums(settings.with_name("global_cmvn"))) is not None:  # noqa: SIM102
        if exact.shape == stored.shape and np.allclose(exact, stored, rtol=2**-8, atol=0):  # bfloat16's rounding
            return exact.tolist()
    return stored.tolist()


def _from_sums(path: Path) -> np.ndarray | None:
    with suppress(SetupError, LookupError, TypeError, ValueError), np.errstate(all="ignore"):
        sums = json_object(path, path.read_bytes)
        mean, square = (np.array(sums[key], float) / sums["frame_num"] for key in ("mean_stat", "var_stat"))
        return np.array([mean, 1 / np.sqrt(square - mean**2)])
    return None
