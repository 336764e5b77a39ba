"""The files of a message, told by their content."""

import io
import threading
from collections import OrderedDict
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from vergence import RequestError
from vergence.inputs.media.containers import open_container
from vergence.inputs.media.images import open_image, room_to_decode, upright_rgb
from vergence.inputs.media.sources import Access, read_source

_SMALL_SIDE = 720
_KEPT_PIXELS = 100_000_000  # 400 MB
_KEPT_PICTURES = 64


@dataclass(frozen=True)
class Attachment:
    path: Path
    kind: str  # "image", "audio" or "video"
    url: str = ""  # of what the conversation shows for it

    def part(self) -> dict[str, Any]:
        return {"type": self.kind, self.kind: self.path}


def kind_of(path: Path) -> str:
    """A file that is none of the three counts as a picture, and is refused as one when it is opened."""
    from av.stream import Disposition

    with suppress(RequestError):
        content = read_source(path, Access(), "video")
        with suppress(RequestError):
            open_image(content)
            return "image"
        with open_container(content, "") as container:
            streams = container.streams
            if any(not stream.disposition & Disposition.attached_pic for stream in streams.video):
                return "video"
            if streams.audio:
                return "audio"
    return "image"


@dataclass(frozen=True)
class Picture:
    """As the engine reads it."""

    whole: Image.Image
    small: Image.Image
    notices: list[str]

    @property
    def area(self) -> int:
        return self.whole.width * self.whole.height


class Pictures:
    """Keeps the latest uploads decoded, so that the preview can follow a slider."""

    def __init__(self) -> None:
        self._recent: OrderedDict[Path, Picture] = OrderedDict()
        self._lock = threading.Lock()

    def open(self, path: Path) -> Picture:
        with self._lock:
            picture = self._recent.get(path)
        picture = picture or _decode(path)
        if picture.area <= _KEPT_PIXELS:
            with self._lock:
                self._recent[path] = picture
                self._recent.move_to_end(path)
                kept = self._recent.values()
                while len(kept) > _KEPT_PICTURES or sum(one.area for one in kept) > _KEPT_PIXELS:
                    self._recent.popitem(last=False)
        return picture


def _decode(path: Path) -> Picture:
    try:
        with closing(open_image(read_source(path, Access()))) as image, room_to_decode(image):
            upright, notices = upright_rgb(image)
            whole = upright.copy()  # which outlives the file
    except RequestError as error:
        raise RequestError(f"{path.name} {error}") from error
    return Picture(whole, whole.resize(fitted(whole.size, _SMALL_SIDE), reducing_gap=2), notices)


def fitted(size: tuple[int, int], side: int = _SMALL_SIDE) -> tuple[int, int]:
    scale = min(1, side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def encoded(picture: Image.Image, form: str = "JPEG") -> bytes:
    """In a format that every browser shows."""
    file = io.BytesIO()
    picture.save(file, form, quality=85, compress_level=1)
    return file.getvalue()
