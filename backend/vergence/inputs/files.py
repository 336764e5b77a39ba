"""Media files on their own, outside a request: for programs that check, keep or show what a user gave them."""

import os
from contextlib import suppress

from ..errors import RequestError
from .media.containers import open_container
from .media.images import open_image
from .media.sources import Access, read_source
from .media.video import open_video

Source = str | bytes | os.PathLike[str]


def read_media(source: Source, kind: str = "image") -> bytes:
    """The bytes of an "image", a "video" or "audio", within the limits. An error goes on from the file's name."""
    content = read_source(source, Access(), kind)
    if kind != "audio":
        (open_image if kind == "image" else open_video)(content)
    return content


def media_kind(source: Source) -> str:
    """Told by content. A file that is none of the three counts as an image, and is refused as one when it is read."""
    from av.stream import Disposition

    with suppress(RequestError):
        content = read_source(source, Access(), "video")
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
