"""From samples to what an audio encoder takes: Kaldi's log-mel filter bank, after torchaudio's resampling."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_ZERO_CROSSINGS, _ROLL_OFF = 6, 0.99  # of the resampling filter, on each side; its share of the Nyquist frequency
_FULL_SCALE = 32768  # Kaldi works on 16-bit levels
_PRE_EMPHASIS, _LOWEST_HERTZ = 0.97, 20
_FLOOR = 2.0**-23
_FRAMES_AT_ONCE = 2048
DITHER_SEED = 0


@dataclass(frozen=True)
class FilterBank:
    rate: int
    window: int  # samples in a frame
    hop: int  # samples from one frame to the next
    bins: int

    def frames(self, samples: int) -> int:
        return max(0, 1 + (samples - self.window) // self.hop)

    def working_bytes(self, frames: int) -> int:
        """A bound on what a call allocates beside its result: a few float64 copies of the frames at hand."""
        return 6 * 8 * 2 * self.window * (min(frames, _FRAMES_AT_ONCE) + self.bins)

    def __call__(self, samples: np.ndarray, dither: float) -> np.ndarray:
        """float32 `[frames, bins]`. The dither's seed is fixed, so the same sound always gives the same features."""
        points, noise = 1 << (self.window - 1).bit_length(), np.random.default_rng(DITHER_SEED)
        povey, filters = np.hanning(self.window) ** 0.85, self._triangles(points)
        windows = sliding_window_view(samples, self.window)[:: self.hop]
        features = np.empty((len(windows), self.bins), np.float32)
        for start in range(0, len(windows), _FRAMES_AT_ONCE):
            x = windows[start : start + _FRAMES_AT_ONCE].astype(np.float64) * _FULL_SCALE
            if dither:
                x += dither * noise.standard_normal(x.shape)
            x -= x.mean(1, keepdims=True)
            x -= _PRE_EMPHASIS * np.hstack((x[:, :1], x[:, :-1]))
            power = np.abs(np.fft.rfft(x * povey, points)) ** 2
            features[start : start + len(x)] = np.log(np.maximum(power @ filters, _FLOOR))
        return features

    def _triangles(self, points: int) -> np.ndarray:
        """`[frequencies, bins]`, evenly spaced in mels."""
        split_bounds = np.linspace(_mels(_LOWEST_HERTZ), _mels(self.rate / 2), self.bins + 2)
        mels = _mels(np.fft.rfftfreq(points, 1 / self.rate))[:, None]
        return np.maximum(0, 1 - np.abs(mels - split_bounds[1:-1]) / (split_bounds[1] - split_bounds[0]))


def resampled_length(samples: int, rate: int, new_rate: int) -> int:
    return -(-samples * new_rate // rate)


def resampling_bytes(samples: int, rate: int, new_rate: int) -> int:
    """A bound on what `resample` allocates: a padded copy, the result, and the taps with their float64 makings."""
    taps = new_rate // math.gcd(rate, new_rate) * (2 * _ZERO_CROSSINGS + 3) * max(1, -(-rate // new_rate))
    return 0 if rate == new_rate else 4 * samples + 8 * resampled_length(samples, rate, new_rate) + 48 * taps


def resample(samples: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    """A Hann-windowed sinc. Each phase holds only its own few taps, so an odd rate takes little memory."""
    if rate == new_rate:
        return samples
    common = math.gcd(rate, new_rate)
    stride, phases = rate // common, new_rate // common
    cutoff = _ROLL_OFF * min(1, new_rate / rate)
    reach = math.ceil(_ZERO_CROSSINGS / cutoff)
    starts, parts = np.divmod(np.arange(phases) * stride, phases)
    crossings = (np.arange(-reach, reach + 1) - parts[:, None] / phases) * cutoff
    hann = np.cos(np.clip(crossings / _ZERO_CROSSINGS, -1, 1) * np.pi / 2) ** 2
    taps = (np.sinc(crossings) * hann * cutoff).astype(np.float32)

    windows = sliding_window_view(np.pad(samples, reach), 2 * reach + 1)
    out = np.empty(resampled_length(len(samples), rate, new_rate), np.float32)
    for phase in range(min(phases, len(out))):
        out[phase::phases] = np.einsum("ij,j", windows[starts[phase] :: stride], taps[phase])
    return out


def _mels(hertz: float | np.ndarray) -> np.ndarray:
    return 1127 * np.log1p(np.asarray(hertz) / 700)
