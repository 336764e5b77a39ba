"""A PDF, or a TIFF of several pages, stands wherever a picture does: as one picture for each page.

Errors are phrases that go on from the file's name.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from PIL import Image

from ... import limits
from ...errors import RequestError
from ..host_memory import Lease
from .images import ImageReader, open_image, tiff_pages
from .pdf import Pdf, PdfPageReader
from .sources import Access, ImageSource, MediaFile, open_source

PDF_MARK, _MARK_WITHIN = b"%PDF-", 1024  # viewers allow other bytes before it
_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:([-–])\s*([0-9]{1,9})?\s*)?")
_MOST_RANGES = 1024


@dataclass(frozen=True)
class Tiff:
    file: MediaFile
    frames: list[int]  # those that are pages

    @property
    def count(self) -> int:
        return len(self.frames)


@dataclass(frozen=True)
class Page:
    document: Pdf | Tiff
    number: int  # from 1


PictureSource = Image.Image | MediaFile | Page


def open_pages(source: ImageSource, pages: Any, access: Access, lease: Lease) -> list[PictureSource]:
    """A document's pages, all or those chosen; or else the one picture. Nothing is decoded yet."""
    ranges = page_ranges(pages)
    picture = source if isinstance(source, Image.Image) else open_source(source, access, "image", lease)
    document = open_document(picture, lease) if isinstance(picture, MediaFile) else None
    count = document.count if document else 1
    if beyond := [last or first for first, last in ranges if (last or first) > count]:
        raise RequestError(f"has {count:,} page{'s' * (count > 1)}, so there is no page {beyond[0]}.", "pages")
    if not document:
        return [picture]
    if len(numbers := chosen_pages(ranges, count)) > limits.IMAGES:
        remedy = "Choose fewer with pages, or use `vergence batch`."
        raise RequestError(f"has {len(numbers):,} pages; the limit for one request is {limits.IMAGES}. {remedy}")
    return [Page(document, number) for number in numbers]


def open_document(file: MediaFile, lease: Lease) -> Pdf | Tiff | None:
    """Told by content. None for any other file."""
    document: Pdf | Tiff | None = None
    if is_pdf(file):
        document = Pdf(file, lease)
    elif file.head(4) in _TIFF_MARKS and len(frames := tiff_pages(file, limits.DOCUMENT_PAGES + 1)) > 1:
        document = Tiff(file, frames)
    if document and document.count > limits.DOCUMENT_PAGES:
        raise RequestError(f"has more pages than the limit of {limits.DOCUMENT_PAGES:,}. Split it.")
    return document


def is_pdf(file: MediaFile) -> bool:
    if (start := file.head(_MARK_WITHIN).find(PDF_MARK)) > 0:  # which may be in a picture's metadata
        with suppress(RequestError), file.open() as content:
            open_image(content)
            return False
    return start >= 0


def reader_of(source: PictureSource, lease: Lease) -> ImageReader | PdfPageReader:
    if not isinstance(source, Page):
        return ImageReader(source, lease)
    if isinstance(source.document, Pdf):
        return PdfPageReader(source.document, source.number, lease)
    return ImageReader(source.document.file, lease, source.document.frames[source.number - 1])


def page_ranges(pages: Any) -> list[tuple[int, int | None]]:
    """The first and last of each range in "1-3,7,9-", or in a number or a list of numbers. None stands for the end."""
    if pages is None:
        return [(1, None)]
    parts = pages.split(",", _MOST_RANGES) if isinstance(pages, str) else pages
    parts = parts if isinstance(parts, list | tuple | range) else [parts]
    ranges = []
    for part in parts[:_MOST_RANGES]:
        if isinstance(part, str | int) and (match := _RANGE.fullmatch(str(part)[:64])):
            first, last = int(match[1]), int(match[3]) if match[3] else None if match[2] else int(match[1])
            ranges += [(first, last)] * (first >= 1 and (last is None or first <= last))
    if not ranges or len(ranges) < len(parts):
        raise RequestError(f"cannot be given the pages {pages!r:.60}. Count from 1, as in 1-3,7.", "pages")
    return ranges


def chosen_pages(ranges: list[tuple[int, int | None]], count: int) -> list[int]:
    """Those that a document of `count` pages has, in the order given, and each once."""
    numbers: dict[int, None] = {}
    for first, last in ranges:
        numbers |= dict.fromkeys(range(first, min(last or count, count) + 1))
    return list(numbers)
