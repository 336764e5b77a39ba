"""Settles what the options leave open: the device, the model, the dtypes, the pixel limits and the memory plan."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from .checkpoint import Checkpoint
from .errors import SetupError
from .families import family_of
from .families.family import Family
from .inputs.processor import PixelLimits
from .inputs.vision import PixelRange
from .limits import in_units
from .models.decoder.spec import shard
from .models.loading import packed, weights
from .options import DEFAULT_MODELS, Options
from .runtime.memory import MemoryPlan, Planner
from .runtime.protocol import Hardware, Setup

_DEFAULT_SHARE = 0.9  # of the free memory
_CEILING_CAUSES = {"memory": "the most that fits in memory", "context": "the most that fits in the context"}


@dataclass(frozen=True)
class Decisions:
    setup: Setup
    memory: MemoryPlan
    pixels: PixelLimits | None
    notes: list[str]  # where the outcome is not what a user might assume
    planner: Planner


def choose_device(options: Options) -> str:
    has_gpu = options.device != "cpu" and torch.cuda.is_available()
    if options.device == "cuda" and not has_gpu:
        raise SetupError("--device cuda was asked for, but PyTorch finds no CUDA GPU. Use --device cpu.")
    return "cuda" if has_gpu else "cpu"


def open_model(options: Options, device_type: str) -> tuple[Checkpoint, Family]:
    """Finds every fault that needs neither the weights' values nor a device."""
    checkpoint = Checkpoint(options.model or DEFAULT_MODELS[device_type])
    family = family_of(checkpoint)
    if options.audio_dither is not None and not family.audio:
        raise SetupError(f"--audio-dither does not apply: {family.title} takes no audio.")
    if family.vision is None and (
        options.min_pixels or options.max_pixels or options.vision_dtype not in (None, "auto")
    ):
        raise SetupError(f"--min-pixels, --max-pixels and --vision-dtype do not apply: {family.title} takes text only.")
    part = shard(family.decoder, 0, options.tp, options.deterministic)
    if not options.random_weights:
        family = family.fitted_to(checkpoint)
        weights.check_tensors(family.tables(part), family.stored(checkpoint))
    return checkpoint, family


def decide(
    options: Options,
    checkpoint: Checkpoint,
    family: Family,
    device_type: str,
    devices: list[Hardware],
    speech_bytes: int = 0,
) -> Decisions:
    notes = list(family.notes)
    on_gpu = device_type == "cuda"
    c_kernels = not on_gpu and _uses_c_kernels(options, devices, notes)
    dtype, vision_dtype = _dtypes(options, checkpoint, devices, on_gpu, notes)
    wanted = _pixel_range(options, family, notes)
    parts = [shard(family.decoder, rank, options.tp, options.deterministic) for rank in range(options.tp)]
    budget = min(_budget(options, device, notes) for device in devices)
    fused = options.attention != "sdpa" and all(device.runs_triton for device in devices)
    held_bytes: Callable[[weights.Table, torch.dtype], int] = weights.held_bytes
    if c_kernels:
        held_bytes = partial(packed.held_bytes, None if options.random_weights else family.stored(checkpoint))
    planner = Planner(options, family, parts, (dtype, vision_dtype), on_gpu, fused, speech_bytes, held_bytes)
    memory = planner.plan(budget, wanted.most if wanted else 0)

    pixels = None
    if family.vision and wanted:
        most = memory.image_tokens * family.vision.token_pixels if memory.image_bound else wanted.most
        cause = _CEILING_CAUSES.get(memory.image_bound, "the limit for one image")
        pixels = PixelLimits(PixelRange(min(wanted.least, most), most), cause)
        if memory.image_bound:
            notes.append(f"Images will be held to {most:,} pixels ({memory.image_tokens:,} tokens), {cause}.")
    capacity = memory.capacity
    setup = Setup(
        model=checkpoint.name,
        folder=str(checkpoint.folder),
        random_weights=options.random_weights,
        dtype=dtype,
        vision_dtype=vision_dtype,
        attention=options.attention,
        deterministic=options.deterministic,
        max_length=memory.max_length,
        request_slots=capacity.request_slots,
        block_size=capacity.block_size,
        blocks=capacity.first_blocks,
        encoder_rows=capacity.encoder_rows,
        encode_tokens=capacity.encode_tokens // options.tp,
        memory_cap=budget if options.gpu_memory else None,
        c_kernels=c_kernels,
    )
    return Decisions(setup, memory, pixels, list(dict.fromkeys(notes + memory.notes)), planner)


def _uses_c_kernels(options: Options, devices: list[Hardware], notes: list[str]) -> bool:
    if options.attention != "auto":
        return False
    if reason := next((device.why_not_c for device in devices if device.why_not_c), None):
        notes.append(f"The C kernels are not used: {reason}. PyTorch's serve instead, and decode more slowly.")
    return reason is None


def _dtypes(
    options: Options, checkpoint: Checkpoint, devices: list[Hardware], on_gpu: bool, notes: list[str]
) -> tuple[str, str]:
    def settle(choice: str) -> str:
        name = choice
        if choice == "auto":
            name = checkpoint.declared_dtype() or ("float32" if options.random_weights else checkpoint.stored_dtype())
        lacking = next((device.name for device in devices if name not in device.native_dtypes), None)
        if lacking and choice == "auto":
            fallback = "float16" if on_gpu else "float32"
            notes.append(f"The checkpoint is {name}, which this {lacking} lacks; running in {fallback}.")
            return fallback
        if lacking and on_gpu:
            raise SetupError(f"This {lacking} cannot compute in {name}. Choose float16 or float32.")
        if lacking:
            notes.append(f"This {lacking} only emulates {name}; float32 would be several times faster.")
        return name

    return settle(options.dtype), settle(options.vision_dtype or options.dtype)


def _pixel_range(options: Options, family: Family, notes: list[str]) -> PixelRange | None:
    if (vision := family.vision) is None:
        return None
    most = options.max_pixels or vision.own_range.most
    if options.min_pixels and options.min_pixels > most:
        raise SetupError(
            f"--min-pixels {options.min_pixels} is above the checkpoint's maximum, {most}. Set --max-pixels."
        )
    if most < vision.least_pixels:
        most = vision.least_pixels
        notes.append(f"Images get {most:,} pixels, the least that {family.title} takes.")
    return PixelRange(min(options.min_pixels or vision.own_range.least, most), most)


def _budget(options: Options, device: Hardware, notes: list[str]) -> int:
    asked = options.memory_budget(device.total_bytes)
    if asked is not None and asked > device.free_bytes:
        notes.append(f"--gpu-memory is {in_units(asked)}, but only {in_units(device.free_bytes)} is free; using less.")
    if asked is None or asked > device.free_bytes:
        asked = int(_DEFAULT_SHARE * device.free_bytes)
    return asked // device.sharers
