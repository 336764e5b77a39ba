"""Quantized copies of a checkpoint, made without the engine's code. The original is left with the rounded weights."""

import re
import shutil

import torch
import transformers

from support import tiny
from support.checkpoints import rewrite

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_HYBRID = {"shared_expert_intermediate_size": 192, "linear_value_head_dim": 64, "intermediate_size": 128}


def dense(folder):
    """Five groups of 128 in the MLP and three in attention, so that ranks get uneven shares."""
    tiny.text_only("Qwen2", folder, hidden_size=384, intermediate_size=640)


def hybrid(folder):
    """Qwen3.5 with experts: a tower, delta nets, and a shared expert that is no multiple of the others."""
    tiny.qwen3_5_moe(folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    config.text_config.update(_EXPERTS | _HYBRID | {"hidden_size": 128, "head_dim": 64})
    config.text_config.rope_parameters["mrope_section"], config.vision_config.out_hidden_size = [8, 4, 4], 128
    tiny.save(transformers.Qwen3_5MoeForConditionalGeneration, config, folder)


def fused_experts(folder):
    """Qwen3-VL's, which are stored as [experts, inputs, outputs]."""
    tiny.qwen3_vl_moe(folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    config.text_config.update(_EXPERTS | {"hidden_size": 384, "head_dim": 64, "intermediate_size": 128})
    config.text_config.rope_parameters["mrope_section"], config.vision_config.out_hidden_size = [16, 8, 8], 384
    tiny.save(transformers.Qwen3VLMoeForConditionalGeneration, config, folder)


def activation_order(inputs):
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(0))


def by_the_library(plain, folder, weights, layout, inputs=None):
    """compressed-tensors computes the scales, packs, and writes its own config."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as library

    model, rounded = transformers.AutoModelForCausalLM.from_pretrained(plain), {}
    scheme = library.QuantizationScheme(targets=["Linear"], weights=weights, input_activations=inputs)
    config = library.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    library.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            down, across = torch.atleast_2d(module.weight_scale).shape
            blocks = module.weight.data.unflatten(1, (across, -1)).unflatten(0, (down, -1))
            scale, zero = library.utils.calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
            module.weight_scale.data.copy_(scale.bfloat16().view_as(module.weight_scale))
            module.weight_zero_point.data.copy_(zero.view_as(module.weight_scale))
            numbers = module.weight_scale.data, module.weight_zero_point.data
            rounded[f"{name}.weight"] = library.fake_quantize(module.weight.data, *numbers, scheme.weights).contiguous()
    compressor = ModelCompressor.from_pretrained_model(model, layout)
    compressor.compress_model(model)
    model.save_pretrained(shutil.copytree(plain, folder))
    compressor.update_config(folder)
    rewrite(plain, lambda tensors: tensors | rounded)


def packed_in_activation_order(plain, folder):
    """The library no longer writes this, so the columns of what it does write are shuffled."""
    by_the_library(plain, folder, {"num_bits": 4, "strategy": "group", "group_size": 128}, "pack-quantized")
    orders = {}

    def shuffle(tensors):
        for stem in [name.removesuffix("_packed") for name in tensors if name.endswith("_packed")]:
            levels = torch.stack([tensors[f"{stem}_packed"].long() >> 4 * at & 15 for at in range(8)], 2).flatten(1)
            orders[stem] = order = activation_order(levels.shape[1])
            tensors[f"{stem}_packed"] = sum(levels[:, order[at::8]] << 4 * at for at in range(8)).int()
            tensors[f"{stem}_g_idx"] = order.int() // 128
        return tensors

    rewrite(folder, shuffle)
    rewrite(plain, lambda tensors: tensors | {name: tensors[name][:, order] for name, order in orders.items()})
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"actorder": null', '"actorder": "group"'))


def gptq(plain, folder, only=r"layers\.", less_one=True, **settings):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False} | settings

    def words(nibbles):
        """Along the first axis."""
        return sum(nibbles.long()[at::8] << 4 * at for at in range(8)).to(torch.int32)

    def convert(name, weight):
        size = weight.shape[1] if settings["group_size"] < 0 else settings["group_size"]
        order = activation_order(weight.shape[1]) if settings["desc_act"] else torch.arange(weight.shape[1])
        groups, back = weight.T[order].unflatten(0, (-1, size)), order.argsort()
        low, high = groups.aminmax(dim=1, keepdim=True)
        scales = ((high - low) / 15).half()
        zeros = torch.full_like(low, 8) if settings["sym"] else (-low / scales).round().clamp(1, 15)
        levels = ((groups / scales).round() + zeros).clamp(0, 15)
        parts = {"qweight": words(levels.flatten(0, 1)[back]), "qzeros": words(zeros[:, 0].T - int(less_one)).T}
        parts |= {"scales": scales[:, 0], "g_idx": back.int() // size}
        parts |= {"bias": torch.zeros(len(weight)).half()} if name.endswith("down_proj.weight") else {}
        stored = {name.removesuffix("weight") + part: values for part, values in parts.items()}
        return ((levels - zeros) * scales).flatten(0, 1)[back].T, stored

    _convert(plain, folder, only, convert, settings)


def fp8_in_blocks(plain, folder, only=r"language_model.*_proj"):
    def convert(name, weight):
        *experts, rows, columns = weight.shape
        blocks = torch.nn.functional.pad(weight, (0, -columns % 128, 0, -rows % 128))
        blocks = blocks.unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128))
        scales = blocks.abs().amax((-3, -1), keepdim=True) / 448
        levels = (blocks / scales).to(torch.float8_e4m3fn)
        levels, values = (
            one.flatten(-2).flatten(-3, -2)[..., :rows, :columns] for one in (levels, levels.float() * scales)
        )
        return values, {name: levels, f"{name}_scale_inv": scales.view(*experts, scales.shape[-4], -1)}

    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    _convert(plain, folder, only, convert, settings)


def _convert(plain, folder, only, convert, settings):
    rounded = {}

    def change(tensors):
        for name in [name for name, tensor in tensors.items() if tensor.ndim > 1 and re.search(only, name)]:
            rounded[name], stored = convert(name, tensors.pop(name))
            tensors |= {key: values.contiguous() for key, values in stored.items()}
        return tensors

    rewrite(shutil.copytree(plain, folder), change)
    rewrite(plain, lambda tensors: tensors | {name: values.contiguous() for name, values in rounded.items()})
    tiny.edit_json(folder / "config.json", quantization_config=settings)
