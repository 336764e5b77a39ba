"""One rank: it encodes, runs the decoder and samples. All of it is called from one thread."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vergence_kernels import sample_params
from vergence_kernels.cpu.jobs import own_threads

from ..hardware import use_one_thread
from ..models.capture import Capturer
from ..models.collectives import Collectives
from ..models.decoder.parts import SharedCacheSpec, StateSpec
from ..runtime.protocol import EncoderWork, Loaded, Masks, Progress, Reset, ScheduledBatch, Setup, Step, StepOutput
from ..transfers import download, upload
from .batching import Layout
from .graphs import StepGraphs
from .loading import load_model
from .recording import Recording
from .sampler import Sampler


@dataclass(frozen=True)
class Launched:
    """A step that the device may still be working on."""

    done: torch.cuda.Event | None
    read: Callable[[], StepOutput]

    def output(self) -> StepOutput:
        if self.done:
            self.done.synchronize()
        return self.read()


@dataclass
class _Unsampled:
    """A step between its forward pass and its sampling."""

    batch: ScheduledBatch | None = None
    hidden: Tensor | None = None  # of its sampled rows
    scored: Tensor | None = None
    unencoded: list[str] = field(default_factory=list)
    recording: Recording = field(default_factory=Recording)


class Worker:
    @torch.inference_mode()
    def __init__(self, setup: Setup, device: torch.device, peers: Collectives, progress: Progress) -> None:
        self.setup, self.device = setup, device
        if device.type == "cuda":
            torch.cuda.set_device(device)
            if setup.memory_cap:
                share = setup.memory_cap / torch.cuda.get_device_properties(device).total_memory
                torch.cuda.set_per_process_memory_fraction(min(share, 1.0), device)
        elif setup.deterministic:
            own_threads.set(torch.get_num_threads())
            use_one_thread()  # BLAS picks its order of summation from the thread count
        self.decoder, self._decoder_bytes, self.encoder = load_model(setup, device, peers, progress)
        self.sampler = Sampler(self.decoder.ops, setup.request_slots, self.decoder.spec.vocabulary, device)
        self.cache: list[Tensor] = []
        self.graphs: StepGraphs | None = None
        self._unsampled = _Unsampled()
        self._resize_cache(setup.blocks)
        if device.type == "cuda":
            self._warm_up(progress)
        self.reset(Reset(setup.blocks))

    @torch.inference_mode()
    def forward(self, step: Step) -> None:
        if step.blocks > self.blocks:
            self._resize_cache(step.blocks)
        pending = self._unsampled = _Unsampled(batch := step.batch)
        pending.unencoded = self._encode(step.encoder, pending.recording)
        if batch:
            hidden = self._hidden_states(batch, pending.recording)
            pending.scored = self._score_prompts(batch, hidden)
            every_row = len(batch.sampled_rows) == len(hidden)
            pending.hidden = hidden if every_row else hidden[upload(batch.sampled_rows, self.device)]
            for slot_setup in batch.slot_setups:
                self.sampler.set_up(slot_setup)
            for fork in batch.slot_forks:
                self.sampler.fork(fork)

    @torch.inference_mode()
    def sample(self, masks: Masks) -> Launched:
        pending, self._unsampled = self._unsampled, _Unsampled()
        batch, hidden, sampled, kept = pending.batch, pending.hidden, None, []
        unencoded, recording, scored = pending.unencoded, pending.recording, pending.scored
        if batch and hidden is not None and len(hidden):
            if masks.rows is not None:
                self.sampler.set_masks(masks.rows)
            if self.graphs and not batch.kept_logits:
                result = self.graphs.sample(hidden, batch.sample_params)
            else:
                logits = self.decoder.logits(hidden)
                result = self.sampler.sample(logits, upload(batch.sample_params, self.device))
                kept = [download(logits[row].clone()) for row in batch.kept_logits]
            wants_logprobs = (batch.sample_params.view(sample_params.ROW)["top_logprobs"] != sample_params.NONE).any()
            sampled = download(result), None if wants_logprobs else 1

        def read() -> StepOutput:
            tokens = sampled and sampled[0].numpy()[:, : sampled[1]]
            logits = [row.numpy().copy() for row in kept]
            return StepOutput(
                tokens, logits, unencoded, recording.records(), None if scored is None else scored.numpy()
            )

        return Launched(torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None, read)

    @torch.inference_mode()
    def reset(self, order: Reset) -> None:
        self._unsampled = _Unsampled()
        if self.encoder:
            self.encoder.clear()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        if order.blocks != self.blocks:
            self.cache, self.graphs = [], None
            if self.device.type == "cuda":
                torch.cuda.empty_cache()
            self._resize_cache(order.blocks)
        if self.device.type == "cuda" and self.decoder.ops.graphable and not self.graphs:
            self.graphs = StepGraphs(self.decoder, self.cache, self.sampler, self.setup, Capturer())

    def report(self) -> Loaded:
        ops = self.decoder.ops
        vision = {"vision": self.encoder.tower.attention} if self.encoder else {}
        attention = vision | {"prefill": ops.prefill_name, "decode": ops.decode_name}
        return Loaded(attention, self.graphs is not None, self._decoder_bytes, ops.fp8_arithmetic)

    def _resize_cache(self, blocks: int) -> None:
        """One tensor a layer, so that growing needs room for only one more layer at a time."""
        self.blocks = 0  # until every layer has its room
        for index, (mixer, _) in enumerate(self.decoder.part.layers):
            spec, old = mixer.cache, self.cache[index] if index < len(self.cache) else None
            if isinstance(spec, SharedCacheSpec):
                layer = self.cache[spec.layer]
            elif old is not None and (isinstance(spec, StateSpec) or spec.window):
                layer = old  # these never grow, and on a CPU only the parts that were used take memory
            elif isinstance(spec, StateSpec):
                layer = torch.empty(self.setup.state_slots, *spec.shape, dtype=torch.float32, device=self.device)
            else:
                slots = (self.setup.window_blocks if spec.window else blocks) * self.setup.block_size
                layer = torch.empty(2, slots, spec.heads, spec.head_size, dtype=self.decoder.dtype, device=self.device)
                if old is not None:
                    layer[:, : old.shape[1]] = old
            self.cache[index : index + 1] = [layer]
        self.blocks = blocks

    def _encode(self, work: EncoderWork, recording: Recording) -> list[str]:
        """Returns the keys for which memory ran out."""
        if not (encoder := self.encoder):
            return []
        for key in work.forget:
            encoder.forget(key)
        if work.sliced:
            encoder.begin_sliced(work.sliced)
        failed = encoder.advance(work.slice_until) if work.slice_until else []
        return failed + (encoder.encode(work.items, recording) if work.items else [])

    def _hidden_states(self, scheduled: ScheduledBatch, recording: Recording) -> Tensor:
        has_deepstack = scheduled.splices and self.encoder and self.encoder.tower.row_width > self.decoder.spec.width
        if self.graphs and not (scheduled.recorded or has_deepstack):
            hidden = self.graphs.forward(scheduled, partial(self._splice, scheduled))
            if hidden is not None:
                return hidden
        layout = Layout.of(len(scheduled.tokens), len(scheduled.extents), self.decoder.spec, self.setup)
        batch = layout.exactly(scheduled, upload(layout.pack(scheduled), self.device))
        residual = self.decoder.embed(self.sampler.resolve(batch.tokens))
        batch = replace(batch, deepstack_features=self._splice(scheduled, residual))
        record = recording.of_sequences(scheduled) if self.decoder.peers.rank == 0 else None  # all have the same rows
        return self.decoder.forward(residual, batch, self.cache, record)

    def _score_prompts(self, batch: ScheduledBatch, hidden: Tensor) -> Tensor | None:
        """As many rows at a time as a step may sample, since the memory plan has room for the logits of so many."""
        if batch.scored_rows is None or batch.scored_params is None:
            return None
        rows, params = (
            upload(array, self.device).split(self.setup.request_slots)
            for array in (batch.scored_rows, batch.scored_params)
        )
        logits = (self.decoder.logits(hidden[some]) for some in rows)
        return download(torch.cat(list(map(self.sampler.sample, logits, params))))

    def _splice(self, scheduled: ScheduledBatch, residual: Tensor) -> tuple[tuple[int, Tensor], ...]:
        """Puts the items' rows in the place of their tokens' embeddings. Returns any deepstack features."""
        deepstack = []
        for splice in scheduled.splices:
            assert self.encoder
            rows = self.encoder.rows(splice.key, splice.first, splice.count).unflatten(1, (-1, residual.shape[1]))
            residual[splice.row : splice.row + splice.count] = rows[:, 0]
            deepstack += [(splice.row, rows[:, 1:])] if rows.shape[1] > 1 else []
        return tuple(deepstack)

    def _warm_up(self, progress: Progress) -> None:
        """Runs every kernel variant once, so that no request waits for the compiler."""
        progress("Compiling kernels", 0.0)
        if self.decoder.ops.row_classes:
            from vergence_kernels.triton.precompile import in_parallel

            with in_parallel(self.device, lambda share: progress("Compiling kernels", share)):
                self._run_every_kernel()
        self._run_every_kernel()
        if self.encoder:
            self.encoder.capture()
        progress("Compiling kernels", 1.0)

    def _run_every_kernel(self) -> None:
        decoder, setup = self.decoder, self.setup
        for rows in (1, *decoder.ops.row_classes):
            self._hidden_states(self._idle_batch([min(rows, setup.max_length)]), Recording())
            if rows <= 2 * setup.request_slots:
                self._hidden_states(self._idle_batch([1] * min(rows, setup.request_slots)), Recording())
                logits = decoder.logits(torch.zeros(rows, decoder.spec.width, dtype=decoder.dtype, device=self.device))
                padding = np.full((rows, sample_params.ROW_WORDS), sample_params.NONE, np.int32)
                self.sampler.sample(logits, upload(padding, self.device))
        if self.encoder:
            self.encoder.warm_up()

    def _idle_batch(self, lengths: list[int]) -> ScheduledBatch:
        """Sequences that all write to the first block."""
        rows, first_rows = sum(lengths), np.cumsum([0, *lengths[:-1]])
        zeros, extents = (
            np.zeros(rows, np.int32),
            np.array([first_rows, lengths, lengths, [0] * len(lengths)], np.int32),
        )
        positions = np.zeros((self.decoder.spec.axes, rows), np.int32)
        return ScheduledBatch(zeros, positions, zeros, extents.T, zeros, [], zeros[:0], zeros[:0], [], [], [])
