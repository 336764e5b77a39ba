"""Readers for the parts of a config that several families share."""

from dataclasses import replace
from typing import TypedDict

from PIL import Image

from vergence_kernels.torch.activation import Activation

from ..checkpoint import PREPARE, Checkpoint, Fields
from ..errors import SetupError
from ..models.decoder.spec import DecoderSpec
from ..models.encoders.vision_spec import VisionNames
from .rope import read_rope

PROCESSOR_FILE = "processor_config.json"
IMAGE_FILE, VIDEO_FILE = "preprocessor_config.json", "video_preprocessor_config.json"
PROCESSOR_SECTIONS = {IMAGE_FILE: "image_processor", VIDEO_FILE: "video_processor"}  # where newer releases keep them
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


def activation(config: Fields, key: str, default: str) -> Activation:
    name = config.get(key, str, default)
    if name not in _ACTIVATIONS:
        raise SetupError(f"{config.file}: the activation {name!r} is not supported; {', '.join(_ACTIVATIONS)} are.")
    return _ACTIVATIONS[name]


def heads(config: Fields, key: str, of: int, default: int | None = None) -> int:
    count = config.count(key, default)
    if of % count:
        raise SetupError(f"{config.file}: {key} = {count} does not divide {of}.")
    return count


def whole_numbers(config: Fields, key: str, default: list[int]) -> tuple[int, ...]:
    values = config.get(key, list, default)
    if not all(type(value) is int for value in values):
        raise SetupError(f"{config.file}: {key!r} should be a list of whole numbers, not {values!r}.")
    return tuple(values)


def with_defaults(config: Fields, **defaults: object) -> Fields:
    """For keys that are left out. A null stays one."""
    return replace(config, values=defaults | config.values)


def without(config: Fields, *keys: str) -> Fields:
    """For keys that the caller honours itself, and a shared reader would refuse."""
    return replace(config, values={key: value for key, value in config.values.items() if key not in keys})


def require_full_attention(config: Fields, context: int, has_window_switch: bool = False) -> None:
    """transformers' masks and cache obey these keys in any model. Qwen2 has a switch that clears its window."""
    config.require(is_causal=True)
    if has_window_switch and config.values.get("use_sliding_window") and _window_cuts(config, context):
        config.refuse("use_sliding_window", "each token attends to all before it")
    if config.values.get("per_layer_config"):
        config.refuse("per_layer_config", "all layers must be alike")
    if kinds := config.get("layer_types", list, []):  # which then decide alone
        if any(kind != "full_attention" for kind in kinds):
            config.refuse("layer_types", "only 'full_attention' is")
    elif not has_window_switch:
        for key in ("sliding_window", "attention_chunk_size"):
            if config.get(key, int, context) < context:
                config.refuse(key, f"each token attends to all before it, in a context of {context:,}")


def _window_cuts(config: Fields, context: int) -> bool:
    """Qwen2's window is 4,096 where the key is left out, and none where it is null."""
    return config.get("sliding_window", int, context if "sliding_window" in config.values else 4096) < context


def llama_like(
    config: Fields,
    *,
    theta: float,
    eps: float,
    qkv_bias: bool,
    tied: bool,
    has_window_switch: bool = False,
    rotary_share: float | None = None,
    interleaved: tuple[int, ...] = (),
) -> DecoderSpec:
    """`theta`, `eps` and the last two are the defaults of the config's class, which a re-saved file may leave out."""
    config.require(attention_bias=False, mlp_bias=False)
    width, query_heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size = config.count("head_dim", width // query_heads)
    rope, context = read_rope(config, head_size, theta, rotary_share, interleaved)
    require_full_attention(config, context, has_window_switch)
    return DecoderSpec(
        layers=config.count("num_hidden_layers"),
        width=width,
        heads=query_heads,
        kv_heads=heads(config, "num_key_value_heads", of=query_heads, default=query_heads),
        head_size=head_size,
        mlp_width=config.count("intermediate_size"),
        vocabulary=config.count("vocab_size"),
        context=context,
        activation=activation(config, "hidden_act", "silu"),
        eps=config.get("rms_norm_eps", float, eps),
        tied=tied,
        qkv_bias=qkv_bias,
        rope=rope,
    )


def image_processor(checkpoint: Checkpoint) -> Fields:
    if not (settings := _nested(checkpoint, IMAGE_FILE)).values:
        checkpoint.require(IMAGE_FILE, PREPARE)
        settings = checkpoint.fields(IMAGE_FILE)
    settings.require(do_resize=True, do_rescale=True, do_normalize=True)
    return settings


def video_processor(checkpoint: Checkpoint) -> Fields:
    """Where transformers looks, in its order."""
    own, shared = (checkpoint.fields(file, optional=True) for file in (VIDEO_FILE, IMAGE_FILE))
    found = (_nested(checkpoint, VIDEO_FILE), own, shared)
    return next((settings for settings in found if settings.values), None) or image_processor(checkpoint)


def _nested(checkpoint: Checkpoint, file: str) -> Fields:
    return checkpoint.fields(PROCESSOR_FILE, optional=True).section(PROCESSOR_SECTIONS[file])


def siglip_names(tower: str, connector: str) -> VisionNames:
    return VisionNames(
        patches=f"{tower}.embeddings.patch_embedding",
        positions=f"{tower}.embeddings.position_embedding.weight",
        blocks=f"{tower}.encoder.layers",
        final_norm=f"{tower}.post_layernorm",
        connector=(connector,),
        attention_norm="layer_norm1",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_out="self_attn.out_proj",
        mlp_norm="layer_norm2",
    )


class Normalisation(TypedDict):
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


def normalisation(settings: Fields, mean: list[float], std: list[float]) -> Normalisation:
    def colours(key: str, default: list[float]) -> tuple[float, ...]:
        values = settings.get(key, list, default)
        if len(values) != 3 or not all(type(value) in (int, float) for value in values):
            raise SetupError(f"{settings.file}: {key!r} should be three numbers, not {values!r}.")
        return tuple(map(float, values))

    scale = settings.get("rescale_factor", float, 1 / 255)
    return {"scale": scale, "mean": colours("image_mean", mean), "std": colours("image_std", std)}


def resampling(settings: Fields, default: Image.Resampling) -> Image.Resampling:
    number = settings.get("resample", int, default.value)
    if number not in list(Image.Resampling):
        raise SetupError(f"{settings.file}: 'resample' = {number} is none of Pillow's filters.")
    return Image.Resampling(number)
