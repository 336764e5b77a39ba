"""Turns the bytes of a recording into the features that the audio encoder is fed.

Errors and notices are phrases that go on from the recording's name.
"""

import io
import threading
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any

import numpy as np

from ... import limits
from ...errors import RequestError
from ...models.encoders.audio import AudioSpec
from ...models.encoders.fbank import resample
from .containers import open_container, packets

_NOT_AUDIO = "is not audio, or its header is damaged or cut off. We read WAV, FLAC, MP3, Ogg, M4A, WebM and AIFF."
_BLOCK = 16384
_UNKNOWN_LENGTH = 2**62  # libsndfile gives the largest count there is
_SILENT = 0.01  # a channel's peak, as a share of its neighbour's
_room_to_decode = threading.Semaphore(4)  # a small file may hold the longest clip at the highest rate


def process_audio(data: bytes, spec: AudioSpec, dither: float | None = None) -> tuple[np.ndarray, list[str]]:
    """float32 `[frames, bins]`, and what was changed on the way. No `dither` means the model's own amount."""
    bank, notices = spec.bank, list[str]()
    with _room_to_decode:
        recorded, rate = read_samples(data, spec.most_seconds, notices)
        if rate != bank.rate:
            notices.append(f"was resampled from {rate:,} to {bank.rate:,} Hz.")
        samples = resample(recorded, rate, bank.rate)
    if spec.tokens(bank.frames(len(samples))) < 1:
        raise RequestError(f"lasts {len(recorded) / rate:.3f} s; the model needs at least {spec.least_seconds:g} s.")
    return bank(samples, spec.dither if dither is None else dither), notices


def read_samples(data: bytes, most_seconds: float, notices: list[str]) -> tuple[np.ndarray, int]:
    """One channel, and its rate."""
    channels, rate = _with_soundfile(data, most_seconds) or _with_ffmpeg(data, most_seconds, notices)
    if not np.isfinite(peaks := np.abs(channels).max(0)).all() or peaks.max() > 2**32:
        raise RequestError("is damaged: some samples are not finite, or far beyond full scale.")
    # The model's own code takes the first channel. A microphone in a recorder's second input leaves that empty.
    used = int(peaks[0] < _SILENT * peaks[-1])
    if len(peaks) > 1:
        which = "its first is silent, so the second" if used else "the first"
        notices.append(f"has several channels; {which} was used.")
    return channels[:, used], rate


def _with_soundfile(data: bytes, most_seconds: float) -> tuple[np.ndarray, int] | None:
    """None leaves the file to FFmpeg, which knows more containers and reads on past damage."""
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            # libsndfile guesses the length of an MP3 that does not state it, and stops reading there.
            if file.format == "MP3" or not 0 < file.frames < _UNKNOWN_LENGTH:
                return None
            _check(file.frames / file.samplerate, file.samplerate, most_seconds)
            blocks = []
            while len(block := file.read(_BLOCK, "float32", always_2d=True)):
                blocks.append(block[:, :2].copy())
            return (np.concatenate(blocks), file.samplerate) if sum(map(len, blocks)) == file.frames else None
    except soundfile.SoundFileError:
        return None


def _with_ffmpeg(data: bytes, most_seconds: float, notices: list[str]) -> tuple[np.ndarray, int]:
    with open_container(data, _NOT_AUDIO) as container:
        if not container.streams.audio:
            raise RequestError("has no sound track.")
        stream, coded, ticks = container.streams.audio[0], [], 0
        for packet in packets(container, stream):  # their durations show a long clip before any is decoded
            coded.append(packet)
            ticks += packet.duration or 0
            if ticks * float(packet.time_base) > most_seconds + 1 or len(coded) > 1000 * most_seconds:
                raise _too_long(most_seconds)
        blocks, length, rate = [], 0, 0
        for frame in _as_floats(_decoded(stream, coded, notices)):
            length, rate = length + frame.samples, frame.sample_rate
            _check(length / rate, rate, most_seconds)
            blocks.append(frame.to_ndarray().reshape(frame.samples, -1)[:, :2].copy())
    if not length:
        raise RequestError("holds no sound that decodes.")
    return np.concatenate(blocks), rate


def _decoded(stream: Any, coded: list[Any], notices: list[str]) -> Iterator[Any]:
    import av

    damaged = False
    for packet in (*coded, None):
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
    for kind, run in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        target = target or kind[1:]
        converter = av.AudioResampler("flt", *target)
        for frame in chain(run, [None]):
            yield from converter.resample(frame)


def _check(seconds: float, rate: int, most_seconds: float) -> None:
    rates = limits.SAMPLE_RATES
    if rate not in rates:
        raise RequestError(f"declares {rate:,} samples a second; the limits are {rates[0]:,} and {rates[-1]:,}.")
    if seconds > most_seconds:
        raise _too_long(most_seconds)


def _too_long(most_seconds: float) -> RequestError:
    return RequestError(f"is longer than the model's limit of {most_seconds:g} seconds. Send it in parts.")
