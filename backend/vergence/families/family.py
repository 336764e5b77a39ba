"""What a family must tell the engine."""

import copy
import re
from dataclasses import dataclass, replace

from ..checkpoint import Checkpoint, StoredTensor
from ..models.decoder_spec import DecoderNames, DecoderSpec, Shard, decoder_table
from ..models.hearing import HearingSpec, hearing_table
from ..models.vision_spec import vision_table
from ..models.weights import Table
from ..text.dialect import Dialect
from .sight import PixelRange as PixelRange
from .sight import Sight

HEARING = "hearing."  # starts our names for the audio encoder's tensors
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|base_model\.model\.)+")  # what trainers put before every name


@dataclass(frozen=True)
class Family:
    title: str
    decoder: DecoderSpec
    names: DecoderNames
    dialect: Dialect
    sight: Sight | None = None
    hearing: HearingSpec | None = None
    renames: tuple[tuple[str, str], ...] = ()  # (prefix in other layouts, prefix in the published one)
    buffers: str = r"\.inv_freq$"  # stored tensors that are no weights
    notes: tuple[str, ...] = ()  # what the user should know about how the checkpoint was read
    tower_from_tensors: bool = False  # the config does not give the vision tower's sizes
    speaks: bool = False  # with the speech models in the checkpoint's vita_tts_ckpt

    @property
    def takes(self) -> tuple[str, ...]:
        """The kinds of media."""
        watches = self.sight and self.sight.video_placeholder
        return tuple(kind for kind, has in (("image", self.sight), ("video", watches), ("audio", self.hearing)) if has)

    def tables(self, part: Shard) -> tuple[Table, Table]:
        """The decoder's and the encoders'."""
        vision = vision_table(self.sight.spec, self.sight.names) if self.sight else {}
        hearing = hearing_table(self.hearing) if self.hearing else {}
        return decoder_table(self.decoder, self.names, part), vision | {HEARING + k: v for k, v in hearing.items()}

    def stored(self, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
        """The checkpoint's weights under their published names."""
        return {
            self.published(name): tensor
            for name, tensor in checkpoint.tensors.items()
            if not re.search(self.buffers, name)
        }

    def fitted_to(self, checkpoint: Checkpoint) -> "Family":
        """With what only the tensors can tell. A stored head is used even if the config calls it tied."""
        stored, sight = self.stored(checkpoint), copy.copy(self.sight)
        if sight and self.tower_from_tensors:
            layer = re.compile(rf"{re.escape(sight.names.blocks)}\.(\d+)\.{re.escape(sight.names.mlp_out)}\.weight")
            shapes = {
                int(match[1]): tensor.shape for name, tensor in stored.items() if (match := layer.fullmatch(name))
            }
            if len(shapes.get(0, ())) == 2:
                sight.spec = replace(sight.spec, layers=max(shapes) + 1, width=shapes[0][0], mlp_width=shapes[0][1])
        tied = self.decoder.tied and f"{self.names.head}.weight" not in stored
        return replace(self, decoder=replace(self.decoder, tied=tied), sight=sight)

    def published(self, name: str) -> str:
        name = _WRAPPERS.sub("", name)
        return next((new + name.removeprefix(old) for old, new in self.renames if name.startswith(old)), name)
