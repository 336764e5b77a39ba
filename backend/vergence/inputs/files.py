"""Media files on their own, outside a request: for programs that check, keep or show what a user gave them.

An error holds a phrase that goes on from the file's name.
"""

import os
from contextlib import suppress

from PIL import Image

from ..errors import RequestError
from .host_memory import Lease, StartAgain, unlimited
from .media.containers import main_stream, open_container
from .media.images import ImageReader
from .media.sources import Access, open_source
from .media.video import VideoReader

Source = str | bytes | os.PathLike[str]


def read_media(source: Source, kind: str = "image") -> bytes:
    """The bytes of an "image", a "video" or "audio", within the limits. The first two have their headers checked."""
    file = open_source(source, Access(), kind, lease := unlimited())
    if kind != "audio":
        (ImageReader if kind == "image" else VideoReader)(file, lease)
    return file.read()


def media_kind(source: Source) -> str:
    """Told by content. A file that is none of the three counts as an image, and is refused as one when it is read."""
    with suppress(RequestError):
        file = open_source(source, Access(), "video", lease := unlimited())
        with suppress(RequestError):
            ImageReader(file, lease)
            return "image"
        with open_container(file, "") as container:
            if main_stream(container.streams.video) is not None:
                return "video"
            if container.streams.audio:
                return "audio"
    return "image"


def read_picture(source: Source, lease: Lease) -> tuple[Image.Image, list[str]]:
    """The upright RGB picture that the engine reads, and what was changed on the way.

    It waits its turn on `lease`, where the picture's 4 bytes a pixel stay reserved.
    """
    kept = lease.kept
    try:
        reader = ImageReader(open_source(source, Access(), "image", lease), lease)
        while True:
            with suppress(StartAgain), lease.scratch(reader.working_bytes):
                picture, phrases = reader.read()
                lease.charge(size := 4 * picture.width * picture.height)  # it is part of the scratch, and outlives it
                kept += size
                return picture, phrases
    finally:
        lease.settle(kept)
