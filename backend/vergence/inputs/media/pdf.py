"""A PDF's pages: how many there are, how large, and what they show.

Errors and notices are phrases that go on from the file's name.
"""

import importlib.util
import math
import sys
from contextlib import suppress
from typing import Any

from PIL import Image

from ... import limits
from ...errors import RequestError
from ..host_memory import Lease, StartAgain
from ..protocol import Size
from .pdf_process import OverAllowance, ask_pdfium
from .sources import MediaFile

_PIXELS_A_POINT = 2  # 144 dots an inch
_MOST_PIXELS, _LONGEST_SIDE = 4096**2, 16_384  # a poster counts as a picture of this size
_FIRST_ALLOWANCE = 96 * limits.MIB
_TEXT_SECONDS = 0.5


class Pdf:
    def __init__(self, file: MediaFile, lease: Lease) -> None:
        if sys.platform == "win32":  # the renderer's limits are POSIX's
            raise RequestError("is a PDF, which cannot be read on Windows. Use WSL 2, or save its pages as pictures.")
        if not importlib.util.find_spec("pypdfium2"):
            raise RequestError("is a PDF, and reading one needs pypdfium2: pip install pypdfium2.")
        self.file = file
        answer = _Renderer(file, lease).ask_in_turn({})
        self.count: int = answer["pages"]
        self.notices = [] if answer["intact"] else ["is from a damaged PDF, so parts of it may be missing."]

    def text_layer(self, number: int, most_characters: int, lease: Lease) -> str:
        """It gets little time and memory, since a reply can do without it."""
        request = {"index": number - 1, "characters": most_characters, "seconds": _TEXT_SECONDS}
        allowance = _Renderer(self.file, lease).allowance
        try:
            with lease.scratch(allowance):
                return ask_pdfium(self.file, request, allowance, lease)["text"]
        except OverAllowance:
            raise RequestError("has a text layer that takes too much memory to read.") from None


class PdfPageReader:
    """`size` is that of the picture which the page counts as. It can be drawn at any other."""

    def __init__(self, pdf: Pdf, number: int, lease: Lease) -> None:
        self._renderer, self._index, self._notices = _Renderer(pdf.file, lease), number - 1, pdf.notices
        width, height = self._renderer.ask_in_turn({"index": self._index})["points"]
        if not (0 < width < math.inf and 0 < height < math.inf):
            raise RequestError("is a PDF page with no size.")
        scale = min(_PIXELS_A_POINT, math.sqrt(_MOST_PIXELS / (width * height)), _LONGEST_SIDE / max(width, height))
        self.size = max(1, round(scale * width)), max(1, round(scale * height))
        self.drawn_size: Size = self.size

    @property
    def working_bytes(self) -> int:
        """The process, its bitmap, the copy that arrives here, and the picture."""
        return self._renderer.allowance + 3 * self._bitmap_bytes

    def read(self) -> tuple[Image.Image, list[str]]:
        answer = self._renderer.ask({"index": self._index, "size": self.drawn_size}, self._bitmap_bytes)
        return Image.frombytes("RGB", self.drawn_size, answer["pixels"], "raw", "BGRX"), list(self._notices)

    @property
    def _bitmap_bytes(self) -> int:
        return 4 * self.drawn_size[0] * self.drawn_size[1]


class _Renderer:
    """Nothing in a PDF says how much memory it needs. So it gets a little, and twice that each time it runs over."""

    def __init__(self, file: MediaFile, lease: Lease) -> None:
        self._file, self._lease, self._bytes = file, lease, _FIRST_ALLOWANCE
        self._refusal: str | None = None  # remembered, since finding it out may have taken long

    @property
    def allowance(self) -> int:
        return self._bytes + 2 * self._file.bytes_in_memory  # they are copied once as they arrive

    def ask(self, request: dict[str, Any], bitmap_bytes: int = 0) -> dict[str, Any]:
        """Within memory that the caller has reserved."""
        if not self._refusal:
            try:
                return ask_pdfium(self._file, request, self.allowance + bitmap_bytes, self._lease)
            except RequestError as error:
                self._refusal = str(error)
            except OverAllowance:
                if self._bytes < limits.PDF_PAGE_BYTES:
                    self._bytes = min(2 * self._bytes, limits.PDF_PAGE_BYTES)
                    raise StartAgain from None
                self._refusal = f"is a PDF that takes over {limits.in_units(self._bytes)} of memory to read a page."
        raise RequestError(self._refusal)

    def ask_in_turn(self, request: dict[str, Any]) -> dict[str, Any]:
        while True:
            with suppress(StartAgain), self._lease.scratch(self.allowance):
                return self.ask(request)
