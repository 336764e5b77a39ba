"""What a family must tell the engine."""

import copy
import re
from dataclasses import dataclass, replace

from ..checkpoint import Checkpoint, StoredTensor
from ..inputs.text.chat_format import ChatFormat
from ..inputs.vision import PixelRange as PixelRange
from ..inputs.vision import VisionProcessor
from ..models.decoder.spec import DecoderNames, DecoderSpec, Shard, decoder_table
from ..models.encoders.audio import AudioSpec, audio_table
from ..models.encoders.vision_spec import vision_table
from ..models.loading.weights import Table

AUDIO_PREFIX = "hearing."  # starts our names for the audio encoder's tensors
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|base_model\.model\.)+")  # what trainers put before every name


@dataclass(frozen=True)
class Family:
    title: str
    decoder: DecoderSpec
    names: DecoderNames
    chat_format: ChatFormat
    vision: VisionProcessor | None = None
    audio: AudioSpec | None = None
    renames: tuple[tuple[str, str], ...] = ()  # (prefix in other layouts, prefix in the published one)
    buffers: str = r"\.inv_freq$"  # stored tensors that are no weights
    notes: tuple[str, ...] = ()  # what the user should know about how the checkpoint was read
    tower_from_tensors: bool = False  # the config does not give the vision tower's sizes
    speaks: bool = False  # with the speech models in the checkpoint's vita_tts_ckpt

    @property
    def takes(self) -> tuple[str, ...]:
        """The kinds of media."""
        watches = self.vision and self.vision.video_placeholder
        return tuple(kind for kind, has in (("image", self.vision), ("video", watches), ("audio", self.audio)) if has)

    def tables(self, part: Shard) -> tuple[Table, Table]:
        """The decoder's and the encoders'."""
        vision = vision_table(self.vision.spec, self.vision.names) if self.vision else {}
        audio = audio_table(self.audio) if self.audio else {}
        return decoder_table(self.decoder, self.names, part), vision | {AUDIO_PREFIX + k: v for k, v in audio.items()}

    def stored(self, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
        """The checkpoint's weights under their published names."""
        return {
            self.published(name): tensor
            for name, tensor in checkpoint.tensors.items()
            if not re.search(self.buffers, name)
        }

    def fitted_to(self, checkpoint: Checkpoint) -> "Family":
        """With what only the tensors can tell. A stored head is used even if the config calls it tied."""
        stored, vision = self.stored(checkpoint), copy.copy(self.vision)
        if vision and self.tower_from_tensors:
            layer = re.compile(rf"{re.escape(vision.names.blocks)}\.(\d+)\.{re.escape(vision.names.mlp_out)}\.weight")
            shapes = {
                int(match[1]): tensor.shape for name, tensor in stored.items() if (match := layer.fullmatch(name))
            }
            if len(shapes.get(0, ())) == 2:
                vision.spec = replace(vision.spec, layers=max(shapes) + 1, width=shapes[0][0], mlp_width=shapes[0][1])
        tied = self.decoder.tied and f"{self.names.head}.weight" not in stored
        return replace(self, decoder=replace(self.decoder, tied=tied), vision=vision)

    def published(self, name: str) -> str:
        name = _WRAPPERS.sub("", name)
        return next((new + name.removeprefix(old) for old, new in self.renames if name.startswith(old)), name)
