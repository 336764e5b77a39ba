"""Reads `quantization_config`. What the engine does not run is refused by name."""

from dataclasses import replace

from vergence_kernels.torch.quantized import GROUP_SIZES

from ..checkpoint import Checkpoint, Fields
from ..errors import SetupError
from ..models.decoder.spec import DecoderSpec
from ..models.loading.awq import PER_WORD, Awq

_REMEDY = 'Use the original, or a copy in 4-bit AWQ ("gemm", with zero points, in groups of 32, 64 or 128).'


def quantization_of(checkpoint: Checkpoint) -> Awq | None:
    config = checkpoint.config
    holders = (config, config.section("text_config"), config.section("llm_config"))
    settings = next((found for holder in holders if (found := holder.section("quantization_config")).values), None)
    if settings is None:
        return None
    if unsupported := _unsupported(settings):
        raise SetupError(f"{checkpoint.name} is quantized with {unsupported}, which is not supported.", _REMEDY)
    spared = settings.get("modules_to_not_convert", list, [])
    if not all(type(name) is str for name in spared):
        raise SetupError(f"{settings.file}: 'modules_to_not_convert' should be a list of names, not {spared!r}.")
    return Awq(settings.get("group_size", int, 128), tuple(spared))


def _unsupported(settings: Fields) -> str | None:
    """The defaults are transformers'."""
    if (method := settings.get("quant_method", str, "an unnamed method")).lower() != "awq":
        return method
    if (bits := settings.get("bits", int, 4)) != 4:
        return f"{bits}-bit AWQ"
    if settings.get("backend", str, "auto") == "llm-awq":
        return "AWQ in llm-awq's layout"
    if (version := settings.get("version", str, settings.get("format", str, "gemm"))).lower() != "gemm":
        return f"AWQ version {version!r}"
    if not settings.get("zero_point", bool, True):
        return "AWQ without zero points"
    if (size := settings.get("group_size", int, 128)) not in GROUP_SIZES:
        return f"AWQ in groups of {size}"
    return None


def quantized(spec: DecoderSpec, awq: Awq) -> DecoderSpec:
    for parts, has in (
        ("experts", spec.experts),
        ("gated delta nets", spec.delta_net),
        ("per-layer inputs", spec.per_layer_inputs),
    ):
        if has:
            raise SetupError(f"AWQ is not supported in a model with {parts}.", "Use the original.")
    widths = {"hidden": spec.width, "attention": spec.heads * spec.head_size, "MLP": spec.mlp_width}
    for name, width in widths.items():
        if width % awq.group_size:
            raise SetupError(
                f"config.json: AWQ's groups of {awq.group_size} do not divide the {name} width, {width}.",
                "Restore the file from the quantized checkpoint.",
            )
    if spec.head_size % PER_WORD:
        raise SetupError(f"config.json: AWQ needs a head size that {PER_WORD} divides, not {spec.head_size}.")
    return replace(spec, awq=awq)
