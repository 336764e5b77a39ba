"""Qwen3.5, and Qwen3.6 with it: Qwen3-VL's tower on a decoder most of whose layers are gated delta nets."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..checkpoint import Checkpoint, Fields
from ..errors import SetupError
from ..inputs.text.chat_format import ChatFormat
from ..models.decoder.names import DecoderNames, ExpertLayout
from ..models.decoder.spec import DecoderSpec, DeltaNetSizes
from . import configs, qwen
from .experts import expert_sizes
from .family import Architecture, Family

_LINEAR, _FULL = "linear_attention", "full_attention"
_DRAFTER = "mtp"


def _dense(config: Fields, tied: bool) -> DecoderSpec:
    config.require(attn_output_gate=True, hidden_act="silu")
    plain = configs.with_defaults(configs.without(config, "layer_types"), head_dim=256)
    spec = configs.llama_like(
        plain, theta=10_000.0, eps=1e-6, qkv_bias=False, tied=tied, rotary_share=0.25, interleaved=(11, 11, 10)
    )
    value_heads = config.count("linear_num_value_heads", 32)
    delta_net = DeltaNetSizes(
        layers=_linear_layers(config, spec.layers),
        key_heads=configs.heads(config, "linear_num_key_heads", of=value_heads, default=16),
        value_heads=value_heads,
        key_size=config.count("linear_key_head_dim", 128),
        value_size=config.count("linear_value_head_dim", 128),
        taps=config.count("linear_conv_kernel_dim", 4),
    )
    return replace(spec, unit_offset=True, head_norm=True, gated_attention=True, delta_net=delta_net)


def _sparse(config: Fields, tied: bool) -> DecoderSpec:
    shared = config.count("shared_expert_intermediate_size", 512)
    spec = _dense(configs.with_defaults(config, intermediate_size=shared), tied)
    return replace(spec, experts=expert_sizes(config, range(spec.layers), normalized=True, shared_width=shared))


def _linear_layers(config: Fields, layers: int) -> frozenset[int]:
    interval = config.count("full_attention_interval", 4)
    kinds = config.get("layer_types", list, [_LINEAR if (index + 1) % interval else _FULL for index in range(layers)])
    if len(kinds) != layers or _FULL not in kinds or any(kind not in (_LINEAR, _FULL) for kind in kinds):
        raise SetupError(
            f"{config.file}: layer_types should give each of the {layers} layers {_LINEAR!r} or {_FULL!r}, "
            "and at least one the second."
        )
    return frozenset(index for index, kind in enumerate(kinds) if kind == _LINEAR)


def language_model(config: Fields) -> DecoderSpec:
    """The dense one, for the adapter."""
    return _dense(config, config.get("tie_word_embeddings", bool, False))


def describe(title: str, read: Callable[[Fields, bool], DecoderSpec], sees: bool, checkpoint: Checkpoint) -> Family:
    """transformers saves the language model alone under a model type of its own."""
    decoder = read(qwen.text_config(checkpoint), checkpoint.config.get("tie_word_embeddings", bool, False))
    if sees:
        return replace(qwen.with_qwen3_tower(title, checkpoint, decoder, deepstack=False), drafter=_DRAFTER)
    names = DecoderNames(body="model.language_model.", expert_layout=ExpertLayout.FUSED)
    return Family(title, decoder, names, ChatFormat(), drafter=_DRAFTER)


ARCHITECTURES = [
    architecture
    for kind, title, read in (("qwen3_5", "Qwen3.5", _dense), ("qwen3_5_moe", "Qwen3.5 MoE", _sparse))
    for architecture in (
        Architecture(kind, title, partial(describe, title, read, True), qwen.processor_files_3),
        Architecture(f"{kind}_text", title, partial(describe, title, read, False)),
    )
]
