"""All that is known of a loaded model. The engine's parts read this; others get `EngineInfo`."""

from dataclasses import dataclass, replace

import torch

from .checkpoint import Checkpoint
from .families.family import Family
from .info import EngineInfo, ModelInfo, VisionInfo
from .inputs.adapted import AdaptedVision
from .inputs.processor import InputProcessor
from .inputs.text.tokenizer import Tokenizer
from .options import Options
from .runtime.protocol import Hardware, Loaded
from .startup import Decisions


@dataclass(frozen=True)
class LoadedModel:
    options: Options
    device: torch.device  # of the first rank
    checkpoint: Checkpoint
    family: Family
    tokenizer: Tokenizer
    input_processor: InputProcessor
    decisions: Decisions
    hardware: list[Hardware]  # this and the next, for each rank
    loaded: list[Loaded]

    @property
    def computes_in_fp8(self) -> bool:
        """Whether the decoder's products of many rows round their inputs to FP8."""
        quantization = self.family.decoder.quantization
        return bool(quantization and quantization.rounds_to_fp8 and self.loaded[0].fp8_arithmetic)


def model_info(checkpoint: Checkpoint, family: Family, tokenizer: Tokenizer, why_mute: str | None) -> ModelInfo:
    vision = None
    if sees := family.vision:
        adapted = isinstance(sees, AdaptedVision)
        vision = VisionInfo(*sees.own_range, sees.smallest_view, sees.token_pixels, sees.tiled, sees.filter, adapted)
    return ModelInfo(
        name=checkpoint.name,
        folder=checkpoint.folder,
        family=family.title,
        context=family.decoder.context,
        vocabulary=family.decoder.vocabulary,
        takes=family.takes,
        vision=vision,
        has_voice=family.speaks,
        why_mute=why_mute,
        has_tools=tokenizer.knows_tools,
        thinks=tokenizer.thinks,
        thinking_switch=tokenizer.thinking_switch is not None,
        thinks_by_default=tokenizer.thinks and tokenizer.thinking_switch is not False,
        grounds=tokenizer.grounding is not None,
    )


def engine_info(model: LoadedModel, why_mute: str | None) -> EngineInfo:
    options, decisions, pixels = model.options, model.decisions, model.decisions.pixels
    info = EngineInfo(
        model=model_info(model.checkpoint, model.family, model.tokenizer, why_mute),
        options=options,
        device_type=model.device.type,
        device_name=model.hardware[0].name,
        native_dtypes=tuple(model.hardware[0].native_dtypes),
        dtype=decisions.setup.dtype,
        vision_dtype=decisions.setup.vision_dtype if pixels else None,
        attention=dict(model.loaded[0].attention),
        cuda_graphs=bool(model.loaded[0].graphs),
        max_length=decisions.memory.max_length,
        max_requests=options.max_batch_size + options.max_queue,
        min_pixels=pixels.default.least if pixels else None,
        max_pixels=pixels.default.most if pixels else None,
        memory_budget=decisions.memory.budget,
        notes=tuple(decisions.notes),
        summary=(),
    )
    return replace(info, summary=_summary(info, decisions))


def _summary(info: EngineInfo, decisions: Decisions) -> tuple[str, ...]:
    options = info.options
    ranks = f"{options.tp} ranks" if options.tp > 1 else "1 rank"
    jobs = ", ".join(f"{name} for {job}" for job, name in info.attention.items())
    images = f"; images of {info.min_pixels:,} to {info.max_pixels:,} pixels" if info.max_pixels else ""
    kernels = "" if info.device_type != "cpu" else ", C kernels" if decisions.setup.c_kernels else ", no C kernels"
    vision = f", vision {info.vision_dtype}" if info.vision_dtype else ""
    quantization = decisions.planner.spec.quantization
    weights = f"; the language model's matrices in {quantization.kind}" if quantization else ""
    return (
        f"Model: {info.model.name} ({info.model.family}{', random weights' if options.random_weights else ''})",
        f"Device: {info.device_name}, {ranks}{kernels}{', deterministic' if options.deterministic else ''}",
        f"Dtype: {info.dtype}{vision}{weights}",
        f"Attention: {jobs}{'; decode runs in CUDA graphs' if info.cuda_graphs else ''}",
        f"Memory{' of each rank' if options.tp > 1 else ''}: {decisions.memory}",
        f"Limits: a context of {info.max_length:,} tokens{images}",
    )
