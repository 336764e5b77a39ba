"""The model families. Each file holds all that is known of one, for the engine, `check`, `prepare` and Compare."""

from dataclasses import replace

from ..checkpoint import CORRECT, Checkpoint, Fields
from ..errors import SetupError
from ..generation_config import GenerationRules, unheeded_settings
from ..models.decoder.names import ExpertLayout
from ..models.loading.formats import Scaled
from . import adapter, gpt2, internvl, minicpm, qwen, qwen3_5, smolvlm, text, vita
from .family import Architecture, Family, OwnCode
from .quantization import UNUSED_SCALES, quantization_of, quantized

_MODULES = (qwen, qwen3_5, minicpm, internvl, vita, smolvlm, adapter, text, gpt2)
ARCHITECTURES = [one for module in _MODULES for one in module.ARCHITECTURES]


def architecture_of(config: Fields, model_impl: str = "auto") -> Architecture | None:
    """A family of our own wins, unless `model_impl` asks for the adapter."""
    model_type = config.values.get("model_type")
    found = next((one for one in ARCHITECTURES if one.model_type == model_type or one.is_demo_copy(config)), None)
    if found and (model_impl == "auto" or found in adapter.ARCHITECTURES):
        return found
    if (adapted := adapter.architecture(model_type)) is None and found:
        cause = f"--model-impl transformers does not apply: transformers has no vision model for {found.title}."
        raise SetupError(cause, "Drop the flag.")
    return adapted


def own_code_of(checkpoint: Checkpoint) -> OwnCode | None:
    """Also for a checkpoint that the engine refuses, which another server may run."""
    architecture = architecture_of(checkpoint.config)
    return architecture.own_code(checkpoint) if architecture else None


def family_of(checkpoint: Checkpoint) -> Family:
    if (architecture := architecture_of(config := checkpoint.config, checkpoint.model_impl)) is None:
        classes = "".join(f" ({name})" for name in config.get("architectures", list, [])[:1])
        titles = ", ".join(dict.fromkeys(one.title for one in ARCHITECTURES))
        raise SetupError(
            f"The architecture {config.get('model_type', str)!r}{classes} of {checkpoint.name} is not supported.",
            f"Vergence runs {titles}, and transformers' other vision models on these language models.",
        )
    try:
        stored, family = quantization_of(checkpoint), architecture.describe(checkpoint)
    except SetupError as error:
        raise SetupError(error.cause, error.remedy or CORRECT) from error
    generation, decoder = checkpoint.generation_config, family.decoder
    if stored and not isinstance(stored, Scaled):  # packed formats know only linear layers
        family = replace(family, names=replace(family.names, expert_layout=ExpertLayout.ONE_BY_ONE))
    return replace(
        family,
        decoder=quantized(decoder, stored) if stored else decoder,
        buffers=f"{family.buffers}|{UNUSED_SCALES}" if stored else family.buffers,
        generation=GenerationRules.read(generation, decoder.vocabulary, family.chat_format.penalises_prompt),
        notes=(*family.notes, *unheeded_settings(generation)),
    )
