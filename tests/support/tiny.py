"""Tiny random checkpoints, saved by transformers, with a byte-level tokenizer and templates of our own."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

QWEN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<|vision_start|><|' + p.type + '_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As in Qwen3.5's, the history leaves out what a prompt ends with.
THINKING_TEMPLATE = QWEN_TEMPLATE.replace("assistant\n{% endif %}", "assistant\n<think>\n\n</think>\n\n{% endif %}")
SMOL_TOKENS = [
    *("<|endoftext|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
SMOL_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}"
    "{% endfor %}<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def tokenizer(specials, **extras):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(specials)
    end = specials[0]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end, pad_token=end, **extras)


def save(model_class, config, folder):
    """Weights large enough that every part moves the logits, and no norm or bias left at its neutral value."""
    torch.manual_seed(0)
    model = model_class(config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # some heads remember for hundreds of tokens
            weight.data.uniform_(-6, 0)
        elif ".experts." in name:
            weight.data.normal_(0, 1.5 * weight.shape[-1] ** -0.5)
        elif weight.ndim == 1:
            weight.data.normal_(0.0 if name.endswith("bias") else 1.0, 0.1)
        else:
            is_table = "embed_tokens" in name or "wte" in name
            weight.data.normal_(0, 0.15 if is_table else 1.5 * weight[0].numel() ** -0.5)
    for name, scale in model.named_buffers():
        if name.endswith("layer_scalar"):
            scale.uniform_(0.6, 1.2)
    model.save_pretrained(folder)


def qwen(folder, name, vision, images, videos, template=QWEN_TEMPLATE, **text):
    """6 heads on 2, so that 4 ranks split a group."""
    words = tokenizer([*QWEN_TOKENS, "<|video_pad|>"])
    ids = dict(zip(QWEN_TOKENS, words.convert_tokens_to_ids(QWEN_TOKENS), strict=True))
    config = getattr(transformers, f"{name}Config")(
        text_config={
            **{"vocab_size": 320, "hidden_size": 96, "intermediate_size": 600, "num_hidden_layers": 2},
            **{"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 4096},
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]},
            **{"bos_token_id": ids["<|endoftext|>"], "eos_token_id": ids["<|endoftext|>"], **text},
        },
        vision_config={"num_heads": 2, **vision},
        image_token_id=ids["<|image_pad|>"],
        video_token_id=words.convert_tokens_to_ids("<|video_pad|>"),
        vision_start_token_id=ids["<|vision_start|>"],
        vision_end_token_id=ids["<|vision_end|>"],
    )
    save(getattr(transformers, f"{name}ForConditionalGeneration"), config, folder)
    images = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 3136, "longest_edge": 200_704}, **images)
    processor = getattr(transformers, f"{name}Processor", transformers.Qwen3VLProcessor)
    processor(images, words, videos, chat_template=template).save_pretrained(folder)


def _qwen2_videos():
    return transformers.Qwen2VLVideoProcessor(size={"shortest_edge": 3136, "longest_edge": 200_704})


def qwen2_vl(folder):
    qwen(folder, "Qwen2VL", {"depth": 2, "embed_dim": 48, "hidden_size": 96}, {}, _qwen2_videos())


def qwen2_5_vl(folder):
    """An MLP that 8 does not divide, as the real one has."""
    sizes = {"depth": 3, "hidden_size": 48, "intermediate_size": 76, "out_hidden_size": 96}
    qwen(folder, "Qwen2_5_VL", sizes | {"fullatt_block_indexes": [1], "tokens_per_second": 2}, {}, _qwen2_videos())


def _qwen3_vl(folder, name, taps, **text):
    sizes = {"depth": 3, "hidden_size": 48, "intermediate_size": 80, "out_hidden_size": 96, "patch_size": 16}
    vision = sizes | {"num_position_embeddings": 81} | ({"deepstack_visual_indexes": taps} if taps else {})
    images = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    videos = transformers.Qwen3VLVideoProcessor(size={"shortest_edge": 4096, "longest_edge": 40_000})
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    qwen(
        folder, name, vision, images, videos, **{"head_dim": 16, "num_hidden_layers": 3, "rope_parameters": rope} | text
    )


def qwen3_vl(folder):
    _qwen3_vl(folder, "Qwen3VL", [0, 1])


_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}


def qwen3_vl_moe(folder):
    _qwen3_vl(folder, "Qwen3VLMoe", [0, 1], mlp_only_layers=[1], **_EXPERTS)


def _qwen3_5(folder, name, **text):
    """Half of each head turns. 6 value heads on 2 key heads, so that 3 ranks split a group."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "partial_rotary_factor": 0.5}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16}
    text |= {"linear_value_head_dim": 24, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    _qwen3_vl(folder, name, [], head_dim=32, rope_parameters=rope, template=THINKING_TEMPLATE, **text)


def qwen3_5(folder):
    _qwen3_5(folder, "Qwen3_5")


def qwen3_5_moe(folder):
    _qwen3_5(folder, "Qwen3_5Moe", shared_expert_intermediate_size=56, **_EXPERTS)


def smolvlm(folder):
    """15 heads on 5, as the default model has."""
    words = tokenizer(SMOL_TOKENS)
    end = words.eos_token_id
    config = transformers.Idefics3Config(
        text_config={
            **{"model_type": "llama", "vocab_size": 320, "hidden_size": 120, "intermediate_size": 200},
            **{"num_hidden_layers": 2, "num_attention_heads": 15, "num_key_value_heads": 5},
            **{"max_position_embeddings": 2048, "bos_token_id": end, "eos_token_id": end},
        },
        vision_config={
            **{"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2},
            **{"image_size": 64, "patch_size": 8},
        },
        image_token_id=words.convert_tokens_to_ids("<image>"),
        pad_token_id=end,
    )
    save(transformers.Idefics3ForConditionalGeneration, config, folder)
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 192}, max_image_size={"longest_edge": 64})
    transformers.Idefics3Processor(images, words, image_seq_len=16, chat_template=SMOL_TEMPLATE).save_pretrained(folder)


def gpt2(folder):
    words = tokenizer(["<|endoftext|>"])
    ends = {"bos_token_id": words.eos_token_id, "eos_token_id": words.eos_token_id}
    config = transformers.GPT2Config(vocab_size=257, n_embd=80, n_head=5, n_layer=2, n_positions=512, **ends)
    save(transformers.GPT2LMHeadModel, config, folder)
    words.save_pretrained(folder)


def text_only(name, folder, config_kind="", **settings):
    """Its tokenizer opens each text with a BOS, which its template also writes."""
    words = tokenizer([*QWEN_TOKENS[:3], "<s>"], bos_token="<s>", chat_template="<s>" + QWEN_TEMPLATE)
    words.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", words.bos_token_id)]
    )
    sizes = {"vocab_size": 272, "hidden_size": 96, "intermediate_size": 200, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 1024}
    ends = {"bos_token_id": words.bos_token_id, "eos_token_id": words.eos_token_id}
    config = getattr(transformers, f"{name}{config_kind}Config")(**sizes | ends | settings)
    save(getattr(transformers, f"{name}ForCausalLM"), config, folder)
    words.save_pretrained(folder)


def _scaled(kind, **settings):
    """Of 8 frequencies, Llama 3's and YaRN's ramps then leave some as they are, slow some, and mix the others."""
    trained = {} if kind == "linear" else {"original_max_position_embeddings": 256}
    return {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **trained, **settings}


def llama(folder):
    rope = _scaled("llama3", low_freq_factor=1.0, high_freq_factor=6.0)
    text_only("Llama", folder, rope_parameters=rope, attention_bias=True, mlp_bias=True, tie_word_embeddings=True)


def mistral(folder):
    text_only("Mistral", folder, rope_parameters=_scaled("linear"), sliding_window=None, head_dim=24)


def qwen2(folder):
    text_only("Qwen2", folder, rope_parameters=_scaled("yarn"))


def qwen3(folder):
    text_only("Qwen3", folder, head_dim=32, attention_bias=True)


def qwen3_moe(folder):
    text_only("Qwen3Moe", folder, norm_topk_prob=False, **_EXPERTS)


GEMMA_TEXT = {"num_hidden_layers": 4, "head_dim": 32, "sliding_window": 24, "final_logit_softcapping": 3.0}
GEMMA_TEXT["layer_types"] = ["sliding_attention", "full_attention"] * 2
GEMMA3_TEXT = GEMMA_TEXT | {"query_pre_attn_scalar": 20, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA4_TEXT = GEMMA_TEXT | {"global_head_dim": 64, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_TEXT |= {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 272, "head_dim": 16}


def windowed_mistral(folder):
    text_only("Mistral", folder, sliding_window=20)


def gemma3_text(folder):
    text_only("Gemma3", folder, "Text", **GEMMA3_TEXT)


def gemma4_text(folder):
    text_only("Gemma4", folder, "Text", **GEMMA4_TEXT)


BUILDERS = {
    build.__name__: build
    for build in (
        *(qwen2_vl, qwen2_5_vl, qwen3_vl, qwen3_vl_moe, qwen3_5, qwen3_5_moe, smolvlm),
        *(gpt2, llama, mistral, qwen2, qwen3, qwen3_moe, windowed_mistral, gemma3_text, gemma4_text),
    )
}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_text_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    edit_json(folder / "config.json", text_config=config["text_config"] | changes)


def add_tokens(folder, tokens, special):
    known = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    more = [known[0] | {"id": known[-1]["id"] + 1 + n, "content": t, "special": special} for n, t in enumerate(tokens)]
    edit_json(folder / "tokenizer.json", added_tokens=known + more)
