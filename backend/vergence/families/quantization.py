"""Reads `quantization_config`, and applies `--quantization`. What the engine does not run is refused by name."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from vergence_kernels.torch.quantized import GROUP_SIZES

from ..checkpoint import Checkpoint, Fields
from ..errors import SetupError
from ..models.decoder.spec import DecoderSpec
from ..models.loading.formats import Awq, Format, Gptq, PackedIntegers, Scaled
from ..models.loading.quantized import Quantization
from ..models.loading.rounding import Rounding

_REMEDY = "Use the original, with --quantization if need be. docs/quantization.md lists the formats that run."
# Scales for activations and for the KV cache, which stay in the model's dtype here.
UNUSED_SCALES = r"\.(input_scale|input_zero_point|[kv]_scale|kv_scale)$"


class _Unsupported(Exception):
    """Names what the checkpoint is quantized with."""


def quantization_of(checkpoint: Checkpoint) -> Format | None:
    config = checkpoint.config
    holders = (config, config.section("text_config"), config.section("llm_config"))
    settings = next((found for holder in holders if (found := holder.section("quantization_config")).values), None)
    if settings is None:
        return None
    method = settings.get("quant_method", str, "an unnamed method")
    try:
        return _READERS.get(method.lower(), lambda _: _refuse(method))(settings)
    except _Unsupported as error:
        raise SetupError(f"{checkpoint.name} is quantized with {error}, which is not supported.", _REMEDY) from None


def quantized(spec: DecoderSpec, quantization: Quantization) -> DecoderSpec:
    """With the largest group that divides every width, and every stored group."""
    if spec.experts and isinstance(quantization, Format) and quantization.in_activation_order:
        raise SetupError(f"{quantization.title} in activation order is not supported for experts.", _REMEDY)
    stored = quantization.block[1] if isinstance(quantization, Format) else 0
    sizes = [size for size in sorted(GROUP_SIZES, reverse=True) if stored % size == 0]
    is_grouped = isinstance(quantization, Format) and quantization.block[0] == 1 and stored  # blocks may overhang
    least = stored if is_grouped else sizes[-1]
    for name, width in (widths := _widths(spec)).items():
        if width % least:
            cause = f"{quantization.title}'s groups of {least} do not divide the {name} width, {width}."
            raise SetupError(cause, "Restore config.json from the quantized checkpoint." if is_grouped else "")
    size = next(size for size in sizes if math.gcd(*widths.values()) % size == 0)
    return replace(spec, quantization=replace(quantization, group_size=size))


def rounded_on_load(spec: DecoderSpec, choice: Any) -> DecoderSpec:
    """`choice` is `--quantization`'s. It takes the place of an earlier one."""
    if isinstance(stored := spec.quantization, Format):
        if choice != "none":
            raise SetupError(f"--quantization does not apply: the checkpoint is in {stored.title} already.")
        return spec
    if choice == "none":
        return replace(spec, quantization=None)
    return quantized(spec, Rounding(kind=choice, rounds_inputs=True))


def _widths(spec: DecoderSpec) -> dict[str, int]:
    """Those along which a layer's products sum."""
    experts, delta_net, sliding = spec.experts, spec.delta_net, spec.sliding
    widths = {"hidden": spec.width, "attention": spec.heads * spec.head_size}
    widths |= {"sliding attention": spec.heads * sliding.head_size} if sliding else {}
    widths |= {"delta net": delta_net.value_heads * delta_net.value_size} if delta_net else {}
    widths |= {"expert": experts.width, "shared expert": experts.shared_width} if experts else {}
    return widths | ({} if experts and len(experts.layers) == spec.layers else {"MLP": spec.mlp_width})


def _awq(settings: Fields) -> Format:
    """The defaults are transformers'."""
    _require_4_bits(settings, "AWQ")
    if settings.get("backend", str, "auto") == "llm-awq":
        _refuse("AWQ in llm-awq's layout")
    if (version := settings.get("version", str, settings.get("format", str, "gemm"))).lower() != "gemm":
        _refuse(f"AWQ version {version!r}")
    if not settings.get("zero_point", bool, True):
        _refuse("AWQ without zero points")
    size = _group_size(settings.get("group_size", int, 128), "AWQ")
    return Awq(kind="int4", block=(1, size), spared=_modules(settings, "modules_to_not_convert"))


def _gptq(settings: Fields) -> Format:
    _require_4_bits(settings, "GPTQ")
    if (layout := settings.get("checkpoint_format", str, settings.get("format", str, "gptq"))) not in _GPTQ_LAYOUTS:
        _refuse(f"GPTQ in the layout {layout!r}")
    size, rules = settings.get("group_size", int, 128), settings.get("dynamic", dict, {})
    in_order = size == -1 or settings.get("static_groups", bool, False)
    if own := [rule for rule, changes in rules.items() if changes and not rule.startswith("-:")]:
        _refuse(f"GPTQ whose settings differ for {own[0]!r}")
    return Gptq(
        kind="int4",
        block=(1, 0 if size == -1 else _group_size(size, "GPTQ")),
        spared=tuple(_pattern(rule[2:], settings) for rule in rules if rule.startswith("-:")),
        in_activation_order=settings.get("desc_act", bool, False) and not in_order,
        symmetric=settings.get("sym", bool, True),
        zeros_less_one=layout == "gptq",
    )


def _fp8(settings: Fields) -> Format:
    if (kind := settings.get("fmt", str, "e4m3")) != "e4m3":
        _refuse(f"FP8 in {kind}")
    spared = _modules(settings, "ignored_layers") + _modules(settings, "modules_to_not_convert")
    if (block := settings.values.get("weight_block_size")) is None:
        return Scaled(kind="fp8", block=(0, 0), spared=spared, rounds_inputs=True)
    return Scaled(kind="fp8", block=_block(block, "FP8"), spared=spared, scale_name="weight_scale_inv")


def _compressed_tensors(settings: Fields) -> Format:
    title, groups = "compressed-tensors", settings.section("config_groups")
    for key in ("sparsity_config", "transform_config"):
        if (value := settings.section(key).values) and value.get("format") != "dense":
            _refuse(f"{title} with a {key}")
    schemes = [groups.section(name) for name in groups.values]
    if not schemes or any(one.values.get("weights") != schemes[0].values.get("weights") for one in schemes):
        _refuse(f"{title} in {len(schemes)} schemes")
    weights, layout = schemes[0].section("weights"), settings.get("format", str, "no format")
    kind, bits = weights.get("type", str, "int"), weights.get("num_bits", int, 8)
    if (kind, bits, layout) not in _COMPRESSED:
        _refuse(f"{title} in {bits}-bit {kind}, {layout}")
    if (reordered := weights.values.get("actorder") in (True, "group", "dynamic")) and layout != "pack-quantized":
        _refuse(f"{title} in activation order and the layout {layout}")
    if not (symmetric := weights.get("symmetric", bool, True)) and bits == 8:
        _refuse(f"{title} with zero points in 8 bits")
    match strategy := weights.get("strategy", str, "tensor"):
        case "tensor" | "channel":
            block = int(strategy == "channel"), 0
        case "group":
            block = 1, _group_size(weights.get("group_size", int, 128), title)
        case "block":
            block = _block(weights.values.get("block_structure"), title)
        case _:
            _refuse(f"{title} by {strategy}")
    spared = _modules(settings, "ignore")
    if layout == "pack-quantized":
        return PackedIntegers(
            kind="int4" if bits == 4 else "int8",
            block=block,
            spared=spared,
            in_activation_order=reordered,
            symmetric=symmetric,
        )
    # FP8 arithmetic scales a whole row's sum.
    rounds_inputs = bool(schemes[0].values.get("input_activations")) and (kind == "int" or not block[1])
    return Scaled(kind="int8" if kind == "int" else "fp8", block=block, spared=spared, rounds_inputs=rounds_inputs)


def _refuse(what: str) -> NoReturn:
    raise _Unsupported(what)


def _require_4_bits(settings: Fields, title: str) -> None:
    if (bits := settings.get("bits", int, 4)) != 4:
        _refuse(f"{bits}-bit {title}")


def _group_size(size: int, title: str) -> int:
    return size if size > 0 and size % min(GROUP_SIZES) == 0 else _refuse(f"{title} in groups of {size}")


def _block(block: Any, title: str) -> tuple[int, int]:
    if not (isinstance(block, list) and len(block) == 2 and all(type(side) is int and side > 0 for side in block)):
        _refuse(f"{title} in blocks of {block}")
    if block[0] != block[1]:  # fused experts would leave open which side is which
        _refuse(f"{title} in blocks of {block}")
    return block[0], _group_size(block[1], title)


def _modules(settings: Fields, key: str) -> tuple[str, ...]:
    """As patterns. A name counts wherever it stands in a module's, and `re:` starts a pattern."""
    names = settings.get(key, list, [])
    if not all(type(name) is str for name in names):
        raise SetupError(f"{settings.file}: {key!r} should be a list of names, not {names!r}.")
    return tuple(
        _pattern(name[3:], settings) if name.startswith("re:") else rf"(^|\.){re.escape(name.strip('.'))}(\.|$)"
        for name in names
    )


def _pattern(text: str, settings: Fields) -> str:
    try:
        return re.compile(f"^(?:{text})").pattern
    except re.error as error:
        raise SetupError(f"{settings.file}: {text!r} is not a pattern for a module's name ({error}).") from error


_GPTQ_LAYOUTS = ("gptq", "gptq_v2")
_COMPRESSED = {
    *(("int", bits, "pack-quantized") for bits in (4, 8)),
    *(("int", 8, layout) for layout in ("int-quantized", "naive-quantized")),
    *(("float", 8, layout) for layout in ("float-quantized", "naive-quantized")),
}
_READERS: dict[str, Callable[[Fields], Format]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
}
