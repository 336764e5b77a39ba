"""Reads VITA's speech files: for the decoder and for the codec, a JSON description and a pickle of weights."""

import json
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..checkpoint import Checkpoint, Fields
from ..errors import SetupError, one_line
from ..models.loading import weights
from ..models.loading.weights import Reader, Source
from .codec import CodecSpec
from .decoder import SpeechDecoderSpec

DECODER, CODEC = "vita_tts_ckpt/decoder", "vita_tts_ckpt/codec"
_RESTORE = "Copy it from the original checkpoint."


@dataclass(frozen=True)
class VoiceSpec:
    decoder: SpeechDecoderSpec
    codec: CodecSpec

    @property
    def bytes(self) -> int:
        """Weights and working space. Speech runs in float32, one sentence at a time."""
        numbers = weights.parameters(self.decoder.table()) + self.codec.parameters
        return 4 * numbers + self.decoder.working_bytes + self.codec.working_bytes


def missing(checkpoint: Checkpoint, with_weights: bool = True) -> list[str]:
    """The speech files that the checkpoint lacks. A hub model's are fetched."""
    names = ("model.json", "final.pt") if with_weights else ("model.json",)
    checkpoint.fetch(files := [f"{folder}/{name}" for folder in (DECODER, CODEC) for name in names])
    return [file for file in files if not checkpoint.has(file)]


def voice_spec(checkpoint: Checkpoint, text_width: int, with_weights: bool = True) -> VoiceSpec:
    """Raises `SetupError` if a file is missing, or describes a voice that does not fit the language model."""
    if lacking := missing(checkpoint, with_weights):
        raise SetupError(f"{checkpoint.name} has no {', '.join(lacking)}. {_RESTORE}")
    try:
        decoder, codec = _decoder_spec(checkpoint), _codec_spec(checkpoint.fields(f"{CODEC}/model.json"))
    except (ValueError, TypeError, LookupError) as error:
        raise SetupError(f"A model.json in vita_tts_ckpt is damaged ({one_line(error)}). {_RESTORE}") from error
    if text_width % decoder.width or decoder.width % (2 * decoder.heads) or decoder.codes != codec.codes:
        raise SetupError(f"{DECODER}/model.json does not fit this language model and codec. {_RESTORE}")
    return VoiceSpec(decoder, codec)


def pickle_reader(checkpoint: Checkpoint, folder: str) -> Reader:
    """Both pickles also hold parts that only training uses."""
    file = f"{folder}/final.pt"
    try:
        state = torch.load(checkpoint.folder / file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise SetupError(f"{file} is not a pickle of plain tensors, and no other is loaded. {_RESTORE}") from error
    except Exception as error:  # a cut-off file fails in the zip reader, the unpickler or the storage
        raise SetupError(f"{file} is truncated or damaged ({one_line(error)[:120]}). {_RESTORE}") from error
    tensors = {name.removeprefix("model."): tensor for name, tensor in _flat(state).items()}

    def read(source: Source) -> Tensor:
        if (tensor := tensors.get(source.name)) is None or tensor.shape != source.shape:
            raise SetupError(f"{file} has no {source.name} of shape {list(source.shape)}. {_RESTORE}")
        return tensor.detach()

    return read


def _flat(state: Any) -> dict[str, Tensor]:
    """The tensors of a state dict, or of several under their keys."""
    tensors: dict[str, Tensor] = {}
    for key, value in state.items() if isinstance(state, Mapping) else ():
        named = (
            {f"{key}.{name}": inner for name, inner in value.items()} if isinstance(value, Mapping) else {key: value}
        )
        tensors |= {str(name): tensor for name, tensor in named.items() if isinstance(tensor, Tensor)}
    return tensors


def _decoder_spec(checkpoint: Checkpoint) -> SpeechDecoderSpec:
    _, _, settings = json.loads(checkpoint.text(file := f"{DECODER}/model.json"))
    fields = Fields(dict(settings), file)
    return SpeechDecoderSpec(
        layers=fields.count("transformer_num_blocks"),
        width=fields.count("transformer_attention_dim"),
        heads=fields.count("transformer_attention_heads"),
        mlp_width=fields.count("transformer_linear_units"),
        codes=fields.count("odim"),
    )


def _codec_spec(fields: Fields) -> CodecSpec:
    def numbers(key: str) -> tuple[int, ...]:
        return tuple(map(int, fields.get(key, list)))

    fields.require(resblock="1", n_code_groups=1, residul_layer=1)  # sic
    dilations = [tuple(map(int, row)) for row in fields.get("resblock_dilation_sizes", list)]
    spec = CodecSpec(
        rate=fields.count("sampling_rate"),
        codes=fields.count("n_codes"),
        channels=fields.count("upsample_initial_channel"),
        upsamplings=tuple(zip(numbers("upsample_rates"), numbers("upsample_kernel_sizes"), strict=True)),
        residuals=tuple(zip(numbers("resblock_kernel_sizes"), dilations, strict=True)),
        voice=numbers("global_tokens"),
    )
    if not (spec.residuals and spec.voice and all(0 <= row < spec.codes for row in spec.voice)):
        raise ValueError("the codec has no residual blocks, or global_tokens outside its codebooks")
    return spec
