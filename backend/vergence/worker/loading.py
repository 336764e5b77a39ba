"""Loads one rank's share of a model."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from vergence_kernels.ops import Ops, Unavailable, c_ops, select_ops

from ..checkpoint import Checkpoint
from ..errors import SetupError
from ..families import family_of
from ..families.family import AUDIO_PREFIX
from ..families.tensor_check import require_tensors
from ..inputs.adapted import AdaptedVision
from ..inputs.vision import VisionProcessor
from ..models.collectives import Collectives
from ..models.decoder.cpu_graph import CpuGraphDecoder
from ..models.decoder.model import Decoder
from ..models.decoder.spec import shard
from ..models.encoders.audio import AudioEncoder
from ..models.encoders.transformers_tower import TransformersTower
from ..models.encoders.vision import Tower
from ..models.loading import packed, weights
from ..runtime.protocol import Progress, Setup
from .encoder import Encoder

_JOINED_BY_PYTORCH = ("per_layer_in.weight", "delta_gates.weight", "shared_in.weight")  # to the other parts of a layer


class RankModel(NamedTuple):
    decoder: Decoder
    decoder_bytes: int
    encoder: Encoder | None = None


def ops_for(setup: Setup, dtype: str, device: torch.device) -> Ops:
    if setup.c_kernels:
        return c_ops(setup.deterministic)
    try:
        return select_ops(device, getattr(torch, dtype), setup.attention, setup.deterministic)
    except Unavailable as error:
        raise SetupError(f"--attention {setup.attention} cannot run here: {error}.") from error


def load_model(setup: Setup, device: torch.device, peers: Collectives, progress: Progress) -> RankModel:
    if Path(setup.folder).is_dir():
        checkpoint = Checkpoint(setup.folder, model_impl=setup.model_impl)
    else:  # a rank on another machine
        checkpoint = Checkpoint(setup.model, setup.revision, progress=progress, model_impl=setup.model_impl)
    family = family_of(checkpoint)
    family = family if setup.random_weights else require_tensors(family, checkpoint)
    family = family.quantized_to(setup.quantization)
    ops, vision_ops = (ops_for(setup, dtype, device) for dtype in (setup.dtype, setup.vision_dtype))
    if device.type == "cuda" and ops.row_classes:
        from vergence_kernels.triton.precompile import hash_compiler

        hash_compiler()
    part = shard(family.decoder, peers.rank, peers.ranks, setup.deterministic)
    stored = None if setup.random_weights else family.stored(checkpoint)
    read = weights.random_reader(device) if stored is None else weights.file_reader(stored)
    decoder_table, vision_table = family.tables(part)
    total, so_far = weights.parameters(decoder_table) + weights.parameters(vision_table), 0

    def count(numbers: int) -> None:
        nonlocal so_far
        so_far += numbers
        progress("Loading weights", min(1.0, so_far / total))

    def load(table: weights.Table, dtype_name: str) -> weights.Weights:
        dtype = getattr(torch, dtype_name)
        table = packed.for_c_kernels(table, dtype, stored) if setup.c_kernels else table
        return weights.load(table, read, dtype, device, count)

    tensors = load(decoder_table, setup.dtype)
    decoder_bytes = tensors.nbytes
    all_in_c = (
        setup.c_kernels and peers.ranks == 1 and not any(name.endswith(_JOINED_BY_PYTORCH) for name in decoder_table)
    )
    kind = partial(CpuGraphDecoder, weight_bytes=decoder_bytes) if all_in_c else Decoder
    decoder = kind(family.decoder, part, tensors, ops, peers, setup.max_length)
    if not family.vision:
        return RankModel(decoder, decoder_bytes)
    tensors = load(vision_table, setup.vision_dtype)
    audio = AudioEncoder(family.audio, tensors.under(AUDIO_PREFIX), vision_ops) if family.audio else None
    tower: Tower | TransformersTower
    if isinstance(family.vision, AdaptedVision):
        tower = TransformersTower(family.vision.config, tensors, getattr(torch, setup.vision_dtype), device)
    else:
        assert isinstance(family.vision, VisionProcessor)
        tower = Tower(family.vision.spec, tensors, vision_ops)
    return RankModel(decoder, decoder_bytes, Encoder(tower, audio, setup, peers))
