"""The decoders of Gemma 3 and Gemma 4. Their towers are transformers' own, through the adapter."""

from dataclasses import replace

from ..checkpoint import Fields
from ..errors import SetupError
from ..models.decoder.names import DecoderNames
from ..models.decoder.per_layer_inputs import PerLayerInputsSpec
from ..models.decoder.rope import RopeSpec
from ..models.decoder.spec import DecoderSpec, SlidingLayers
from . import configs
from .rope import read_rope

NAMES = DecoderNames(
    body="model.",
    mlp_norm="pre_feedforward_layernorm",  # Llama's name for it means another norm here
    branch_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
)
NAMES_4 = replace(NAMES, layer_scale="layer_scalar")
_SLIDING, _FULL = "sliding_attention", "full_attention"
_DEFAULTS = {
    **{"hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4},
    **{"head_dim": 256, "max_position_embeddings": 131_072},
}
_LAYER_KEYS = ("head_dim", "num_key_value_heads")  # which Gemma 4's full layers may have of their own


def gemma3(config: Fields, tied: bool) -> DecoderSpec:
    config = configs.with_defaults(config, **_DEFAULTS, vocab_size=262_208, num_hidden_layers=26)
    config.require(use_bidirectional_attention=False)
    if config.values.get("attn_logit_softcapping"):
        config.refuse("attn_logit_softcapping", "transformers accepts it in this model, and ignores it")
    ropes = config.section("rope_parameters")
    full = _with_theta(ropes.section(_FULL).overlaid(config.section("rope_scaling")), config, "rope_theta", 1e6)
    local = _with_theta(ropes.section(_SLIDING), config, "rope_local_base_freq", 1e4)
    spec = _common(config, tied, _sliding_layers(config, config.count("sliding_window_pattern", 6)), local, 4096)
    return replace(
        spec,
        rope=_rope(config, full, spec.head_size),
        unit_offset=True,
        attention_scale=config.get("query_pre_attn_scalar", float, 256.0) ** -0.5,
        two_way_layers=frozenset(range(spec.layers)),
    )


def gemma4(config: Fields, tied: bool) -> DecoderSpec:
    config = configs.with_defaults(config, **_DEFAULTS, vocab_size=262_144, num_hidden_layers=30)
    config.require(enable_moe_block=False, use_bidirectional_attention="vision")
    usual = {_SLIDING: {"rope_theta": 1e4}, _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
    ropes = replace(config, values=config.get("rope_parameters", dict, usual))
    sliding = _sliding_layers(config, 6) - {config.count("num_hidden_layers") - 1}  # transformers insists
    spec = _common(config, tied, sliding, ropes.section(_SLIDING), 512)
    full = _full_layers(config, set(range(spec.layers)) - sliding)
    head_size, shared = full.count("head_dim"), config.get("num_kv_shared_layers", int, 0)
    if not 0 <= shared < spec.layers or len({n in sliding for n in range(spec.layers - shared)}) < 1 + bool(sliding):
        raise SetupError(f"{config.file}: num_kv_shared_layers = {shared} leaves a layer with no keys to share.")
    size, per_layer = config.get("hidden_size_per_layer_input", int, 256), None
    if size:
        if config.count("vocab_size_per_layer_input", 262_144) != spec.vocabulary:
            raise SetupError(f"{config.file}: vocab_size_per_layer_input must equal vocab_size, {spec.vocabulary}.")
        padding = config.get("pad_token_id", int, 0)
        per_layer = PerLayerInputsSpec(spec.layers, spec.width, size, spec.activation, padding=padding)
    return replace(
        spec,
        head_size=head_size,
        kv_heads=configs.heads(full, "num_key_value_heads", of=spec.heads),
        rope=_rope(config, configs.with_defaults(ropes.section(_FULL), rope_theta=1e6), head_size),
        attention_scale=1.0,
        normed_values=True,
        values_from_keys=config.get("attention_k_eq_v", bool, False),
        two_way_layers=sliding if config.values.get("use_bidirectional_attention") else frozenset(),
        shared_layers=shared,
        shared_mlp_width=spec.mlp_width * (1 + config.get("use_double_wide_mlp", bool, False)),
        per_layer_inputs=per_layer,
    )


def unused_tensors(spec: DecoderSpec, names: DecoderNames) -> frozenset[str]:
    """A checkpoint may hold keys and values for layers that share another's."""
    return frozenset(
        f"{names.body}{names.layers}.{index}.self_attn.{module}.weight"
        for index in range(spec.layers - spec.shared_layers, spec.layers)
        for module in ("k_proj", "v_proj", "k_norm", "v_norm")
    )


def _common(config: Fields, tied: bool, sliding: frozenset[int], local_rope: Fields, window: int) -> DecoderSpec:
    """With the sliding layers' heads for all layers, and no rotary positions yet for the others."""
    own = ("rope_parameters", "rope_scaling", "layer_types", "per_layer_config", "sliding_window", "hidden_act")
    spec = configs.llama_like(configs.without(config, *own), theta=1e4, eps=1e-6, qkv_bias=False, tied=tied)
    window, rope = config.count("sliding_window", window), _rope(config, local_rope, spec.head_size)
    return replace(
        spec,
        activation=configs.activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        head_norm=True,
        sliding=SlidingLayers(sliding, window, spec.kv_heads, spec.head_size, rope) if sliding else None,
        embedding_scale=spec.width**0.5,
        rounds_embedding_scale=True,
        logit_cap=config.get("final_logit_softcapping", float, 0.0) or None,
        overflows_float16=True,
    )


def _sliding_layers(config: Fields, period: int) -> frozenset[int]:
    layers = config.count("num_hidden_layers")
    kinds = config.get("layer_types", list, [_SLIDING if (index + 1) % period else _FULL for index in range(layers)])
    if len(kinds) != layers or any(kind not in (_SLIDING, _FULL) for kind in kinds):
        raise SetupError(
            f"{config.file}: layer_types should give each of the {layers} layers {_SLIDING!r} or {_FULL!r}."
        )
    return frozenset(index for index, kind in enumerate(kinds) if kind == _SLIDING)


def _full_layers(config: Fields, layers: set[int]) -> Fields:
    """Their heads. Published files have keys for them; transformers saves an entry for each such layer instead."""
    if "per_layer_config" not in config.values:
        has_own_count = config.get("attention_k_eq_v", bool, False)
        own = (
            config.count("global_head_dim", 512),
            config.values.get("num_global_key_value_heads") if has_own_count else None,
        )
        return config.overlaid(replace(config, values=dict(zip(_LAYER_KEYS, own, strict=True))))
    entries = config.section("per_layer_config")
    first = entries.section(next(iter(entries.values), ""))
    listed = {str(key).lstrip("0") or "0" for key in entries.values}
    if entries.values and (
        listed != set(map(str, layers))
        or any(entry != first.values for entry in entries.values.values())
        or first.values.keys() - _LAYER_KEYS
    ):
        config.refuse("per_layer_config", "it may only give all the full layers the same other heads")
    return config.overlaid(first)


def _with_theta(rope: Fields, config: Fields, key: str, default: float) -> Fields:
    return configs.with_defaults(rope, rope_theta=config.get(key, float, default))


def _rope(config: Fields, settings: Fields, head_size: int) -> RopeSpec:
    """For one kind of layer."""
    turning = None
    if settings.values.get("rope_type") == "proportional":
        turning = int(settings.get("partial_rotary_factor", float, 1.0) * head_size // 2)
        linear = {"rope_type": "linear", "factor": settings.get("factor", float, 1.0)}
        settings = replace(settings, values=configs.without(settings, "partial_rotary_factor").values | linear)
    alone = {"rope_parameters": settings.values, "max_position_embeddings": config.values["max_position_embeddings"]}
    return replace(read_rope(replace(config, values=alone), head_size, 1e4)[0], turning=turning)
