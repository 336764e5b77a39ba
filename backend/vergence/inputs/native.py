"""The `MediaProcessor` of the families that Vergence implements itself."""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
from PIL import Image

from ..errors import RequestError
from ..models.encoders.audio import AudioSpec
from ..models.encoders.fbank import resample, resampled_length, resampling_bytes
from .items import Item, Sound, View
from .protocol import AudioPlan, Footage, ImagePlan, PixelRange, Placeholder, Plan, Replacement, Size, VideoPlan
from .text.chat_format import VIEW
from .vision import VisionProcessor

_AUDIO_PLACEHOLDER = -500  # no token stands for sound; VITA's published code writes this id


class NativeProcessor:
    def __init__(
        self, vision: VisionProcessor | None, audio: AudioSpec | None, axes: int, dither: float | None = None
    ) -> None:
        """`axes`: 3 with M-RoPE, and otherwise 1. No `dither` means the model's own amount."""
        self._parts, self._axes, self._dither = (vision, audio), axes, dither
        kinds = {"image": vision, "video": vision and vision.video_placeholder, "audio": audio}
        self.takes = tuple(kind for kind, taken in kinds.items() if taken)
        self.least_pixels = vision.least_pixels if vision else 0
        self.most_seconds = audio.most_seconds if audio else 0.0

    def for_images(self, count: int) -> "NativeProcessor":
        return self

    def plan_image(self, size: Size, pixels: PixelRange) -> ImagePlan:
        return self._vision.plan(size, pixels)

    def plan_video(
        self, video: Footage, pixels: PixelRange, tokens: int, most_frames: int, fps: float | None = None
    ) -> VideoPlan:
        return self._vision.plan_video(video, pixels, tokens, most_frames, fps)

    def plan_audio(self, samples: int, rate: int) -> AudioPlan:
        bank = self._audio.bank
        frames = bank.frames(resampled_length(samples, rate, bank.rate))
        working = resampling_bytes(samples, rate, bank.rate) + bank.working_bytes(frames)
        return AudioPlan(max(self._audio.tokens(frames), 0), bank.rate, 4 * frames * bank.bins, working)

    def replacement(self, plan: Plan, number: int) -> Replacement:
        if isinstance(plan, AudioPlan):
            return Replacement(VIEW, [Placeholder(_AUDIO_PLACEHOLDER, plan.tokens)])
        vision = self._vision
        if isinstance(plan, ImagePlan):
            return Replacement(vision.markup(plan, number), self._placeholders(vision.placeholder, plan))
        assert vision.video_placeholder is not None
        runs = self._placeholders(vision.video_placeholder, plan.frame) * (len(plan.indices) // plan.together)
        if plan.times:
            runs[1:] = [run._replace(time=time) for run, time in zip(runs[1:], plan.times[1:], strict=True)]
        return Replacement(plan.markup, runs)

    def positions(self, length: int, placeholders: Sequence[tuple[int, Placeholder]]) -> np.ndarray:
        """With M-RoPE, a picture's or a video's tokens count (time, row, column) from its start. Text goes past all."""
        positions = np.empty((self._axes, length), np.int32)
        placed = following = origin = 0
        for start, run in placeholders if self._axes > 1 else ():
            assert run.grid
            positions[:, placed:start] = np.arange(following, following := following + start - placed)
            origin = following if run.time is None else origin
            grid = origin + np.indices((1, *run.grid[::-1])).reshape(3, -1)
            grid[0] += run.time or 0
            positions[:, start : start + run.length] = grid
            placed, following = start + run.length, max(following, int(grid.max()) + 1)
        positions[:, placed:] = np.arange(following, following + length - placed)
        return positions

    def process_image(self, picture: Image.Image, plan: ImagePlan) -> list[Item]:
        return [self._view(view) for view in self._vision.cut(picture, plan)]

    def process_video(self, frames: Iterable[Image.Image], plan: VideoPlan) -> list[Item]:
        cut, items = map(lambda frame: self._vision.cut_frame(frame, plan.frame), frames), list[Item]()  # noqa: C417
        while group := list(islice(cut, plan.together)):
            items += [self._view(*views) for views in zip(*group, strict=True)]
        return items

    def process_audio(self, samples: np.ndarray, rate: int) -> list[Item]:
        spec = self._audio
        if not (tokens := self.plan_audio(len(samples), rate).tokens):
            raise RequestError(f"lasts {len(samples) / rate:.3f} s; the model needs at least {spec.least_seconds:g} s.")
        dither = spec.dither if self._dither is None else self._dither
        features = spec.bank(resample(samples, rate, spec.bank.rate), dither)
        return [Sound(f"sound:{hashlib.sha256(features.data).hexdigest()}", features, tokens)]

    @property
    def _vision(self) -> VisionProcessor:
        assert self._parts[0]
        return self._parts[0]

    @property
    def _audio(self) -> AudioSpec:
        assert self._parts[1]
        return self._parts[1]

    def _placeholders(self, token: str | int, plan: ImagePlan) -> list[Placeholder]:
        spec = self._vision.spec
        side = spec.token_side
        return [Placeholder(token, spec.tokens(*view), (view[0] // side, view[1] // side)) for view in plan.views]

    def _view(self, *frames: Image.Image) -> View:
        pixels = np.array(frames[0]) if len(frames) == 1 else np.stack([np.asarray(frame) for frame in frames])
        key = f"{'x'.join(map(str, pixels.shape))}:{hashlib.sha256(pixels.data).hexdigest()}"
        return View(key, pixels, self._vision.spec.tokens(*frames[0].size))
