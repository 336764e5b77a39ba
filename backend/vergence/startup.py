"""Settles what the options leave open: the device, the model, the dtypes, the pixel limits and the memory plan."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch

from . import machine
from .checkpoint import Checkpoint
from .errors import SetupError
from .families import family_of
from .families.family import Family
from .families.tensor_check import require_tensors
from .hardware import usable_gpu
from .inputs.processor import PixelLimits
from .inputs.vision import PixelRange
from .limits import GIB, MIB, in_units
from .models.decoder.spec import shard
from .models.loading import packed, weights
from .options import DEFAULT_MODELS, Options
from .runtime.memory import ImageBound, MemoryPlan, Planner
from .runtime.protocol import Hardware, Setup

_DEFAULT_SHARE = 0.9  # of the free memory
_HOST_SHARE, _LEAST_HOST_BYTES, _MOST_HOST_BYTES = 0.25, 512 * MIB, 16 * GIB  # the default of --host-memory


@dataclass(frozen=True)
class Decisions:
    setup: Setup
    memory: MemoryPlan
    pixels: PixelLimits | None
    notes: list[str]  # where the outcome is not what a user might assume
    planner: Planner
    wider_range: str  # the dtype to advise where float16 overflows

    @property
    def host_bytes(self) -> int:
        return self.memory.host_bytes

    @property
    def not_finite_advice(self) -> str:
        dtypes = self.setup.dtype, self.setup.vision_dtype
        if "float16" in dtypes:
            flag = "--dtype" if self.setup.dtype == "float16" else "--vision-dtype"
            both = self.pixels and dtypes == ("float16", "float16")
            cheaper = f" With a picture, --vision-dtype {self.wider_range} may be enough." if both else ""
            return f"float16 overflows at 65,504: try {flag} {self.wider_range}.{cheaper}"
        if "bfloat16" in dtypes:
            return "Try --dtype float32; if it happens there too, the weights are damaged."
        return "No dtype is wider than this float32, so the weights are probably damaged."


def select_device(options: Options) -> torch.device:
    """The CPU, or the first GPU to use."""
    if options.device_type == "cpu" or not torch.cuda.is_available():
        if options.device_type == "cuda":
            raise SetupError(
                f"--device {options.device} was asked for, but PyTorch finds no CUDA GPU. Use --device cpu."
            )
        return torch.device("cpu")
    follows_caller = ":" not in options.device and options.tp == 1 and torch.cuda.is_initialized()
    return usable_gpu(torch.cuda.current_device() if follows_caller else options.first_gpu)


def open_model(options: Options, device_type: str) -> tuple[Checkpoint, Family]:
    """Finds every fault that needs neither the weights' values nor a device."""
    checkpoint = Checkpoint.of(options, DEFAULT_MODELS[device_type])
    family = family_of(checkpoint)
    if options.audio_dither is not None and not family.audio:
        raise SetupError(f"--audio-dither does not apply: {family.title} takes no audio.")
    if family.vision is None and (
        options.min_pixels or options.max_pixels or options.vision_dtype not in (None, "auto")
    ):
        raise SetupError(f"--min-pixels, --max-pixels and --vision-dtype do not apply: {family.title} takes text only.")
    shard(family.decoder, 0, options.tp, options.deterministic)  # which refuses a --tp that cannot be
    family = family if options.random_weights else require_tensors(family, checkpoint)
    return checkpoint, family.quantized_to(options.quantization)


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
    dtype, vision_dtype = _dtypes(options, checkpoint, family, devices, on_gpu, notes)
    wanted = _pixel_range(options, family, notes)
    budget = min(_budget(options, device, notes) for device in devices)
    fused = on_gpu and _uses_triton(options, devices, notes) and options.attention != "sdpa"
    held_bytes: Callable[[weights.Table, torch.dtype], int] = weights.held_bytes
    if c_kernels:
        held_bytes = partial(packed.held_bytes, None if options.random_weights else family.stored(checkpoint))

    def planner_for(quantization: str) -> Planner:
        own = family.quantized_to(quantization)
        parts = [shard(own.decoder, rank, options.tp, options.deterministic) for rank in range(options.tp)]
        return Planner(options, own, parts, (dtype, vision_dtype), on_gpu, fused, speech_bytes, held_bytes)

    planner = planner_for(options.quantization)
    host_bytes = _host_budget(options, devices[0], planner, notes)
    if not on_gpu and not options.gpu_memory:  # they share the RAM; where it is short, each gets half of what is spare
        budget -= max(0, min(host_bytes // devices[0].sharers, (budget - planner.least_budget) // 2))
    narrow_dtype = next((name for name in ("bfloat16", "float16") if _native(name, devices)), None)
    fitting = _quantization_that_fits(budget, planner_for) if planner.least_budget > budget else None
    memory = replace(planner.plan(budget, wanted.most if wanted else 0, narrow_dtype, fitting), host_bytes=host_bytes)

    pixels = None
    if family.vision and wanted:
        most, cause = wanted.most, memory.image_bound.value
        if memory.image_bound is not ImageBound.PIXEL_LIMIT:
            most = memory.image_tokens * family.vision.token_pixels
            notes.append(f"Images will be held to {most:,} pixels ({memory.image_tokens:,} tokens), {cause}.")
        pixels = PixelLimits(PixelRange(min(wanted.least, most), most), cause)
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
        request_slots=capacity.request_slots + capacity.draft_slots,
        block_size=capacity.block_size,
        blocks=capacity.first_blocks,
        encoder_rows=capacity.encoder_rows,
        encode_tokens=capacity.encode_tokens // options.tp,
        memory_cap=budget if options.gpu_memory else None,
        c_kernels=c_kernels,
        step_tokens=capacity.step_tokens,
        revision=checkpoint.revision,
        state_slots=capacity.most_states,
        window_blocks=capacity.most_window_blocks,
        model_impl=options.model_impl,
        quantization=options.quantization,
    )
    notes = list(dict.fromkeys(notes + memory.notes))
    return Decisions(setup, memory, pixels, notes, planner, _wider_range(devices))


def _quantization_that_fits(budget: int, planner_for: Callable[[str], Planner]) -> str | None:
    for choice in ("int8", "int4"):
        with suppress(SetupError):  # it does not apply to this model
            if planner_for(choice).least_budget <= budget:
                return choice
    return None


def _wider_range(devices: list[Hardware]) -> str:
    """The cheapest dtype that these devices compute in and that reaches past float16's 65,504."""
    return "bfloat16" if _native("bfloat16", devices) else "float32"


def _native(dtype: str, devices: list[Hardware]) -> bool:
    return all(dtype in device.native_dtypes for device in devices)


def _uses_triton(options: Options, devices: list[Hardware], notes: list[str]) -> bool:
    """An attention that needs Triton, or --deterministic, is refused later, with the same reason."""
    reason = next((device.why_not_triton for device in devices if device.why_not_triton), None)
    if reason and options.attention in ("auto", "sdpa") and not options.deterministic:
        notes.append(f"PyTorch's kernels serve in place of ours, and more slowly: {reason}.")
    return reason is None


def _uses_c_kernels(options: Options, devices: list[Hardware], notes: list[str]) -> bool:
    if options.attention != "auto":
        return False
    if reason := next((device.why_not_c for device in devices if device.why_not_c), None):
        notes.append(f"The C kernels are not used: {reason}. PyTorch's serve instead, and decode more slowly.")
    return reason is None


def _dtypes(
    options: Options, checkpoint: Checkpoint, family: Family, devices: list[Hardware], on_gpu: bool, notes: list[str]
) -> tuple[str, str]:
    def settle(choice: str) -> str:
        name = choice
        if choice == "auto":
            name = checkpoint.auto_dtype(with_weights=not options.random_weights)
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

    def in_range(choice: str, overflows: bool, part: str, flag: str) -> str:
        if (name := settle(choice)) != "float16" or not overflows:
            return name
        risk, wider = f"{family.title}'s {part} is reported to overflow float16", _wider_range(devices)
        notes.append(f"{risk}, so it runs in {wider}." if choice == "auto" else f"{risk}: try {flag} {wider}.")
        return wider if choice == "auto" else name

    return (
        in_range(options.dtype, family.decoder.overflows_float16, "language model", "--dtype"),
        in_range(
            options.vision_dtype or options.dtype, family.tower_overflows_float16, "vision tower", "--vision-dtype"
        ),
    )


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


def _host_budget(options: Options, first: Hardware, planner: Planner, notes: list[str]) -> int:
    """The first rank is on the app's own machine."""
    free = machine.memory().available if planner.on_gpu else max(0, first.free_bytes - first.sharers * planner.weights)
    asked = options.host_memory_bytes
    usual = min(max(int(_HOST_SHARE * free), _LEAST_HOST_BYTES), _MOST_HOST_BYTES)
    if asked is None or asked <= max(free, usual):
        return asked or usual
    notes.append(f"--host-memory is {in_units(asked)}, but only {in_units(free)} is free; using less.")
    return max(int(_DEFAULT_SHARE * free), usual)
