"""The model families. Each reads a checkpoint's small files and describes the shared decoder and vision tower."""

from collections.abc import Callable
from dataclasses import replace

from ..checkpoint import Checkpoint
from ..errors import SetupError
from . import gpt2, internvl, minicpm, qwen, smolvlm, vita
from .family import Family
from .quantization import quantization_of, quantized

_BY_MODEL_TYPE: dict[str, Callable[[Checkpoint], Family]] = {
    "qwen2_vl": qwen.describe_2,
    "qwen2_5_vl": qwen.describe_2_5,
    "qwen3_vl": qwen.describe_3,
    "minicpmv": minicpm.describe,
    "internvl_chat": internvl.describe,
    "vita-Qwen2": vita.describe,
    "idefics3": smolvlm.describe,
    "smolvlm": smolvlm.describe,
    "gpt2": gpt2.describe,
}


def family_of(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    model_type = "vita-Qwen2" if vita.is_demo_copy(config) else config.get("model_type", str)
    if model_type not in _BY_MODEL_TYPE:
        classes = "".join(f" ({name})" for name in config.get("architectures", list, [])[:1])
        raise SetupError(
            f"The architecture {model_type!r}{classes} of {checkpoint.name} is not supported. "
            "Vergence runs Qwen2-VL, Qwen2.5-VL, Qwen3-VL (dense), MiniCPM-V 2 and 2.6, InternVL2, VITA-1.5, "
            "SmolVLM, SmolVLM2 and GPT-2."
        )
    awq, family = quantization_of(checkpoint), _BY_MODEL_TYPE[model_type](checkpoint)
    return replace(family, decoder=quantized(family.decoder, awq)) if awq else family
