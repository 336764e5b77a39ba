"""Keeps the latest pictures decoded for a moment, so that the magnifier can follow a slider."""

import threading
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from vergence import Lease, read_picture

_KEPT_PICTURES, _KEPT_SECONDS = 2, 10
_Key = tuple[Path, int]  # a file, and a page of it


@dataclass(eq=False)
class Picture:
    whole: Image.Image  # as the engine reads it
    phrases: list[str]


class RecentPictures:
    """What it keeps counts against the host's memory budget."""

    def __init__(self) -> None:
        self._recent: dict[_Key, tuple[Picture, Lease, threading.Timer]] = {}
        self._lock = threading.RLock()

    def open(self, path: Path, page: int, lease: Lease) -> Picture:
        with self._lock:
            kept = self._recent.get((path, page))
        picture = kept[0] if kept else Picture(*read_picture(path, lease, page))
        size = 4 * picture.whole.width * picture.whole.height
        if size <= lease.memory.size // 8:
            self._keep((path, page), picture, size, lease.memory.lease())
        return picture

    def _keep(self, key: _Key, picture: Picture, size: int, lease: Lease) -> None:
        lease.charge(size)
        timer = threading.Timer(_KEPT_SECONDS, self._drop, [key])
        timer.daemon = True
        with self._lock:
            self._drop(key)
            if len(self._recent) == _KEPT_PICTURES:
                self._drop(next(iter(self._recent)))
            self._recent[key] = picture, lease, timer
        timer.start()

    def _drop(self, key: _Key) -> None:
        with self._lock:
            if key in self._recent:
                lease, timer = self._recent.pop(key)[1:]
                timer.cancel()
                lease.close()
