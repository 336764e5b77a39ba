"""Media files on their own, outside a request: for programs that check, keep or show what a user gave them.

An error holds a phrase that goes on from the file's name.
"""

import os
from contextlib import suppress

from PIL import Image

from ..errors import RequestError
from .host_memory import Lease, StartAgain, unlimited
from .media.containers import main_stream, open_container
from .media.documents import is_pdf, open_document, open_pages, reader_of
from .media.images import ImageReader
from .media.sources import Access, open_source
from .media.video import VideoReader

Source = str | bytes | os.PathLike[str]


def read_media(source: Source, kind: str = "image") -> bytes:
    """The bytes of an "image", a "video" or "audio", within the limits. The first two have their headers checked.

    A document passes as an image.
    """
    file = open_source(source, Access(), kind, lease := unlimited())
    if kind == "video":
        VideoReader(file, lease)
    elif kind != "audio" and not open_document(file, lease):
        ImageReader(file, lease)
    return file.read()


def count_pages(source: Source, lease: Lease | None = None) -> int | None:
    """Of a PDF, or a TIFF of several pages. None for any other file."""
    lease = lease or unlimited()
    kept = lease.kept
    try:
        document = open_document(open_source(source, Access(), "image", lease), lease)
        return document.count if document else None
    finally:
        lease.settle(kept)


def media_kind(source: Source) -> str:
    """Told by content. A file that is no "video" or "audio" counts as an "image", and may be refused as one later."""
    with suppress(RequestError):
        file = open_source(source, Access(), "video", lease := unlimited())
        if is_pdf(file):
            return "image"
        with suppress(RequestError):
            ImageReader(file, lease)
            return "image"
        with open_container(file, "") as container:
            if main_stream(container.streams.video) is not None:
                return "video"
            if container.streams.audio:
                return "audio"
    return "image"


def read_picture(source: Source, lease: Lease, page: int = 1) -> tuple[Image.Image, list[str]]:
    """The upright RGB picture that the engine reads, and what was changed on the way. A PDF's `page` has 144 dpi.

    It waits its turn on `lease`, where the picture's 4 bytes a pixel stay reserved.
    """
    kept = lease.kept
    try:
        reader = reader_of(open_pages(source, page, Access(), lease)[0], lease)
        while True:
            with suppress(StartAgain), lease.scratch(reader.working_bytes):
                picture, phrases = reader.read()
                lease.charge(size := 4 * picture.width * picture.height)  # it is part of the scratch, and outlives it
                kept += size
                return picture, phrases
    finally:
        lease.settle(kept)
