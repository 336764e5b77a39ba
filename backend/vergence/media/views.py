"""Cuts pictures into the views that the encoder is fed, and remembers the latest."""

import hashlib
import threading
from collections import OrderedDict
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ..families.family import ImagePlan, PixelRange, Sight
from ..limits import MIB
from ..runtime.protocol import View
from .images import open_image, room_to_decode, upright_rgb

_REMEMBERED_BYTES = 192 * MIB
_REMEMBERED_IMAGES = 256


@dataclass(frozen=True)
class SeenImage:
    plan: ImagePlan
    views: list[View]
    notices: list[str]  # phrases that go on from the image's name

    @property
    def size(self) -> int:
        return sum(view.pixels.nbytes for view in self.views)


class ViewMaker:
    """Safe from several threads. A follow-up question finds its image here, and does not decode it again."""

    def __init__(self, sight: Sight) -> None:
        self._sight = sight
        self._recent: OrderedDict[tuple[bytes, PixelRange], SeenImage] = OrderedDict()
        self._lock = threading.Lock()
        self._lazy_load = threading.Lock()

    def see(self, source: bytes | Image.Image, pixels: PixelRange) -> SeenImage:
        if isinstance(source, Image.Image):
            with self._lazy_load:  # Pillow reads its file on first use, which two threads must not do at once
                picture, notices = upright_rgb(source)
            return self._cut(picture, notices, pixels)
        key = (hashlib.sha256(source).digest(), pixels)
        with self._lock:
            seen = self._recent.pop(key, None)
        if seen is None:
            with closing(open_image(source)) as image, room_to_decode(image):
                seen = self._cut(*upright_rgb(image), pixels)
        with self._lock:
            self._recent[key] = seen
            size = sum(image.size for image in self._recent.values())
            while size > _REMEMBERED_BYTES or len(self._recent) > _REMEMBERED_IMAGES:
                size -= self._recent.popitem(last=False)[1].size
        return seen

    def _cut(self, picture: Image.Image, notices: list[str], pixels: PixelRange) -> SeenImage:
        plan = self._sight.plan(picture.size, pixels)
        if plan.resizes[-1] != picture.size:
            tiles = "" if len(plan.views) == 1 else f" and shown as {len(plan.views)} views"
            notices.append("was resized from {}x{} to {}x{}".format(*picture.size, *plan.resizes[-1]) + tiles + ".")
        if plan.padded:
            notices.append("was too thin for the model, and was padded with white to {}x{}.".format(*plan.views[0]))
        return SeenImage(plan, [self._view(view) for view in self._sight.cut(picture, plan)], notices)

    def _view(self, picture: Image.Image) -> View:
        pixels = np.array(picture)
        key = f"{picture.width}x{picture.height}:{hashlib.sha256(pixels.data).hexdigest()}"
        return View(key, pixels, self._sight.tokens(picture.width * picture.height))
