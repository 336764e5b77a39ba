"""The tiny checkpoints behind tests/oracles, and their cases in one form."""

import json
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers
from PIL import Image
from safetensors.numpy import load_file, save_file

ORACLES = Path(__file__).parents[1] / "oracles"
NAMES = ["minicpm-v-2", "minicpm-v-2.6", "internvl2-8b", "vita-1.5"]


def _sizes(width, mlp_width, heads, **more):
    return {
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_attention_heads": heads,
        "num_hidden_layers": 2,
    } | more


_LONG = {"max_position_embeddings": 32768, "rope_theta": 1e6, "tie_word_embeddings": False}
# Just what the engine reads, for a checkpoint without the publisher's files.
_CONFIGS = {
    "minicpm-v-2": {
        **_sizes(256, 384, 4, vocab_size=122753, max_position_embeddings=4096, rms_norm_eps=1e-5, scale_emb=12),
        **{"model_type": "minicpmv", "vision_encoder": "vit_so400m_patch14_siglip_384"},
        **{"scale_depth": 1.4, "dim_model_base": 64},
    },
    "minicpm-v-2.6": {
        **_sizes(256, 384, 8, num_key_value_heads=4, vocab_size=151666, **_LONG),
        **{"model_type": "minicpmv", "version": 2.6, "drop_vision_last_layer": False},
        "vision_config": _sizes(96, 208, 4),
    },
    "internvl2-8b": {
        "model_type": "internvl_chat",
        "llm_config": _sizes(128, 352, 8, num_key_value_heads=2, vocab_size=92553, rms_norm_eps=1e-5, **_LONG)
        | {"model_type": "internlm2"},
        "vision_config": _sizes(64, 160, 4),
    },
    "vita-1.5": {
        **_sizes(64, 160, 4, num_key_value_heads=2, vocab_size=152064, **_LONG),
        "model_type": "vita-Qwen2",
        "vision_config": _sizes(48, 96, 3),
    },
}
# Of the folder that VERGENCE_TEST_MODELS names. Later ones lie on top.
_PUBLISHED = {
    "minicpm-v-2": ["minicpm-v-2/skeleton", "minicpm-v-2/oracle/tiny"],
    "minicpm-v-2.6": ["qwen2-vocab", "minicpm-v-2.6/skeleton", "minicpm-v-2.6/oracle/tiny"],
    "internvl2-8b": ["internvl2-8b/skeleton", "internvl2-8b/oracle/config.json"],
    "vita-1.5": ["qwen2-vocab", "vita-1.5/oracle/tiny/VITA-1.5"],
}
_REAL_VITA = ["reconstructed", "side_files", "demo_overlay/tokenizer_config.json"]
_GEMMA_TOKENS = {
    "gemma3-4b": dict(enumerate(["<start_of_turn>", "<end_of_turn>"], 105))
    | {255_999: "<start_of_image>", 256_000: "<end_of_image>", 262_144: "<image_soft_token>"},
    "gemma4-e2b": dict(enumerate(["<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", "<|tool_response>"], 46))
    | {51: "<tool_response|>", 52: '<|"|>', 98: "<|think|>", 100: "<|channel>", 101: "<channel|>"}
    | {105: "<|turn>", 106: "<turn|>", 255_999: "<|image>", 256_000: "<|audio>"}
    | dict(enumerate(["<|image|>", "<|audio|>", "<image|>", "<audio|>", "<|video|>"], 258_880)),
}


def read(name, file):
    return json.loads((ORACLES / name / file).read_text())


def expected(name):
    return load_file(ORACLES / name / "expected.safetensors")


def generated(entries):
    def values(name, entry):
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(entry["shape"])
        return (entry["offset"] + entry["scale"] * noise).astype(np.float32)

    return {name: values(name, entry) for name, entry in entries.items()}


def write_weights(name, file):
    save_file(generated(read(name, "tensors.json")), file, {"format": "pt"})


def copy_into(folder, *sources):
    for source in sources:
        for file in filter(Path.is_file, source.rglob("*")) if source.is_dir() else [source]:
            target = folder / file.relative_to(source if source.is_dir() else source.parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)


def write_published_files(name, folder, models):
    copy_into(folder, *(models / source for source in _PUBLISHED[name]))
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    if name == "vita-1.5":
        copy_into(folder / "InternViT-300M-448px", models / name / "oracle/tiny/InternViT-300M-448px")


def write_own_files(name, folder):
    """A config, and no tokenizer."""
    if name == "vita-1.5":
        copy_into(folder, ORACLES / name / "tiny/VITA-1.5")
    (folder / "config.json").write_text(json.dumps(_CONFIGS[name]))


def write_skeleton(name, folder, models):
    """A published checkpoint at its real shape, without its weights."""
    skeleton = models / name / "skeleton"
    sources = [skeleton / part for part in _REAL_VITA] if name == "vita-1.5" else [skeleton]
    if name.startswith("gemma"):
        copy_into(folder, skeleton)
        return _write_gemma_tokenizer(name, folder)
    copy_into(folder, *sources, *[models / "qwen2-vocab"] * (not (skeleton / "tokenizer.model").exists()))
    if name.startswith("qwen3.5"):
        _write_qwen3_5_tokenizer(folder, models)


def _write_qwen3_5_tokenizer(folder, models):
    """Its vocabulary is not at hand, so this has Qwen2's words, and the published special tokens at their ids."""
    copy_into(folder, settings := models / "qwen3.5-0.8b/skeleton/tokenizer_config.json")
    added = [token | {"id": int(n)} for n, token in json.loads(settings.read_text())["added_tokens_decoder"].items()]
    words = json.loads((folder / "vocab.json").read_text())
    words |= {f"[{number}]": number for number in range(len(words), added[0]["id"])}
    merges = [line for line in (folder / "merges.txt").read_text().splitlines() if not line.startswith("#version")]
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    tokenizer = {"version": "1.0", "added_tokens": added, "pre_tokenizer": by_bytes, "decoder": by_bytes}
    tokenizer["model"] = {"type": "BPE", "vocab": words, "merges": merges}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def _write_gemma_tokenizer(name, folder):
    """Its vocabulary is not at hand, so this spells by letters and bytes, with runs of newlines as single tokens."""
    if name.startswith("gemma3"):
        settings = {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True, "processor_class": "Gemma3Processor"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    specials = dict(enumerate(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"])) | _GEMMA_TOKENS[name]
    words = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "\n", "\n\n", "\n\n\n", *map(chr, range(33, 127))]
    by_id = {number: f"[{number}]" for number in range(262_144)} | dict(enumerate(words, 238)) | specials
    vocabulary, merges = {word: number for number, word in by_id.items()}, [("\n", "\n"), ("\n\n", "\n")]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer, decoders = tokenizers.normalizers.Replace(" ", "▁"), tokenizers.decoders
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(list(specials.values()))
    if name.startswith("gemma3"):
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)


@dataclass
class Case:
    messages: list
    prompt: list
    greedy: list
    recorded: dict


def cases(name):
    recorded = read(name, "cases.json")
    recorded = recorded if isinstance(recorded, list) else recorded["cases"]
    by_name = recorded if isinstance(recorded, dict) else {case["name"]: case for case in recorded}
    return {
        key: Case(_messages(name, case), case.get("expanded_input_ids", case["input_ids"]), case["greedy_ids"], case)
        for key, case in by_name.items()
    }


def _messages(name, case):
    from support.recordings import film

    folder, pictures = ORACLES / name, iter(case.get("images", []))

    def parts(content):
        if isinstance(content, list):
            return list(map(part, content))
        marked, text = content.startswith("<image>\n"), content.removeprefix("<image>\n")
        return [part({"type": "image", "file": next(pictures)}) for _ in range(marked)] + [
            {"type": "text", "text": text}
        ]

    def part(given):
        if (kind := given["type"]) == "video":
            return {"type": kind, kind: film([Image.open(folder / frame) for frame in given["frames"]], rate=1)}
        return given if kind == "text" else {"type": kind, kind: folder / given.get("file", given.get(kind))}

    return [{"role": message["role"], "content": parts(message["content"])} for message in case["messages"]]
