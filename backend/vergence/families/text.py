"""Plain language models: Llama, Mistral, Qwen2, and Qwen3 with or without experts."""

from collections.abc import Callable
from dataclasses import replace

from ..checkpoint import Checkpoint, Fields
from ..inputs.text.chat_format import ChatFormat
from ..models.decoder.spec import DecoderNames, DecoderSpec
from . import configs
from .experts import expert_sizes, sparse_layers
from .family import Architecture, Family

_WINDOW = 4096  # of a Mistral whose config does not say


def _decoder(config: Fields, has_window_switch: bool = False) -> DecoderSpec:
    """Without biases. Each model obeys only some of the keys that ask for them."""
    config, tied = configs.without(config, "attention_bias", "mlp_bias"), config.get("tie_word_embeddings", bool, False)
    return configs.llama_like(
        config, theta=10_000.0, eps=1e-6, qkv_bias=False, tied=tied, has_window_switch=has_window_switch
    )


def _with_attention_bias(spec: DecoderSpec, config: Fields) -> DecoderSpec:
    bias = config.get("attention_bias", bool, False)
    return replace(spec, qkv_bias=bias, output_bias=bias)


def _llama(config: Fields) -> DecoderSpec:
    return replace(_with_attention_bias(_decoder(config), config), mlp_bias=config.get("mlp_bias", bool, False))


def _mistral(config: Fields) -> DecoderSpec:
    return _decoder(configs.with_defaults(config, sliding_window=_WINDOW, num_key_value_heads=8))


def _qwen2(config: Fields) -> DecoderSpec:
    return replace(_decoder(config, has_window_switch=True), qkv_bias=True)


def _with_head_norm(config: Fields) -> DecoderSpec:
    return replace(_with_attention_bias(_decoder(config, has_window_switch=True), config), head_norm=True)


def _qwen3(config: Fields) -> DecoderSpec:
    return _with_head_norm(configs.with_defaults(config, head_dim=128))


def _qwen3_moe(config: Fields) -> DecoderSpec:
    experts = expert_sizes(config, sparse_layers(config), config.get("norm_topk_prob", bool, False))
    return replace(_with_head_norm(config), experts=experts)


def _architecture(model_type: str, title: str, decoder: Callable[[Fields], DecoderSpec]) -> Architecture:
    def describe(checkpoint: Checkpoint) -> Family:
        return Family(title, decoder(checkpoint.config), DecoderNames(body="model."), ChatFormat())

    return Architecture(model_type, title, describe)


ARCHITECTURES = [
    _architecture("llama", "Llama", _llama),
    _architecture("mistral", "Mistral", _mistral),
    _architecture("qwen2", "Qwen2", _qwen2),
    _architecture("qwen3", "Qwen3", _qwen3),
    _architecture("qwen3_moe", "Qwen3 MoE", _qwen3_moe),
]
