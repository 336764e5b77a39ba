"""GPT-2: text only, learned positions, matrices stored transposed."""

from ..checkpoint import Checkpoint
from ..inputs.text.chat_format import ChatFormat
from ..models.decoder.spec import DecoderNames, DecoderSpec
from . import configs
from .family import Architecture, Family

_NAMES = DecoderNames(
    body="",
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layers="h",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp_in=("mlp.c_fc",),
    mlp_out="mlp.c_proj",
    transposed=True,
)


def describe(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    config.require(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    configs.require_full_attention(config, config.count("n_positions", 1024))
    width = config.count("n_embd", 768)
    heads = configs.heads(config, "n_head", of=width, default=12)
    spec = DecoderSpec(
        layers=config.count("n_layer", 12),
        width=width,
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        mlp_width=config.count("n_inner", 4 * width),
        vocabulary=config.count("vocab_size", 50257),
        context=config.count("n_positions", 1024),
        activation=configs.activation(config, "activation_function", "gelu_new"),
        eps=config.get("layer_norm_epsilon", float, 1e-5),
        tied=config.get("tie_word_embeddings", bool, True),
        gated=False,
        centered_norm=True,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
    )
    return Family("GPT-2", spec, _NAMES, ChatFormat(), buffers=r"\.attn\.(masked_)?bias$")


ARCHITECTURES = [Architecture("gpt2", "GPT-2", describe)]
