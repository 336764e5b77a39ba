"""Divides a device's memory between weights, KV cache, encoder cache and working space, before anything loads."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

import torch

from vergence_kernels.torch.matmul import FEW_ROWS
from vergence_kernels.torch.quantized import SLAB

from ..errors import SetupError
from ..families.family import Family
from ..limits import MIB, in_units
from ..models.decoder.parts import StepSize
from ..models.decoder.spec import Shard
from ..models.loading import weights
from ..options import Options
from ..worker.sampler import ROWS_AT_ONCE
from .scheduler import Capacity

_TEXT_ROOM = 1024  # tokens kept for the question and the reply beside the largest image
_SHORTEST_CONTEXT = 256
_FIRST_CPU_TOKENS = 8192
_CPU_SLICE_TOKENS = 256
_MOST_ENCODER_ROWS = 2**17
_LIBRARY_WORKSPACES = 128 * MIB
_FRAGMENTATION = 1.25  # an allocator cannot place tensors of changing sizes without gaps


@dataclass(frozen=True)
class MemoryPlan:
    """Bytes are those of the rank that needs most."""

    budget: int
    weights: int
    working: int
    encoder_cache: int
    block_bytes: int
    capacity: Capacity
    max_length: int
    image_tokens: int  # of the largest image
    image_bound: str  # what keeps it from being larger: "memory", "context" or "" for the pixel limit
    notes: list[str]

    def __str__(self) -> str:
        blocks, size = self.capacity.most_blocks, self.capacity.block_size
        growth = "up to " if self.capacity.first_blocks < blocks else ""
        return (
            f"{in_units(self.budget)} = weights {in_units(self.weights)}, "
            f"KV cache {growth}{in_units(blocks * self.block_bytes)} ({blocks:,} blocks of {size} tokens), "
            f"encoder cache {in_units(self.encoder_cache)}, working space {in_units(self.working)}, "
            f"unused {in_units(self.budget - self.used)}"
        )

    @property
    def used(self) -> int:
        return self.weights + self.working + self.encoder_cache + self.capacity.most_blocks * self.block_bytes


class Planner:
    def __init__(
        self,
        options: Options,
        family: Family,
        parts: list[Shard],
        dtypes: tuple[str, str],
        on_gpu: bool,
        fused: bool,
        speech_bytes: int = 0,
        held_bytes: Callable[[weights.Table, torch.dtype], int] = weights.held_bytes,
    ) -> None:
        """`fused`: our kernels do the work, not their twins."""
        self.options, self.spec, self.vision, self.parts = options, family.decoder, family.vision, parts
        self.audio = family.audio
        self.on_gpu, self.fused = on_gpu, fused
        self.dtype, vision_dtype = (getattr(torch, name) for name in dtypes)
        self.vision_size = vision_dtype.itemsize
        self.weights = speech_bytes + max(
            held_bytes(decoder, self.dtype) + held_bytes(vision, vision_dtype)
            for decoder, vision in map(family.tables, parts)
        )
        self.block_bytes = options.block_size * max(part.token_bytes(self.dtype) for part in parts)
        self._expanded = max(weights.expanded_bytes(family.tables(part)[0], self.dtype) for part in parts)
        self.row_bytes = self.vision.spec.row_width * self.vision_size if self.vision else 0
        self.step_tokens = options.max_step_tokens or (4096 if on_gpu else 512)
        self.smallest_image = self.vision.tokens(self.vision.least_pixels) if self.vision else 0
        # A CPU takes seconds over one view; one a step keeps other replies flowing and Stop quick.
        self.pack_tokens = 2048 if on_gpu else self.smallest_image
        self.slice_tokens = max(self.pack_tokens, _CPU_SLICE_TOKENS)

    def plan(self, budget: int, max_pixels: int) -> MemoryPlan:
        options = self.options
        notes: list[str] = []
        length = self._wanted_length(notes)
        least = length if options.max_model_len else min(length, self.smallest_image + _SHORTEST_CONTEXT)
        if (needed := self.need(self.smallest_image, least, length)) > budget:
            raise SetupError(self._refusal(needed, budget))

        wanted = self.vision.tokens(max_pixels) if self.vision else 0
        in_context = max(self.smallest_image, min(wanted, length - min(_TEXT_ROOM, length // 4)))
        sizes = range(self.smallest_image + 1, in_context + 1)
        image = self.smallest_image + bisect_right(
            sizes, budget, key=lambda tokens: self.need(tokens, max(least, min(length, tokens + _TEXT_ROOM)), length)
        )
        bound = "memory" if image < in_context else "context" if image < wanted else ""

        working, rows = self._working(image, length), self._item_rows(image, length)
        context_blocks = self._blocks(length)
        room = budget - self.weights - working
        if self.vision:  # a twentieth of what a full context leaves, for the images of other conversations
            spare = max(0, room - rows * self.row_bytes - context_blocks * self.block_bytes) // 20 // self.row_bytes
            rows = max(rows, min(rows + spare, _MOST_ENCODER_ROWS))
        fitting = (room - rows * self.row_bytes) // self.block_bytes
        blocks = min(fitting, options.num_blocks or options.max_batch_size * context_blocks)
        if options.num_blocks and blocks < options.num_blocks:
            notes.append(f"Only {blocks:,} of the {options.num_blocks:,} blocks asked for fit in memory; using those.")
        if blocks < context_blocks:
            length = blocks * options.block_size
            notes.append(f"The context is {length:,} tokens, since the KV cache that fits holds no more.")

        capacity = Capacity(
            request_slots=options.max_batch_size,
            step_tokens=self.step_tokens,
            block_size=options.block_size,
            first_blocks=blocks if self.on_gpu else min(blocks, self._blocks(_FIRST_CPU_TOKENS)),
            most_blocks=blocks,
            encoder_rows=rows,
            encode_tokens=self._pack(image) * len(self.parts),
            slice_tokens=self.slice_tokens,
        )
        encoder_cache = rows * self.row_bytes
        return MemoryPlan(
            budget, self.weights, working, encoder_cache, self.block_bytes, capacity, length, image, bound, notes
        )

    def _wanted_length(self, notes: list[str]) -> int:
        options, length = self.options, self.options.max_model_len or self.spec.context
        if length > self.spec.context:
            raise SetupError(f"--max-model-len {length} is more than the model's {self.spec.context} positions.")
        if options.num_blocks and (held := options.num_blocks * options.block_size) < length:
            if options.max_model_len or held < 2:
                raise SetupError(
                    f"--num-blocks {options.num_blocks} holds {held} tokens, too few for a context of {length}. "
                    "Raise it, or lower --max-model-len."
                )
            notes.append(f"The context is {held:,} tokens, since --num-blocks holds no more.")
            return held
        return length

    def _blocks(self, tokens: int) -> int:
        return -(-tokens // self.options.block_size)

    def _pack(self, image: int) -> int:
        return min(self.pack_tokens, image)

    def _view_tokens(self, image: int) -> int:
        """The most that one pass of the encoder takes."""
        return self._pack(image) if self.vision and self.vision.tiled else image

    def _item_rows(self, image: int, length: int) -> int:
        """The least that the encoder cache must hold."""
        return max(self._view_tokens(image), min(self.audio.most_tokens, length) if self.audio else 0)

    def need(self, image: int, cached_tokens: int, length: int) -> int:
        """The bytes for an image of `image` tokens, with `cached_tokens` of a context of `length` in use."""
        caches = self._item_rows(image, length) * self.row_bytes + self._blocks(cached_tokens) * self.block_bytes
        return self.weights + self._working(image, length) + caches

    def _working(self, image: int, length: int) -> int:
        """The encoder and the decoder take turns, so they share their space, but for a view that is half done."""
        spec, request_slots = self.spec, self.options.max_batch_size
        tokens = min(self.step_tokens, request_slots * length)
        step = StepSize(tokens, request_slots, length, self.dtype, self.fused)
        lasting = 4 * request_slots * spec.vocabulary + 4 * length * spec.head_size  # token counts, the rotary table
        lasting += _LIBRARY_WORKSPACES * self.on_gpu
        decoder = max(part.working_bytes(step) for part in self.parts)
        decoder += (12 * request_slots + 48 * ROWS_AT_ONCE) * spec.vocabulary  # logits, and sorting them
        if self._expanded:  # many rows take one whole matrix expanded, also inside a graph; PyTorch expands a slab
            whole = self._expanded if self.on_gpu and not self.options.deterministic else 0
            decoder += max(whole, 16 * SLAB)
            lasting += whole if request_slots > FEW_ROWS else 0
        view = self._view_tokens(image)
        encoder = self.vision.spec.working_bytes(view, self.vision_size, self.fused) if self.vision else 0
        if self.vision and view > self.slice_tokens:
            decoder += self.vision.spec.paused_bytes(view, self.vision_size)
        audio = self.audio.working_bytes(self.vision_size) if self.audio else 0
        return lasting + int(_FRAGMENTATION * max(decoder + tokens * self.row_bytes, encoder, audio))

    def _refusal(self, needed: int, budget: int) -> str:
        remedies = ["--dtype bfloat16"] if self.dtype == torch.float32 else []
        remedies += ["a higher --tp"] if self.on_gpu else []
        if self.weights < budget:
            remedies += ["a lower --max-model-len, --max-batch-size or --max-step-tokens"]
        remedies += ["a higher --gpu-memory"] if self.options.gpu_memory else []
        return (
            f"The model needs at least {in_units(needed)} ({in_units(self.weights)} of it weights), and "
            f"{in_units(budget)} is available. Try {'; '.join([*remedies, 'a smaller model'])}."
        )
