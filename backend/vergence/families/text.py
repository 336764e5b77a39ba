"""Plain language models: Llama, Mistral, Qwen2, Qwen3 with or without experts, and Gemma 3 and 4."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..checkpoint import Checkpoint, Fields
from ..inputs.text.chat_format import ChatFormat
from ..models.decoder.spec import DecoderNames, DecoderSpec, SlidingLayers
from . import configs, gemma
from .experts import expert_sizes, sparse_layers
from .family import Architecture, Family

_TIED = "tie_word_embeddings"
_WINDOW = 4096  # of a Mistral whose config does not say


def _decoder(config: Fields, has_window_switch: bool = False) -> DecoderSpec:
    """Without biases. Each model obeys only some of the keys that ask for them."""
    config, tied = configs.without(config, "attention_bias", "mlp_bias"), config.get(_TIED, bool, False)
    return configs.llama_like(
        config, theta=10_000.0, eps=1e-6, qkv_bias=False, tied=tied, has_window_switch=has_window_switch
    )


def _with_attention_bias(spec: DecoderSpec, config: Fields) -> DecoderSpec:
    bias = config.get("attention_bias", bool, False)
    return replace(spec, qkv_bias=bias, output_bias=bias)


def _llama(config: Fields) -> DecoderSpec:
    return replace(_with_attention_bias(_decoder(config), config), mlp_bias=config.get("mlp_bias", bool, False))


def _mistral(config: Fields) -> DecoderSpec:
    config = configs.with_defaults(config, sliding_window=_WINDOW, num_key_value_heads=8)
    spec = _decoder(configs.without(config, "sliding_window"))
    if config.values.get("layer_types") or (window := config.count("sliding_window", spec.context)) >= spec.context:
        return spec
    assert spec.rope
    return replace(
        spec, sliding=SlidingLayers(frozenset(range(spec.layers)), window, spec.kv_heads, spec.head_size, spec.rope)
    )


def _qwen2(config: Fields) -> DecoderSpec:
    return replace(_decoder(config, has_window_switch=True), qkv_bias=True)


def _with_head_norm(config: Fields) -> DecoderSpec:
    return replace(_with_attention_bias(_decoder(config, has_window_switch=True), config), head_norm=True)


def _qwen3(config: Fields) -> DecoderSpec:
    return _with_head_norm(configs.with_defaults(config, head_dim=128))


def _qwen3_moe(config: Fields) -> DecoderSpec:
    experts = expert_sizes(config, sparse_layers(config), config.get("norm_topk_prob", bool, False))
    return replace(_with_head_norm(config), experts=experts)


def _gemma(read: Callable[[Fields, bool], DecoderSpec], config: Fields) -> DecoderSpec:
    return read(config, config.get(_TIED, bool, True))


class LanguageModel(NamedTuple):
    title: str
    read: Callable[[Fields], DecoderSpec]
    names: DecoderNames = DecoderNames(body="model.")


LANGUAGE_MODELS = {
    "llama": LanguageModel("Llama", _llama),
    "mistral": LanguageModel("Mistral", _mistral),
    "qwen2": LanguageModel("Qwen2", _qwen2),
    "qwen3": LanguageModel("Qwen3", _qwen3),
    "qwen3_moe": LanguageModel("Qwen3 MoE", _qwen3_moe),
    "gemma3_text": LanguageModel("Gemma 3", partial(_gemma, gemma.gemma3), gemma.NAMES),
    "gemma4_text": LanguageModel("Gemma 4", partial(_gemma, gemma.gemma4), gemma.NAMES_4),
}


def _describe(model: LanguageModel, checkpoint: Checkpoint) -> Family:
    spec = replace(model.read(checkpoint.config), two_way_layers=frozenset())
    return Family(model.title, spec, model.names, ChatFormat(), unused=gemma.unused_tensors(spec, model.names))


ARCHITECTURES = [Architecture(kind, one.title, partial(_describe, one)) for kind, one in LANGUAGE_MODELS.items()]
