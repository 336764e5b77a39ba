"""Loads one rank's share of a model, and runs steps on it. All of it is called from one thread."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vergence_kernels.ops import Ops, Unavailable, c_ops, select_ops

from ..checkpoint import Checkpoint
from ..errors import SetupError
from ..families import family_of
from ..families.family import AUDIO_PREFIX
from ..hardware import upload, use_one_thread
from ..models.collectives import Collectives
from ..models.decoder.cpu_graph import CpuGraphDecoder
from ..models.decoder.model import Decoder
from ..models.decoder.parts import Batch
from ..models.decoder.spec import shard
from ..models.encoders.audio import AudioEncoder
from ..models.encoders.vision import Tower
from ..models.loading import packed, weights
from ..runtime.protocol import (
    Loaded,
    Progress,
    Reset,
    SampledToken,
    SampleParams,
    ScheduledChunk,
    Setup,
    Step,
    StepOutput,
)
from .batching import Layout, token_by_token
from .encoder import Encoder
from .graphs import DecodeGraphs
from .recording import Recording
from .sampler import Sampler, Seated


@dataclass(frozen=True)
class Launched:
    """A step that the device may still be working on."""

    done: torch.cuda.Event | None
    read: Callable[[], StepOutput]

    def ready(self) -> bool:
        return self.done is None or self.done.query()

    def outcome(self) -> StepOutput:
        if self.done:
            self.done.synchronize()
        return self.read()


def ops_for(setup: Setup, dtype: str, device: torch.device) -> Ops:
    if setup.c_kernels:
        return c_ops(setup.deterministic)
    try:
        return select_ops(device, getattr(torch, dtype), setup.attention, setup.deterministic)
    except Unavailable as error:
        raise SetupError(f"--attention {setup.attention} cannot run here: {error}.") from error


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
            use_one_thread()  # BLAS picks its order of summation from the thread count
        self.cache: list[Tensor] = []
        self.graphs: DecodeGraphs | None = None
        self._load(peers, progress)
        self.sampler = Sampler(self.decoder.ops, setup.request_slots, self.decoder.spec.vocabulary, device)
        self._resize_cache(setup.blocks)
        if device.type == "cuda":
            self._warm_up(progress)
        self.reset(Reset(setup.blocks))

    @torch.inference_mode()
    def launch(self, step: Step) -> Launched:
        if step.blocks > self.blocks:
            self._resize_cache(step.blocks)
        unencoded, recording = [], Recording()
        if self.encoder:
            for key in step.forget:
                self.encoder.forget(key)
            if step.encode:
                self.encoder.begin(step.encode, recording)
            unencoded = self.encoder.advance(step.encode_share) if step.encode_share else []
        drawn = self._run(step.runs, recording) if step.runs else list
        done = torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None
        return Launched(done, lambda: StepOutput(drawn(), unencoded, recording.records()))

    @torch.inference_mode()
    def reset(self, order: Reset) -> None:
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
            self.graphs = DecodeGraphs(self._decode, self.setup, self.decoder.spec.axes, self.device)

    def report(self) -> Loaded:
        ops = self.decoder.ops
        vision = {"vision": self.encoder.tower.ops.packed_name} if self.encoder else {}
        attention = vision | {"prefill": ops.prefill_name, "decode": ops.decode_name}
        return Loaded(attention, self.graphs is not None, self._decoder_bytes)

    def _load(self, peers: Collectives, progress: Progress) -> None:
        setup, device = self.setup, self.device
        checkpoint = Checkpoint(setup.folder if Path(setup.folder).is_dir() else setup.model)
        family = family_of(checkpoint)
        family = family if setup.random_weights else family.fitted_to(checkpoint)
        ops = ops_for(setup, setup.dtype, device)
        vision_ops = ops_for(setup, setup.vision_dtype, device)
        part = shard(family.decoder, peers.rank, peers.ranks, setup.deterministic)
        stored = None if setup.random_weights else family.stored(checkpoint)
        read = weights.random_reader(device) if stored is None else weights.file_reader(stored)
        decoder_table, vision_table = family.tables(part)
        total, so_far = weights.parameters(decoder_table) + weights.parameters(vision_table), 0

        def count(numbers: int) -> None:
            nonlocal so_far
            so_far += numbers
            progress("Loading weights", so_far / total)

        def load(table: weights.Table, dtype_name: str) -> weights.Weights:
            dtype = getattr(torch, dtype_name)
            table = packed.for_c_kernels(table, dtype, stored) if setup.c_kernels else table
            return weights.load(table, read, dtype, device, count)

        tensors = load(decoder_table, setup.dtype)
        self._decoder_bytes = tensors.nbytes
        kind = CpuGraphDecoder if setup.c_kernels and peers.ranks == 1 and not family.decoder.awq else Decoder
        self.decoder = kind(family.decoder, part, tensors, ops, peers, setup.max_length)
        self.encoder: Encoder | None = None
        if family.vision:
            tensors = load(vision_table, setup.vision_dtype)
            audio = AudioEncoder(family.audio, tensors.under(AUDIO_PREFIX), vision_ops) if family.audio else None
            self.encoder = Encoder(Tower(family.vision.spec, tensors, vision_ops), audio, setup, peers)
            self._smallest_view = family.vision.smallest_view

    def _resize_cache(self, blocks: int) -> None:
        """One tensor a layer, so that growing needs room for only one more layer at a time."""
        self.blocks = 0  # until every layer has its room
        for index, (mixer, _) in enumerate(self.decoder.part.layers):
            shape = (2, blocks * self.setup.block_size, *mixer.cache)
            layer = torch.empty(shape, dtype=self.decoder.dtype, device=self.device)
            if index < len(self.cache):
                layer[:, : self.cache[index].shape[1]] = self.cache[index]
            self.cache[index : index + 1] = [layer]
        self.blocks = blocks

    def _run(self, runs: list[ScheduledChunk], recording: Recording) -> Callable[[], list[SampledToken]]:
        hidden = self._hidden_states(runs, recording)
        rows = [Seated(run.request_slot, run.draw) for run in runs if run.draw]
        return self.sampler.sample(self.decoder.logits(hidden), rows) if rows else list

    def _hidden_states(self, runs: list[ScheduledChunk], recording: Recording) -> Tensor:
        """Those of the last token of each run that has a draw."""
        if self.graphs and self._fits_a_graph(runs):
            hidden = self.graphs.replay([single for run in runs for single in token_by_token(run)])
        else:
            hidden = self._forward(runs, recording)
        ends = accumulate(len(run.tokens) for run in runs)
        last_rows = [end - 1 for run, end in zip(runs, ends, strict=True) if run.draw]
        return hidden if len(last_rows) == len(hidden) else hidden[upload(np.array(last_rows, int), self.device)]

    def _fits_a_graph(self, runs: list[ScheduledChunk]) -> bool:
        """A few tokens of text, such as a follow-up question, take less time to compute than to launch."""
        rows, ops = sum(len(run.tokens) for run in runs), self.decoder.ops
        most = self.setup.request_slots if ops.prefill_name == ops.decode_name else len(runs)
        return rows <= most and not any(run.splices or run.record for run in runs)

    def _forward(self, runs: list[ScheduledChunk], recording: Recording) -> Tensor:
        layout = Layout(sum(len(run.tokens) for run in runs), len(runs), self.decoder.spec.axes, self.setup.block_size)
        packed, extents = layout.pack(runs)
        batch = layout.unpack(upload(packed, self.device), extents, max(extent.length for extent in extents))
        residual, deepstack_features = self._embed(batch), []
        for run, extent in zip(runs, extents, strict=True):
            for splice in run.splices:
                assert self.encoder
                at = extent.first_row + splice.at
                rows = self.encoder.rows(splice.key, splice.first, splice.count).unflatten(1, (-1, residual.shape[1]))
                residual[at : at + splice.count] = rows[:, 0]
                deepstack_features += [(at, rows[:, 1:])] if rows.shape[1] > 1 else []
        record = recording.of_runs(runs) if self.decoder.peers.rank == 0 else None  # every rank has the same rows
        return self.decoder.forward(
            residual, replace(batch, deepstack_features=tuple(deepstack_features)), self.cache, record
        )

    def _embed(self, batch: Batch) -> Tensor:
        last_drawn = self.sampler.last_tokens[(-1 - batch.tokens).clamp(min=0)]
        return self.decoder.embed(torch.where(batch.tokens < 0, last_drawn, batch.tokens))

    def _decode(self, batch: Batch) -> Tensor:
        return self.decoder.forward(self._embed(batch), batch, self.cache)

    def _warm_up(self, progress: Progress) -> None:
        """Runs every kernel variant once, so that no request waits for the compiler."""
        setup, row_classes = self.setup, (1, *self.decoder.ops.row_classes)
        table = np.zeros(-(-max(row_classes) // setup.block_size), np.int32)
        for index, rows in enumerate(row_classes):
            progress("Compiling kernels", index / len(row_classes))
            length, draw = min(rows, setup.max_length), SampleParams(1.0, 0, 2, 0.5, [1.0, 0, 0], [[0], []], 1)
            self.launch(Step([ScheduledChunk(0, 0, [0] * length, 0, table, [], draw)])).outcome()
            if rows < 2 * setup.request_slots:
                self.decoder.logits(self.decoder.first_norm.weight.new_zeros(rows, self.decoder.spec.width))
        if self.encoder:
            width, height = self._smallest_view
            list(self.encoder.tower.encode([torch.zeros(height, width, 3, dtype=torch.uint8, device=self.device)]))
            if audio_encoder := self.encoder.audio_encoder:
                audio_encoder.encode(torch.zeros(64, audio_encoder.spec.bank.bins))
        progress("Compiling kernels", 1.0)
