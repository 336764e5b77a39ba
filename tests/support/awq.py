"""AWQ's "gemm" format, written from its description without the engine's packing code."""

import json
import shutil

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.tiny import edit_json, qwen2_vl, save
from vergence.models.loading.weights import Source, random_reader

OUTPUT_OF_NIBBLE = [0, 2, 4, 6, 1, 3, 5, 7]


def packed(nibbles):
    """`[n, outputs]` of 0..15 as int32 `[n, outputs / 8]`."""
    ordered = nibbles.numpy().astype(np.uint8).reshape(len(nibbles), -1, 8)[:, :, OUTPUT_OF_NIBBLE]
    return torch.from_numpy(np.ascontiguousarray(ordered[..., 0::2] + 16 * ordered[..., 1::2]).view("<i4")[..., 0])


def dequantized(qweight, qzeros, scales):
    """float32 `[outputs, inputs]`."""

    def nibbles(words):
        result = words.new_empty(*words.shape, 8)
        for nibble, output in enumerate(OUTPUT_OF_NIBBLE):
            result[..., output] = (words >> 4 * nibble) & 15
        return result.flatten(1)

    group = torch.arange(len(qweight), device=qweight.device) // (len(qweight) // len(scales))
    return ((nibbles(qweight) - nibbles(qzeros)[group]) * scales.float()[group]).T


def fill_as_drawn(model, device):
    """Gives transformers' Qwen2-VL the weights that --random-weights draws for an AWQ folder, dequantized."""
    read = random_reader(device)
    for name, weight in model.named_parameters():
        published = name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")
        if published.startswith("model.layers.") and weight.ndim == 2:
            (outputs, inputs), module = weight.shape, published.removesuffix("weight")
            qweight = read(Source(module + "qweight", (inputs, outputs // 8), role="levels"))
            qzeros = read(Source(module + "qzeros", (inputs // 128, outputs // 8), role="zero_points"))
            scales = read(Source(module + "scales", (inputs // 128, outputs), role="scales"))
            weight.data.copy_(dequantized(qweight, qzeros, scales))
        else:
            weight.data.copy_(read(Source(published, tuple(weight.shape))))


def quantize(folder, plain_folder, group_size, spared=(), scale_dtype=torch.float16):
    """Rounds the decoder's matrices in two copies of one checkpoint: `folder` stores them packed, the other plain."""
    plain = load_file(plain_folder / "model.safetensors")
    stored = dict(plain)
    for name, weight in plain.items():
        if "model.layers." not in name or weight.ndim != 2 or any(part in name for part in spared):
            continue
        groups = weight.T.float().unflatten(0, (-1, group_size))
        low, high = groups.aminmax(dim=1, keepdim=True)
        scales = ((high - low) / 15).to(scale_dtype)
        zeros = (-low / scales).round().clamp(0, 15)
        levels = ((groups / scales).round() + zeros).clamp(0, 15)
        plain[name] = ((levels - zeros) * scales).flatten(0, 1).T.contiguous()
        parts = {"qweight": packed(levels.flatten(0, 1)), "qzeros": packed(zeros[:, 0]), "scales": scales[:, 0]}
        del stored[name]
        stored |= {name.removesuffix("weight") + part: tensor.contiguous() for part, tensor in parts.items()}
    for tensors, target in ((plain, plain_folder), (stored, folder)):
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, target / "new", {"format": "pt"})
        (target / "new").replace(target / "model.safetensors")
    settings = {"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True, "group_size": group_size}
    edit_json(folder / "config.json", quantization_config=settings | {"modules_to_not_convert": ["visual", *spared]})


def awq_and_plain(root, group_size=128, **options):
    """A tiny Qwen2-VL in AWQ, and its plain copy. Six heads of 64 and five groups of MLP give ranks uneven shares."""
    qwen2_vl(plain := root / "plain")
    config = transformers.AutoConfig.from_pretrained(plain)
    config.text_config.update({"hidden_size": 384, "intermediate_size": 640})
    config.text_config.rope_parameters["mrope_section"] = [8, 12, 12]
    config.vision_config.hidden_size = 384
    save(transformers.Qwen2VLForConditionalGeneration, config, plain)
    quantize(shutil.copytree(plain, root / "awq"), plain, group_size, **options)
    return root / "awq", plain


def change_quantization(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | changes)
