"""What a family's file tells the engine, `check`, `prepare` and Compare."""

import copy
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from ..checkpoint import Checkpoint, Fields, StoredTensor
from ..generation_config import GenerationRules
from ..inputs.text.chat_format import ChatFormat
from ..inputs.vision import PixelRange as PixelRange
from ..inputs.vision import Vision, VisionProcessor
from ..models.decoder.spec import DecoderNames, DecoderSpec, Shard, decoder_table, shard
from ..models.encoders.audio import AudioSpec, audio_table
from ..models.linear import Matrix
from ..models.loading.quantized import Quantization
from ..models.loading.weights import Source, Table
from .experts import stored_layout
from .quantization import rounded_on_load

AUDIO_PREFIX = "audio."  # starts our names for the audio encoder's tensors
# Modules that only hold others, which each release nests in its own way, and then the first that is more.
_CONTAINERS = re.compile(r"^((?:model\.|language_model\.)*)(\w+)")

Files = dict[str, dict[str, Any]]  # JSON files, by name
TensorReader = Callable[[str], Tensor]  # by published name


@dataclass(frozen=True)
class Family:
    """One checkpoint's model, as the engine runs it."""

    title: str
    decoder: DecoderSpec
    names: DecoderNames
    chat_format: ChatFormat
    vision: Vision | None = None
    audio: AudioSpec | None = None
    buffers: str = r"\.inv_freq$"  # stored tensors that are no weights
    drafter: str = ""  # the module for multi-token prediction that a checkpoint may hold, and the engine leaves unread
    unused: frozenset[str] = frozenset()  # other tensors that a checkpoint may hold, by their published names
    renamed: Callable[[str], str | None] = lambda name: None  # the published name, where transformers knows it
    notes: tuple[str, ...] = ()  # what the user should know about how the checkpoint was read
    tower_from_tensors: bool = False  # the config does not give the vision tower's sizes
    speaks: bool = False  # with the speech models in the checkpoint's vita_tts_ckpt
    tower_overflows_float16: bool = False  # its published weights are reported to
    generation: GenerationRules = field(default_factory=GenerationRules)

    @property
    def takes(self) -> tuple[str, ...]:
        """The kinds of media."""
        takes_video = self.vision and self.vision.video_placeholder
        return tuple(
            kind for kind, has in (("image", self.vision), ("video", takes_video), ("audio", self.audio)) if has
        )

    @property
    def embedding(self) -> str:
        return f"{self.names.body}{self.names.embedding}.weight"

    @property
    def head(self) -> str:
        return f"{self.names.head}.weight"

    def sources(self) -> dict[str, Source]:
        """Every tensor that the checkpoint should store, by its published name."""
        tables = self.tables(shard(self.decoder, 0, 1, False))
        return {source.name: source for table in tables for sources in table.values() for source in sources}

    def quantized_sources(self) -> dict[Source, Quantization]:
        """The plain form of each matrix that runs quantized, and how it does."""
        matrices = (one for one in self.tables(shard(self.decoder, 0, 1, False))[0].values() if isinstance(one, Matrix))
        return {s: one.method for one in matrices if isinstance(one.method, Quantization) for s in one.sources}

    def tables(self, part: Shard) -> tuple[Table, Table]:
        """The decoder's and the encoders'."""
        vision = self.vision.table() if self.vision else {}
        audio = audio_table(self.audio) if self.audio else {}
        return decoder_table(self.decoder, self.names, part), vision | {AUDIO_PREFIX + k: v for k, v in audio.items()}

    def stored(self, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
        """The checkpoint's weights under their published names."""
        return {self.published(name): tensor for name, tensor in checkpoint.tensors.items() if self.reads(name)}

    def reads(self, name: str) -> bool:
        return not (re.search(self.buffers, name) or self.drafts_with(name) or self.published(name) in self.unused)

    def drafts_with(self, name: str) -> bool:
        return bool(self.drafter) and self.published(name).startswith(f"{self.drafter}.")

    def fitted_to(self, checkpoint: Checkpoint) -> "Family":
        """With what only the tensors can tell. A stored head is used even if the config calls it tied."""
        stored, vision = self.stored(checkpoint), copy.copy(self.vision)
        if isinstance(vision, VisionProcessor) and self.tower_from_tensors:
            layer = re.compile(rf"{re.escape(vision.names.blocks)}\.(\d+)\.{re.escape(vision.names.mlp_out)}\.weight")
            shapes = {
                int(match[1]): tensor.shape for name, tensor in stored.items() if (match := layer.fullmatch(name))
            }
            if len(shapes.get(0, ())) == 2:
                vision.spec = replace(vision.spec, layers=max(shapes) + 1, width=shapes[0][0], mlp_width=shapes[0][1])
        tied = self.decoder.tied and self.head not in stored
        names = replace(self.names, expert_layout=stored_layout(self.decoder, stored) or self.names.expert_layout)
        if quantization := self.decoder.quantization:
            quantization = replace(quantization, shapes={name: tensor.shape for name, tensor in stored.items()})
        decoder = replace(self.decoder, tied=tied, quantization=quantization)
        fitted = replace(self, decoder=decoder, names=names, vision=vision)
        return replace(fitted, unused=self.unused | fitted._empty_biases(stored)) if quantization else fitted

    def _empty_biases(self, stored: dict[str, StoredTensor]) -> set[str]:
        """Some quantizers give every matrix a bias. One that the model lacks must be zero, or it stays a fault."""
        spare = {source.name.removesuffix("weight") + "bias" for source in self.quantized_sources()} & stored.keys()
        at_hand = {name for name in spare if stored[name].file.suffix == ".safetensors" and stored[name].file.is_file()}
        return {name for name in spare - self.sources().keys() if name not in at_hand or not stored[name].read().any()}

    def quantized_to(self, choice: str) -> "Family":
        """As `--quantization` asks."""
        return replace(self, decoder=rounded_on_load(self.decoder, choice))

    def published(self, name: str) -> str:
        """A name counts from the first of the model's own modules in it, such as `layers` or `visual`.

        What comes before that is a trainer's, and so are steps such as `_orig_mod` anywhere.
        """
        steps = [step for step in name.split(".") if not step.startswith("_")]
        if known := self.renamed(".".join(steps)):
            return known
        first = next((at for at, step in enumerate(steps) if step in self._containers), None)
        name = name if first is None else self._containers[steps[first]] + ".".join(steps[first:])
        return self.renamed(name) or name

    @functools.cached_property
    def _containers(self) -> dict[str, str]:
        """The model's outermost own modules, each with what comes before it in a published name."""
        splits = (_CONTAINERS.split(name) for name in (*self.sources(), *self.unused, self.head, self.drafter) if name)
        return {module: containers for _, containers, module, _ in splits}


@dataclass(frozen=True)
class OwnCode:
    """Compare's reference for a model that transformers has no class for."""

    name: str  # as the reference's process knows it
    packages: str  # for pip, beside torch and torchvision
    repository: str = ""  # where the code is, if not in the checkpoint
    # For code that comes without its preprocessing: a picture's pixel values, under the processor's settings.
    tiles: Callable[[Checkpoint, Image.Image, dict[str, object]], np.ndarray] | None = None


@dataclass(frozen=True)
class Architecture:
    """What is known of a `model_type`, even where a checkpoint is too faulty to be described."""

    model_type: str
    title: str
    describe: Callable[[Checkpoint], Family]
    # The files that its publisher's processor would have saved, for `prepare` to write where they are missing.
    processor_files: Callable[[Checkpoint], Files] = lambda checkpoint: {}
    own_code: Callable[[Checkpoint], OwnCode | None] = lambda checkpoint: None
    # The folders that config.json only names, under the names that they should have inside a copy.
    side_folders: Callable[[Checkpoint], dict[str, Path]] = lambda checkpoint: {}
    # A publisher's demo may want another layout: the files that a checkpoint lacks for it, how to know such a copy,
    # and the name under which that keeps the published config.json.
    demo_files: Callable[[Checkpoint, Family, TensorReader | None], Files] = lambda checkpoint, family, read: {}
    is_demo_copy: Callable[[Fields], bool] = lambda config: False
    original_config: str = ""
