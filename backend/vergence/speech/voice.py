"""The loaded speech models: a sentence's tokens in, sound out."""

from collections.abc import Callable
from contextlib import nullcontext
from itertools import takewhile

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from ..checkpoint import Checkpoint, StoredTensor
from ..models.loading import weights
from ..replies import Audio
from .codec import Codec
from .decoder import MOST_CODES, SpeechDecoder
from .files import CODEC, DECODER, VoiceSpec, pickle_reader

_TOP_K = 2  # as in the published demos
_CODES_A_TOKEN = 40  # a second: some three times what speech takes, so only a decoder that fails to end is stopped


class Voice:
    def __init__(
        self, spec: VoiceSpec, checkpoint: Checkpoint, embedding: StoredTensor | int, device: torch.device
    ) -> None:
        """`embedding` is the language model's table or, for random weights, only its width."""
        random = isinstance(embedding, int)
        read = weights.random_reader(device) if random else pickle_reader(checkpoint, DECODER)
        tensors = weights.load(spec.decoder.table(), read, torch.float32, device, lambda _: None)
        self.decoder = SpeechDecoder(spec.decoder, tensors)
        self.codec = Codec(spec.codec, read if random else pickle_reader(checkpoint, CODEC), device)
        self.rate, self._embed = spec.codec.rate, _row_reader(embedding)
        self.device, self._stream = device, None
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            self._stream = torch.cuda.Stream(device)  # so that a code does not wait for the engine's queued steps

    def say(
        self, tokens: list[int], seed: tuple[int, ...], wanted: Callable[[], bool], send: Callable[[Audio], None]
    ) -> bool:
        """Sends the sound piece by piece, for as long as it is `wanted`. False if the decoder had to be stopped."""
        most, samples = min(MOST_CODES, _CODES_A_TOKEN * (len(tokens) + 2)), 0
        with torch.inference_mode(), torch.cuda.stream(self._stream) if self._stream else nullcontext():
            text = torch.stack(list(map(self._embed, tokens)))
            codes = self.decoder.codes(text, most, _TOP_K, np.random.default_rng(seed))
            for wave in self.codec.stream(takewhile(lambda _: wanted(), codes)):
                if not wanted():
                    break
                send(Audio(np.rint(wave.nan_to_num().cpu().numpy() * 32767).astype("<i2").tobytes(), self.rate))
                samples += len(wave)
        return samples < most * self.codec.spec.samples_per_code


def _row_reader(embedding: StoredTensor | int) -> Callable[[int], Tensor]:
    """The table is a gigabyte, and may be split over the ranks. A sentence's few rows are read from its file."""
    if isinstance(embedding, int):
        return lambda token: 0.02 * torch.randn(embedding, generator=torch.Generator().manual_seed(token))
    file = safe_open(embedding.file, "pt")
    return lambda token: file.get_slice(embedding.name)[token : token + 1][0]
