"""Cuts pictures and videos into the views that the encoder is fed, and remembers the latest."""

import hashlib
import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ...limits import MIB
from ..prompt import View
from ..vision import Footage, ImagePlan, PixelRange, Size, VideoPlan, VisionProcessor
from .images import open_image, room_to_decode, upright_rgb
from .video import open_video

_REMEMBERED_BYTES = 192 * MIB
_REMEMBERED_ITEMS = 256
_ALL_FRAMES = 2**20
_MARKUP_TOKENS = 16  # allowed for the words and markers around each of a video's frames


@dataclass(frozen=True)
class Seen:
    plan: ImagePlan | VideoPlan
    views: list[View]
    notices: list[str]  # phrases that go on from the item's name

    @property
    def size(self) -> int:
        return sum(view.nbytes for view in self.views)


class ViewMaker:
    """Safe from several threads. A follow-up question finds its image here, and does not decode it again."""

    def __init__(self, vision: VisionProcessor) -> None:
        self._sight = vision
        self._recent: OrderedDict[Hashable, Seen] = OrderedDict()
        self._lock = threading.Lock()
        self._lazy_load = threading.Lock()

    def process_image(self, source: bytes | Image.Image, pixels: PixelRange) -> Seen:
        if isinstance(source, Image.Image):
            with self._lazy_load:  # Pillow reads its file on first use, which two threads must not do at once
                picture, notices = upright_rgb(source)
            return self._cut(picture, notices, pixels)

        def decode() -> Seen:
            with closing(open_image(source)) as image, room_to_decode(image):
                return self._cut(*upright_rgb(image), pixels)

        return self._remembered((hashlib.sha256(source).digest(), pixels), decode)

    def process_video(self, source: bytes, pixels: PixelRange, tokens: int) -> Seen:
        """`pixels` bounds each frame, and `tokens` the whole video."""

        def decode() -> Seen:
            video = open_video(source)
            plan, notices = plan_video(self._sight, video, pixels, tokens)
            views: list[View] = []
            group = []
            for frame in video.frames(plan.indices):
                group.append(self._sight.cut_frame(frame, plan.frame))
                if len(group) == plan.together:
                    views += map(self._view, zip(*group, strict=True))
                    group.clear()
            return Seen(plan, views, [*video.notices, *notices])

        return self._remembered((hashlib.sha256(source).digest(), pixels, tokens), decode)

    def _remembered(self, key: Hashable, make: Callable[[], Seen]) -> Seen:
        with self._lock:
            seen = self._recent.pop(key, None)
        seen = seen or make()
        with self._lock:
            self._recent[key] = seen
            size = sum(item.size for item in self._recent.values())
            while size > _REMEMBERED_BYTES or len(self._recent) > _REMEMBERED_ITEMS:
                size -= self._recent.popitem(last=False)[1].size
        return seen

    def _cut(self, picture: Image.Image, notices: list[str], pixels: PixelRange) -> Seen:
        plan = self._sight.plan(picture.size, pixels)
        views = [self._view((view,)) for view in self._sight.cut(picture, plan)]
        return Seen(plan, views, notices + _changes(picture.size, plan))

    def _view(self, frames: tuple[Image.Image, ...]) -> View:
        pixels = np.array(frames[0]) if len(frames) == 1 else np.stack([np.asarray(frame) for frame in frames])
        key = f"{'x'.join(map(str, pixels.shape))}:{hashlib.sha256(pixels.data).hexdigest()}"
        return View(key, pixels, self._sight.spec.tokens(*frames[0].size))


def plan_video(vision: VisionProcessor, video: Footage, pixels: PixelRange, tokens: int) -> tuple[VideoPlan, list[str]]:
    """The family's own choice of frames, or as many as `tokens` hold. The notices go on from the video's name."""

    def with_frames(most: int) -> VideoPlan:
        plan = vision.plan_video(video, pixels, tokens, most)
        return vision.plan_video(video, pixels, tokens - markup_tokens(plan), most)

    def markup_tokens(plan: VideoPlan) -> int:
        return 0 if plan.times else _MARKUP_TOKENS * len(plan.indices) // plan.together

    def cost(plan: VideoPlan) -> int:
        return plan.tokens + markup_tokens(plan)

    plan, cause = with_frames(_ALL_FRAMES), ""
    if cost(plan) > tokens:
        fitting = bisect_right(range(1, len(plan.indices)), tokens, key=lambda most: cost(with_frames(most)))
        plan, cause = with_frames(max(1, fitting)), ", as many as the context holds"
    shown = len(set(plan.indices))
    dropped = [f"was shown as {shown:,} of its {video.count:,} frames{cause}."] if shown < video.count else []
    return plan, dropped + _changes(video.size, plan.frame)


def _changes(size: Size, plan: ImagePlan) -> list[str]:
    tiles = "" if len(plan.views) == 1 else f" and shown as {len(plan.views)} views"
    resized = "was resized from {}x{} to {}x{}".format(*size, *plan.resizes[-1]) + f"{tiles}."
    if plan.padding:
        return [resized, "was too thin for the model, and was padded with white."]
    return [resized] if plan.resizes[-1] != size else []
