"""Divides a device's memory between weights, caches, recurrent state and working space, before anything loads."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import torch

from vergence_kernels.torch.matmul import FEW_ROWS
from vergence_kernels.torch.quantized import SLAB

from ..drafts.drafter import LONGEST_DRAFT
from ..errors import SetupError
from ..families.family import Family
from ..limits import MIB, in_units
from ..models.decoder import cpu_graph
from ..models.decoder.parts import StepSize
from ..models.decoder.spec import Shard
from ..models.loading import weights
from ..options import Options
from .protocol import GRAPHED_TOKENS, TOKEN_BY_TOKEN_ROWS
from .scheduler import Capacity
from .window_cache import STEPS_IN_FLIGHT, blocks_for_window

# In tokens.
_TEXT_ROOM = 1024  # kept for the question and the reply beside the largest image
_TEXT_SHARE = 0.25  # or, of a short context, this much
_SHORTEST_CONTEXT = 256  # beside the smallest image: a model that has no room for this is refused
_GPU_STEP_TOKENS, _CPU_STEP_TOKENS = 4096, 512  # the default of --max-step-tokens
_GPU_PASS_TOKENS = 2048  # small views share a pass of the encoder up to this, and larger ones are encoded in slices
_CPU_SLICE_TOKENS = 256
_FIRST_CPU_TOKENS = 8192  # of a CPU's KV cache, which grows on demand
_CPU_DRAFT_ROWS = 32  # of a step that checks drafts: as many as a CPU's graphs take
_MOST_ENCODER_ROWS = 2**17
_ENCODER_CACHE_SHARE = 0.05  # of what a full context leaves, for the images of other conversations

# In slots of recurrent state.
_LEAST_STATES = 4  # one request's own, the snapshot that it starts from, and two that it leaves
_SPARE_STATES = 8  # beside one for each request and as many snapshots
_DRAFT_STATES = 8  # one for each drafted token of a step
_FIRST_CPU_STATES = 16  # on a CPU, more come into use only for running requests
_STATE_SHARE = 0.5  # the most that more than the least may take, of what the largest image leaves. So for windows

# In bytes.
_FLOAT32 = _INT32 = 4
_LOGIT_BYTES = 2 * _FLOAT32  # for each request and token id: the logit and the score. Ranks also gather a copy
_SELECTION_BYTES = 32 << 10  # for each request: the sampler's candidates
_SORTING_BYTES = 48  # for each token id of the one row that PyTorch sorts: values, 64-bit indices, weights and sums
_SAMPLER_STATE_BYTES = _INT32 + _FLOAT32 + 1 / 8  # for each request and token id: a count, a bias, a bit of a mask
_SLAB_BYTES = 4 * _FLOAT32 * SLAB  # PyTorch expands 4-bit weights a slab at a time, through four copies
_LIBRARY_WORKSPACES = 128 * MIB  # cuBLAS's
_FRAGMENTATION = 1.25  # an allocator cannot place tensors of changing sizes without gaps


class ImageBound(Enum):
    """What keeps the largest image from being larger. The values are for users."""

    PIXEL_LIMIT = "the limit for one image"
    CONTEXT = "the most that fits in the context"
    MEMORY = "the most that fits in memory"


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
    image_bound: ImageBound
    notes: list[str]
    state_bytes: int = 0  # of one slot of recurrent state
    window_block_bytes: int = 0  # of one block of the layers with a sliding window
    host_bytes: int = 0  # beside the budget: the RAM that requests may hold in the app's own process

    def __str__(self) -> str:
        blocks, size = self.capacity.most_blocks, self.capacity.block_size
        growth = "up to " if self.capacity.first_blocks < blocks else ""
        slots = self.capacity.most_states
        states = f"recurrent state {growth}{in_units(slots * self.state_bytes)} ({slots:,} slots), " if slots else ""
        if windows := self.capacity.most_window_blocks:
            states += f"sliding windows {growth}{in_units(windows * self.window_block_bytes)} ({windows:,} blocks), "
        return (
            f"{in_units(self.budget)} = weights {in_units(self.weights)}, "
            f"KV cache {growth}{in_units(blocks * self.block_bytes)} ({blocks:,} blocks of {size} tokens), {states}"
            f"encoder cache {in_units(self.encoder_cache)}, working space {in_units(self.working)}, "
            f"unused {in_units(self.budget - self.used)}; "
            f"besides, up to {in_units(self.host_bytes)} of RAM for requests"
        )

    @property
    def context_blocks(self) -> int:
        """The least that the KV pool may shrink to."""
        return -(-self.max_length // self.capacity.block_size)

    @property
    def used(self) -> int:
        capacity = self.capacity
        caches = self.cache_bytes(capacity.most_blocks, capacity.most_states, capacity.most_window_blocks)
        return self.weights + self.working + self.encoder_cache + caches

    def cache_bytes(self, blocks: int, states: int, window_blocks: int) -> int:
        return blocks * self.block_bytes + states * self.state_bytes + window_blocks * self.window_block_bytes

    def request_bytes(self, tokens: int) -> int:
        """What one request of so many tokens keeps in the decoder's caches."""
        size = self.capacity.block_size
        return self.cache_bytes(-(-tokens // size), 1, -(-min(tokens, self.capacity.window) // size))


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
        """`fused`: Triton's kernels do the work. PyTorch's versions make float32 copies."""
        self.options, self.spec, self.vision, self.parts = options, family.decoder, family.vision, parts
        self.audio = family.audio
        self.on_gpu, self.fused = on_gpu, fused
        self.dtype, vision_dtype = (getattr(torch, name) for name in dtypes)
        self.vision_size = vision_dtype.itemsize
        self.weights = speech_bytes + max(
            held_bytes(decoder, self.dtype) + held_bytes(vision, vision_dtype)
            for decoder, vision in map(family.tables, parts)
        )
        full, windowed = (max(part.token_bytes(self.dtype, kind) for part in parts) for kind in (False, True))
        self.block_bytes = max(1, options.block_size * full)  # blocks are counted even where every layer has a window
        self.window = self.spec.sliding.window if self.spec.sliding else 0
        self.window_block_bytes = options.block_size * windowed
        self.state_bytes = max(part.state_bytes for part in parts)
        self._expanded = max(weights.expanded_bytes(family.tables(part)[0], self.dtype, self.fused) for part in parts)
        self.row_bytes = self.vision.spec.row_width * self.vision_size if self.vision else 0
        self.step_tokens = options.max_step_tokens or (_GPU_STEP_TOKENS if on_gpu else _CPU_STEP_TOKENS)
        self.drafts = options.draft != "off"
        self.sampled_rows = max(options.max_batch_size, 1 + LONGEST_DRAFT * self.drafts)
        self.smallest_image = self.vision.tokens(self.vision.least_pixels) if self.vision else 0
        self.whole_spans = bool(self.spec.two_way_layers)
        whole_span = self.vision.tokens(self.vision.own_range.most) if self.vision and self.whole_spans else 0
        self._longest_step = self.step_tokens + whole_span
        # A CPU takes seconds over one view; one a step keeps other replies flowing and Stop quick.
        self.pack_tokens = _GPU_PASS_TOKENS if on_gpu else self.smallest_image
        self.slice_tokens = max(self.pack_tokens, _CPU_SLICE_TOKENS)

    @property
    def least_budget(self) -> int:
        """For the smallest image and the shortest context."""
        return self._need_alone(self.smallest_image, self._context_for(self.smallest_image, _SHORTEST_CONTEXT))

    def plan(
        self, budget: int, max_pixels: int, narrow_dtype: str | None = "bfloat16", quantization: str | None = None
    ) -> MemoryPlan:
        """If the model does not fit, it advises any 16-bit type of the hardware's, and any quantization that fits."""
        if self.least_budget > budget:
            raise SetupError(self._refusal(budget, narrow_dtype, quantization))
        options, notes = self.options, []
        image, bound = self._largest_image(budget, max_pixels)
        for_requests = _STATE_SHARE * max(0, budget - self._need_alone(image, self._context_for(image, _TEXT_ROOM)))
        states, more_window_blocks = self._state_slots(int(for_requests)), self._more_window_blocks(int(for_requests))
        draft_states = min(_DRAFT_STATES, max(0, states - max(options.max_batch_size, _LEAST_STATES))) * self.drafts
        if 0 < states < options.max_batch_size:
            notes.append(f"At most {states} requests run at once, since no more recurrent states fit in memory.")
        whole_budget, budget = budget, budget - (states - _LEAST_STATES) * self.state_bytes
        budget -= more_window_blocks * self.window_block_bytes
        # Working space grows with the context too, so each length is tried with its own.
        wanted = self._wanted_length()
        lengths = range(self._context_for(image, _SHORTEST_CONTEXT), wanted + 1)
        length = _last_fitting(lengths, budget, lambda tokens: self._need_alone(image, tokens))
        if length < wanted:
            notes.append(f"The context is {length:,} tokens, not {wanted:,}, since no more fit in memory.")
        elif length < (options.max_model_len or self.spec.context):
            notes.append(f"The context is {length:,} tokens, since --num-blocks holds no more.")

        working, rows = self._working(image, length), self._item_rows(image, length)
        if self.vision:
            spare = int(_ENCODER_CACHE_SHARE * (budget - self._need_alone(image, length))) // self.row_bytes
            rows = max(rows, min(rows + spare, _MOST_ENCODER_ROWS))
        encoder_cache = rows * self.row_bytes
        for_chunks, for_one = self._least_window_blocks(length)
        window_blocks = for_chunks + for_one + more_window_blocks
        if for_one and (at_once := 1 + more_window_blocks // for_one) < options.max_batch_size:
            notes.append(f"At most {at_once} long requests run at once, since no more sliding windows fit in memory.")
        others = states * self.state_bytes + window_blocks * self.window_block_bytes
        fitting = (whole_budget - self.weights - working - encoder_cache - others) // self.block_bytes
        blocks = min(fitting, options.num_blocks or options.max_batch_size * self._blocks(length))
        if options.num_blocks and blocks < options.num_blocks:
            notes.append(f"Only {blocks:,} of the {options.num_blocks:,} blocks asked for fit in memory; using those.")

        capacity = Capacity(
            request_slots=options.max_batch_size,
            step_tokens=self.step_tokens,
            block_size=options.block_size,
            first_blocks=blocks if self.on_gpu else min(blocks, self._blocks(_FIRST_CPU_TOKENS)),
            most_blocks=blocks,
            encoder_rows=rows,
            encode_tokens=self._pack(image) * len(self.parts),
            slice_tokens=self.slice_tokens,
            first_states=states if self.on_gpu else min(states, _FIRST_CPU_STATES + draft_states),
            most_states=states,
            window=self.window,
            first_window_blocks=window_blocks if self.on_gpu else min(window_blocks, self._blocks(_FIRST_CPU_TOKENS)),
            most_window_blocks=window_blocks,
            chunk_window_blocks=for_chunks,
            whole_spans=self.whole_spans,
            draft_rows=(TOKEN_BY_TOKEN_ROWS if self.on_gpu else _CPU_DRAFT_ROWS) * self.drafts,
            draft_slots=self.sampled_rows - options.max_batch_size,
            draft_states=draft_states,
            prefers_graphs=self._prefers_graphs(length),
        )
        sizes = whole_budget, self.weights, working, encoder_cache, self.block_bytes
        return MemoryPlan(*sizes, capacity, length, image, bound, notes, self.state_bytes, self.window_block_bytes)

    def _prefers_graphs(self, length: int) -> bool:
        """Not if each step has much to do whatever its size: to read all the experts, or to expand the matrices."""
        has_graphs = self.fused and self.options.attention != "flash-attn" and length >= GRAPHED_TOKENS
        has_room = not self.spec.delta_net  # a recurrent model's graphs hold only a few sequences
        return has_graphs and has_room and not (self.spec.experts or self._expanded)

    def _state_slots(self, spare: int) -> int:
        if not self.state_bytes:
            return 0
        wanted = 2 * self.options.max_batch_size + _SPARE_STATES + _DRAFT_STATES * self.drafts
        return min(_LEAST_STATES + spare // self.state_bytes, wanted)

    def _least_window_blocks(self, length: int) -> tuple[int, int]:
        """For the steps in flight, and for one request."""
        if not self.window:
            return 0, 0
        in_flight = min(STEPS_IN_FLIGHT * self._longest_step, self.options.max_batch_size * length)
        return self._blocks(in_flight), blocks_for_window(self.window, length, self.options.block_size)

    def _more_window_blocks(self, spare: int) -> int:
        """For the other requests, and for a few prefixes that outlast theirs."""
        wanted = (self.options.max_batch_size + _SPARE_STATES) * self._least_window_blocks(self._wanted_length())[1]
        return wanted and min(wanted, spare // self.window_block_bytes)

    def _largest_image(self, budget: int, max_pixels: int) -> tuple[int, ImageBound]:
        """In tokens."""
        wanted, length = self.vision.tokens(max_pixels) if self.vision else 0, self._wanted_length()
        in_context = max(self.smallest_image, min(wanted, length - min(_TEXT_ROOM, int(_TEXT_SHARE * length))))
        sizes = range(self.smallest_image, in_context + 1)
        image = _last_fitting(sizes, budget, lambda size: self._need_alone(size, self._context_for(size, _TEXT_ROOM)))
        if image < in_context:
            return image, ImageBound.MEMORY
        return image, ImageBound.CONTEXT if image < wanted else ImageBound.PIXEL_LIMIT

    def _wanted_length(self) -> int:
        options, length = self.options, self.options.max_model_len or self.spec.context
        if length > self.spec.context:
            raise SetupError(f"--max-model-len {length} is more than the model's {self.spec.context} positions.")
        if options.num_blocks and (held := options.num_blocks * options.block_size) < length:
            if options.max_model_len or held < 2:
                raise SetupError(
                    f"--num-blocks {options.num_blocks} holds {held} tokens, too few for a context of {length}. "
                    "Raise it, or lower --max-model-len."
                )
            return held
        return length

    def _context_for(self, image: int, text: int) -> int:
        """The shortest that will do for so many tokens. One that the user has set is never shortened."""
        return self._wanted_length() if self.options.max_model_len else min(self._wanted_length(), image + text)

    def _need_alone(self, image: int, length: int) -> int:
        """For one request that fills the context."""
        return self.need(image, length, length)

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
        caches += sum(self._least_window_blocks(length)) * self.window_block_bytes
        return self.weights + self._working(image, length) + caches + _LEAST_STATES * self.state_bytes

    def _working(self, image: int, length: int) -> int:
        """The encoder and the decoder take turns, so they share their space, but for an item that is half done."""
        spec, request_slots = self.spec, self.sampled_rows

        def layers(tokens: int) -> int:
            step = StepSize(tokens, request_slots, length, self.dtype, self.fused)
            return max(part.working_bytes(step) for part in self.parts)

        tokens = min(self._longest_step, self.options.max_batch_size * length)
        logit_bytes = _LOGIT_BYTES + (_FLOAT32 if len(self.parts) > 1 else 0)
        sampling = request_slots * (logit_bytes * spec.vocabulary + _SELECTION_BYTES)
        lasting = int(_SAMPLER_STATE_BYTES * request_slots * spec.vocabulary) + _LIBRARY_WORKSPACES * self.on_gpu
        ropes = {spec.rope, spec.sliding and spec.sliding.rope}
        lasting += _FLOAT32 * length * sum(rope.size for rope in ropes if rope)  # the rotary tables
        lasting += 0 if self.on_gpu else cpu_graph.most_bytes(self.weights)
        if self.fused:  # the CUDA graphs' pool
            lasting += max(sampling, layers(max(request_slots, min(GRAPHED_TOKENS, tokens))))
        decoder = layers(tokens) + sampling + (0 if self.fused else _SORTING_BYTES * spec.vocabulary)
        if self._expanded:  # many rows take one whole matrix expanded, also inside a graph
            whole = self._expanded if self.on_gpu and not self.options.deterministic else 0
            decoder += max(whole, _SLAB_BYTES)
            lasting += whole if request_slots > FEW_ROWS else 0
        view = self._view_tokens(image)
        others = [decoder + tokens * self.row_bytes, self.audio.working_bytes(self.vision_size) if self.audio else 0]
        encoder = paused = 0
        if self.vision:
            tower = self.vision.spec
            encoder = tower.working_bytes(view, self.vision_size, self.fused)
            lasting += tower.graph_bytes(self._pack(image), self.vision_size) if self.fused else 0
            if self.audio and self.audio.most_tokens > self.slice_tokens:
                paused = self.audio.paused_bytes(self.vision_size, in_attention=not self.on_gpu)
            if view > self.slice_tokens:
                paused = max(paused, tower.paused_bytes(view, self.vision_size, in_attention=not self.on_gpu))
            if paused:  # between its slices, all else may run, small views too
                others.append(tower.working_bytes(min(view, self.slice_tokens), self.vision_size, self.fused))
        return lasting + int(_FRAGMENTATION * max(encoder, paused + max(others)))

    def _refusal(self, budget: int, narrow_dtype: str | None, quantization: str | None) -> str:
        remedies = [f"--quantization {quantization}, with which it fits"] if quantization else []
        remedies += [f"--dtype {narrow_dtype}"] if narrow_dtype and self.dtype == torch.float32 else []
        remedies += ["a higher --tp"] if self.on_gpu else []
        if self.weights < budget:
            remedies += ["a lower --max-model-len, --max-batch-size or --max-step-tokens"]
        remedies += ["a higher --gpu-memory"] if self.options.gpu_memory else []
        return (
            f"The model needs at least {in_units(self.least_budget)} ({in_units(self.weights)} of it weights), and "
            f"{in_units(budget)} is available. Try {'; '.join([*remedies, 'a smaller model'])}."
        )


def _last_fitting(sizes: range, budget: int, need: Callable[[int], int]) -> int:
    """The first of `sizes` is known to fit."""
    return sizes[bisect_right(sizes[1:], budget, key=need)]
