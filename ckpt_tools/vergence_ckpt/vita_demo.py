"""The copy and patch steps of VITA's demo, with the checkpoint's own values in the files that it lays on top."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from vergence.checkpoint import json_object
from vergence.errors import SetupError
from vergence.families.family import Family
from vergence.families.vita import is_demo_copy, vision_config
from vergence.families.vita_audio import train_yaml
from vergence.models.encoders.audio import AudioSpec

from .draft import Draft
from .values import Reader

_ORIGIN, _EXTRACTOR = "origin_config.json", "feature_extractor/preprocessor_config.json"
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


def keep_original(draft: Draft) -> None:
    """Before anything is mended. An overlay may hold the demo's own config.json, or a corrected original."""
    if draft.has(_ORIGIN):
        return
    for path in (draft.path("config.json"), draft.folder / "config.json"):
        with suppress(SetupError):  # the checks will name it
            if json_object(path, path.read_bytes).get("model_type") == "vita-Qwen2":
                draft.put(_ORIGIN, path)
                draft.changes.append(f"Keep the original config.json as {_ORIGIN}.")
                return


def write_demo_files(draft: Draft, family: Family) -> None:
    assert family.audio
    if not draft.has(_EXTRACTOR) and not draft.inventory.remote:
        draft.put(_EXTRACTOR, _extractor(draft, family.audio))
        draft.changes.append(f"Write {_EXTRACTOR}, with the checkpoint's filter bank and CMVN values.")
    if not draft.has("preprocessor_config.json"):
        draft.put("preprocessor_config.json", _image_settings(family))
        draft.changes.append("Write the demo's preprocessor_config.json.")
    if not is_demo_copy(draft.config):
        draft.put("config.json", _config(draft, family, family.audio))
        draft.changes.append("Write the demo's config.json from the checkpoint's values.")


def _config(draft: Draft, family: Family, audio: AudioSpec) -> dict[str, Any]:
    own, dtype = draft.config.values, {"torch_dtype": draft.declared_dtype()}
    text = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
    return {
        "architectures": ["Qwen2ForConditionalGeneration"],
        "auto_map": {"AutoConfig": "configuration_qwen2_multimodal.Qwen2MultiModalConfig"},
        **{"image_token_index": 51000, "audio_token_index": 51001},  # the demo's placeholders; Vergence uses neither
        **{"downsample_ratio": 0.5, "use_thumbnail": True, "vision_feature_layer": -1, **_TILING, **dtype},
        **{key: own[key] for key in _KEPT_KEYS if key in own},
        "text_config": text | {key: own[key] for key in _TEXT_KEYS if key in own} | dtype,
        "vision_config": _vision(draft, family) | dtype,
        "audio_config": _audio(audio) | dtype,
    }


def _vision(draft: Draft, family: Family) -> dict[str, Any]:
    assert family.vision
    spec = family.vision.spec
    return {
        **{"architectures": ["InternVisionModel"], "model_type": "intern_vit_6b", "num_channels": 3},
        **{"norm_type": "layer_norm", "qk_normalization": False, "qkv_bias": True, "hidden_act": "gelu"},
        **{"image_size": family.vision.smallest_view[0], "patch_size": spec.patch, "layer_norm_eps": spec.eps},
        **vision_config(draft).values,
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
    assert family.vision
    vision, tile = family.vision, family.vision.smallest_view[0]
    return {
        **{"feature_extractor_type": "CLIPFeatureExtractor", "size": tile, "crop_size": tile},
        **{"do_resize": True, "do_center_crop": True, "do_normalize": True, "resample": vision.filter.value},
        **{"image_mean": vision.spec.mean, "image_std": vision.spec.std},
    }


def _extractor(draft: Draft, spec: AudioSpec) -> dict[str, Any]:
    bank, (means, inverse_deviations) = spec.bank, _cmvn(draft)
    return {
        "feature_extractor_type": "WhaleFeatureExtractor",
        "auto_map": {"AutoFeatureExtractor": "processor_whale.WhaleFeatureExtractor"},
        **{"sampling_rate": bank.rate, "feature_size": bank.bins, "num_mel_bins": bank.bins, "dither": spec.dither},
        **{"frame_length": round(1000 * bank.window / bank.rate), "frame_shift": round(1000 * bank.hop / bank.rate)},
        **{"do_ceptral_normalize": True, "normalize_means": True, "normalize_vars": True, "cmvn_preload": True},  # sic
        **{"padding_side": "right", "padding_value": 0.0, "return_attention_mask": True},
        **{"cmvn_means": means, "cmvn_istds": inverse_deviations},
    }


def _cmvn(draft: Draft) -> list[list[float]]:
    """The shards' values count. global_cmvn has more digits of them, and is taken where it agrees."""
    tensors = [Reader().read(draft.weights[_CMVN + name].stored) for name in ("mean", "istd")]
    stored = np.array([tensor.tolist() for tensor in tensors])
    if (settings := train_yaml(draft)) and (exact := _from_sums(settings.with_name("global_cmvn"))) is not None:  # noqa: SIM102
        if exact.shape == stored.shape and np.allclose(exact, stored, rtol=2**-8, atol=0):  # bfloat16's rounding
            return exact.tolist()
    return stored.tolist()


def _from_sums(path: Path) -> np.ndarray | None:
    with suppress(SetupError, LookupError, TypeError, ValueError), np.errstate(all="ignore"):
        sums = json_object(path, path.read_bytes)
        mean, square = (np.array(sums[key], float) / sums["frame_num"] for key in ("mean_stat", "var_stat"))
        return np.array([mean, 1 / np.sqrt(square - mean**2)])
    return None
