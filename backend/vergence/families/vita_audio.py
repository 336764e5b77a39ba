"""Describes VITA-1.5's audio encoder. Its weights are in the checkpoint's shards, but config.json only names it."""

from pathlib import Path

import yaml

from ..checkpoint import Checkpoint, Fields
from ..errors import SetupError, one_line
from ..models.encoders.audio import AudioSpec
from ..models.encoders.fbank import FilterBank

ORIGINAL_CONFIG = "origin_config.json"  # where the demo's copy steps leave the published config.json
_BESIDE = "audio-encoder*/train.yaml"
_POSITIONS, _ADAPTER_KERNEL = 5000, 5


def audio_spec(checkpoint: Checkpoint, decoder_width: int) -> AudioSpec:
    """From train.yaml or, failing that, from the sections that the demo's copy steps put in config.json."""
    file = train_yaml(checkpoint)
    spec = _from_training(_read(file), decoder_width) if file else _from_demo(checkpoint, decoder_width)
    if spec.width % (4 * spec.heads):
        raise SetupError(
            f"The audio encoder's width, {spec.width}, is not a multiple of 4 times its {spec.heads} heads."
        )
    return spec


def _named(checkpoint: Checkpoint) -> str:
    published = checkpoint.fields(ORIGINAL_CONFIG, optional=True).overlaid(checkpoint.config)
    return published.get("mm_audio_encoder", str, "")


def train_yaml(checkpoint: Checkpoint) -> Path | None:
    """None where the demo's config.json has to stand in for it."""
    if checkpoint.has(file := str(Path(_named(checkpoint)).expanduser() / "train.yaml")):
        return checkpoint.path(file)
    checkpoint.fetch([_BESIDE])
    if beside := checkpoint.glob(_BESIDE):
        return checkpoint.path(beside[0])
    return None if "audio_config" in checkpoint.config.values else _named_train_yaml(checkpoint)


def _named_train_yaml(checkpoint: Checkpoint) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(_named(checkpoint), "train.yaml"))
    except Exception as error:  # the hub's client raises its own, httpx's and the file system's
        raise SetupError(
            f"{checkpoint.name} has no {_BESIDE}, and neither has {_named(checkpoint)!r}, which its config.json names "
            "as mm_audio_encoder.",
            "Copy that folder from the original checkpoint.",
        ) from error


def _read(file: Path) -> Fields:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # the published file lists 17,677 words
    try:
        values = yaml.load(file.read_bytes(), loader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise SetupError(f"{file} cannot be read as YAML: {one_line(error)}.") from error
    if not isinstance(values, dict):
        raise SetupError(f"{file} should hold a YAML mapping.")
    return Fields(values, "train.yaml")


def _from_training(config: Fields, decoder_width: int) -> AudioSpec:
    data, adapter, encoder = (config.section(f"{name}_conf") for name in ("dataset", "model", "encoder"))
    blocks, bank = encoder.section("para_conf").section("transformer"), data.section("fbank_conf")
    adapter.require(adpter_type="subsampling", activation_func="gelu", norm="layer")
    encoder.section("overview_conf").require(**{"encoder-layer-config": "subsampling-transformer"})
    # Its chunk masks are for training. The published code draws them at inference too, by mistake; we attend fully.
    blocks.require(
        **{
            "transformer-input-layer": "linear",
            "transformer-pos-enc-class": "rel-enc",
            "transformer-normalize-before": True,
            "transformer-concat-after": False,
            "transformer-positionwise-layer-type": "linear",
        }
    )
    return AudioSpec(
        bank=_bank(bank, data.section("resample_conf").count("resample_rate")),
        dither=bank.get("dither", float),
        layers=blocks.count("transformer-num-blocks"),
        width=blocks.count("transformer-attention-dim"),
        heads=blocks.count("transformer-attention-heads"),
        mlp_width=blocks.count("transformer-linear-units"),
        positions=_POSITIONS,
        adapter_kernel=adapter.count("kernel_size", _ADAPTER_KERNEL),
        out_width=decoder_width,
    )


def _from_demo(checkpoint: Checkpoint, decoder_width: int) -> AudioSpec:
    """The extractor's file repeats the mean and the deviation. The shards' are used, and only once."""
    blocks = checkpoint.config.section("audio_config")
    bank = checkpoint.fields("feature_extractor/preprocessor_config.json", optional=True)
    blocks.require(hidden_act="relu", normalize_before=True, concat_after=False, use_relative_pe=True)
    blocks.require(layer_norm_eps=1e-5, qk_normalization=False)
    return AudioSpec(
        bank=_bank(bank, bank.count("sampling_rate", 16000)),
        dither=bank.get("dither", float, 1.0),
        layers=blocks.count("num_hidden_layers"),
        width=blocks.count("hidden_size"),
        heads=blocks.count("num_attention_heads"),
        mlp_width=blocks.count("intermediate_size"),
        positions=blocks.count("max_position_embeddings", _POSITIONS),
        adapter_kernel=_ADAPTER_KERNEL,
        out_width=decoder_width,
    )


def _bank(fields: Fields, rate: int) -> FilterBank:
    window, hop = (rate * fields.count(name, ms) // 1000 for name, ms in (("frame_length", 25), ("frame_shift", 10)))
    return FilterBank(rate, window, hop, fields.count("num_mel_bins", 80))
