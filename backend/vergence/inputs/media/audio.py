"""Turns the bytes of a recording into one channel of samples.

Errors and notices are phrases that go on from the recording's name.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby
from typing import Any

import numpy as np

from ... import limits
from ...errors import RequestError
from ..host_memory import Lease, StartAgain, unlimited
from .containers import main_stream, open_container, packets
from .sources import MediaFile

_NOT_AUDIO = "is not audio, or its header is damaged or cut off. We read WAV, FLAC, MP3, Ogg, M4A, WebM and AIFF."
_BLOCK = 2**17  # samples, of all channels
_UNKNOWN_LENGTH = 2**62  # libsndfile gives the largest count there is
_SILENT = 0.01  # a channel's peak, as a share of the loudest
_PADDING_SECONDS = 0.5  # by which packets' durations may differ from the sound in them
_DECODER_BYTES = 4 * limits.MIB


class AudioReader:
    """Without decoding: the `rate`, and that the sound has between `least_samples` and `most_samples`."""

    rate: int
    least_samples: int
    most_samples: int

    def __init__(self, file: MediaFile, most_seconds: float, lease: Lease) -> None:
        self._file, self._most_seconds, self._lease = file, most_seconds, lease
        with lease.scratch(_DECODER_BYTES):
            self._by_soundfile = self._measure_with_soundfile()
            if not self._by_soundfile:
                self._measure_with_ffmpeg()

    @property
    def working_bytes(self) -> int:
        """A bound on what `read` allocates."""
        return 4 * self.most_samples + _DECODER_BYTES

    def read(self) -> tuple[np.ndarray, list[str]]:
        """float32 samples at `rate`, and what was changed on the way."""
        notices: list[str] = []
        samples, peaks = self._mix([0], notices)
        if not np.isfinite(peaks).all() or peaks.max() > 2**32:
            raise RequestError("is damaged: some samples are not finite, or far beyond full scale.")
        # Of two, the model's own code takes the first. A microphone in a recorder's second input leaves that empty.
        sounding = np.flatnonzero(peaks >= _SILENT * peaks.max()).tolist()
        used = sounding if len(peaks) > 2 else sounding[:1]
        if used != [0]:
            del samples
            samples, _ = self._mix(used, [])
        if len(peaks) == 2:
            which = "the first" if used == [0] else "its first is silent, so the second"
            notices.append(f"has several channels; {which} was used.")
        elif len(peaks) > 2:
            notices.append(f"has {len(peaks)} channels; those with sound were mixed into one.")
        return samples, notices

    def _mix(self, channels: list[int], notices: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The mean of these channels, and the peak of each of the file's."""
        samples, length, peaks = np.empty(self.most_samples, np.float32), 0, np.zeros(1, np.float32)
        for block in self._soundfile_blocks() if self._by_soundfile else self._ffmpeg_blocks(notices):
            self._lease.check()
            self._check((length := length + len(block)) / self.rate)
            if length > self.most_samples:
                self.most_samples = int(self._most_seconds * self.rate) + 1
                raise StartAgain
            by_channel = np.ascontiguousarray(block.T)
            peaks = np.maximum(peaks, np.abs(by_channel).max(1))
            samples[length - len(block) : length] = by_channel[channels].mean(0)
        if not length:
            raise RequestError("holds no sound that decodes.")
        return samples[:length], peaks

    def _measure_with_soundfile(self) -> bool:
        """False leaves the file to FFmpeg, which knows more containers."""
        import soundfile

        try:
            with self._file.open() as content, soundfile.SoundFile(content, "r") as sound:
                # libsndfile guesses the length of an MP3 that does not state it, and stops reading there.
                if sound.format == "MP3" or not 0 < sound.frames < _UNKNOWN_LENGTH:
                    return False
                self.rate = sound.samplerate
                self.least_samples = self.most_samples = int(sound.frames)
        except soundfile.SoundFileError:
            return False
        self._check(self.most_samples / self.rate)
        return True

    def _measure_with_ffmpeg(self) -> None:
        with open_container(self._file, _NOT_AUDIO) as container:
            stream, seconds = _sound_track(container), 0.0
            for count, packet in enumerate(packets(container, stream)):
                self._lease.check()
                seconds += float((packet.duration or 0) * packet.time_base)
                if seconds > self._most_seconds + 2 * _PADDING_SECONDS or count > 1000 * self._most_seconds:
                    raise _too_long(self._most_seconds)
            self.rate = stream.codec_context.sample_rate
        self.least_samples = int(max(seconds - _PADDING_SECONDS, 0) * self.rate)
        self.most_samples = int((seconds + _PADDING_SECONDS) * self.rate)
        if not self.rate:
            raise RequestError("holds no sound that decodes.")
        self._check(0)

    def _soundfile_blocks(self) -> Iterator[np.ndarray]:
        import soundfile

        left = self.most_samples
        with (
            self._file.open() as content,
            suppress(soundfile.SoundFileError),
            soundfile.SoundFile(content, "r") as sound,
        ):
            while len(block := sound.read(_BLOCK // sound.channels + 1, "float32", always_2d=True)):
                left -= len(block)
                yield block
        if left:  # FFmpeg reads on past damage
            self._by_soundfile = False
            raise StartAgain

    def _ffmpeg_blocks(self, notices: list[str]) -> Iterator[np.ndarray]:
        with open_container(self._file, _NOT_AUDIO) as container:
            stream = _sound_track(container)
            for frame in _as_floats(_decoded(stream, packets(container, stream), notices)):
                self.rate = frame.sample_rate  # a header may give another than the decoder
                yield frame.to_ndarray().reshape(frame.samples, -1)

    def _check(self, seconds: float) -> None:
        if self.rate not in (rates := limits.SAMPLE_RATES):
            raise RequestError(
                f"declares {self.rate:,} samples a second; the limits are {rates[0]:,} and {rates[-1]:,}."
            )
        if seconds > self._most_seconds:
            raise _too_long(self._most_seconds)


def read_samples(data: bytes, most_seconds: float, notices: list[str]) -> tuple[np.ndarray, int]:
    """One channel, and its rate, outside any budget."""
    reader = AudioReader(MediaFile(data), most_seconds, unlimited())
    while True:
        with suppress(StartAgain):
            samples, changes = reader.read()
            notices += changes
            return samples, reader.rate


def _sound_track(container: Any) -> Any:
    if (stream := main_stream(container.streams.audio)) is None:
        raise RequestError("has no sound track.")
    return stream


def _decoded(stream: Any, coded: Iterable[Any], notices: list[str]) -> Iterator[Any]:
    import av

    damaged = False
    for packet in chain(coded, [None]):
        try:
            yield from stream.codec_context.decode(packet)
        except av.FFmpegError:
            damaged = True
    if damaged:
        notices.append("is damaged or cut off; what decodes was used.")


def _as_floats(frames: Iterable[Any]) -> Iterator[Any]:
    """Interleaved float32, in the first frame's rate and channels: joined recordings change theirs on the way."""
    import av

    target = None
    for _, run in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        first = next(run)
        target = target or (first.layout, first.sample_rate)
        converter = av.AudioResampler("flt", *target)
        for frame in chain([first], run, [None]):
            yield from converter.resample(frame)


def _too_long(most_seconds: float) -> RequestError:
    return RequestError(f"is longer than the model's limit of {most_seconds:g} seconds. Send it in parts.")
