"""An engine's speech, or the reason why it has none. Text is served either way."""

import logging
from collections.abc import Callable

import torch

from ..checkpoint import Checkpoint, StoredTensor
from ..errors import RequestError, SetupError
from ..families.family import Family
from ..options import Options
from ..runtime.request import Request
from .files import VoiceSpec, voice_spec
from .speaker import Speaker, SpokenReply
from .voice import Voice

log = logging.getLogger("vergence")


class Speech:
    def __init__(self, options: Options, checkpoint: Checkpoint, family: Family) -> None:
        """Reads only the descriptions, so that the memory plan can count `bytes` before anything loads."""
        self._options, self._checkpoint, self._family = options, checkpoint, family
        self._spec: VoiceSpec | None = None
        self._speaker: Speaker | None = None
        self.why_mute = None if family.speaks else f"{family.title} does not speak: it replies in text only."
        if family.speaks:
            try:
                self._spec = voice_spec(checkpoint, family.decoder.width, not options.random_weights)
            except SetupError as error:
                self.why_mute = f"Spoken replies are off: {error}"
        self.bytes = self._spec.bytes if self._spec else 0

    def load(self, device_type: str, encode: Callable[[str], list[int]]) -> None:
        family = self._family
        if self._spec:
            embedding: StoredTensor | int = family.decoder.width
            if not self._options.random_weights:
                embedding = family.stored(self._checkpoint)[f"{family.names.body}{family.names.embedding}.weight"]
            try:
                voice = Voice(self._spec, self._checkpoint, embedding, torch.device(device_type))
                self._speaker = Speaker(voice, encode, one_thread=self._options.deterministic)
            except SetupError as error:
                self.why_mute = f"Spoken replies are off: {error}"
        if family.speaks and self.why_mute:
            log.warning("%s", self.why_mute)

    def check(self, param: str) -> None:
        if self.why_mute:
            raise RequestError(f"{self.why_mute} Leave out {param}.", param)

    def attach(self, request: Request, stop_text: Callable[[], None]) -> SpokenReply:
        """Leads the request's pieces through the speaker, and on to the mailbox that it had."""
        self.check("speak")
        assert self._speaker
        seed = 0 if request.sampling.greedy else request.sampling.seed
        request.mailbox = spoken = self._speaker.reply(request.mailbox, seed, stop_text)
        return spoken

    def close(self) -> None:
        if self._speaker:
            self._speaker.close()
