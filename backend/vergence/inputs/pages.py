"""Puts a document's pages in its place in the conversation, each as a picture."""

from collections import Counter
from dataclasses import replace

from PIL import Image

from .. import limits
from ..errors import RequestError
from .host_memory import Lease
from .media.documents import Page, open_pages
from .media.loader import about
from .media.sources import Access
from .text.messages import MediaPart, Turn


def with_pages(turns: list[Turn], access: Access, lease: Lease) -> list[Turn]:
    """Opens every picture's file, since a document is told by its content. Each part gets its `place`."""
    counts, size, place = Counter[str](), 0, 0

    def pictures(part: str | MediaPart) -> list[str | MediaPart]:
        nonlocal size, place
        if isinstance(part, str):
            return [part]
        sources = [part.source]
        if part.kind == "image":
            with about("image", counts["image"] + 1, place):
                sources = [*open_pages(part.source, part.pages, access, lease)]
                file = first.document.file if isinstance(first := sources[0], Page) else first
                if (size := size + (0 if isinstance(file, Image.Image) else file.size)) > limits.REQUEST_MEDIA_BYTES:
                    raise RequestError(f"takes the request past {limits.in_units(limits.REQUEST_MEDIA_BYTES)}.")
                if counts["image"] + len(sources) > limits.IMAGES:
                    raise RequestError(f"takes the request past its limit of {limits.IMAGES} images and pages.")
        counts[part.kind] += len(sources)
        place += 1
        return [replace(part, source=source, pages=None, place=place - 1) for source in sources]

    return [replace(turn, parts=[one for part in turn.parts for one in pictures(part)]) for turn in turns]
