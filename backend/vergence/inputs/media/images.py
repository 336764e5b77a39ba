"""Turns bytes into the upright RGB picture that a viewer would show.

Errors and notices are phrases that go on from the image's name.
"""

import importlib.util
import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from PIL import ExifTags, Image, ImageMode, TiffImagePlugin, UnidentifiedImageError

from ... import limits
from ...errors import RequestError, one_line
from ..host_memory import Lease, StartAgain
from .colours import STRIP_BYTES, ToRgb, is_plain_rgb, strips, tiff_tags
from .sources import MediaFile

_FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "AVIF", "TIFF", "BMP", "PPM"]
if importlib.util.find_spec("pillow_heif"):
    import pillow_heif

    pillow_heif.register_heif_opener()
    _FORMATS.append("HEIF")
# Pillow's own guard would turn away a 200-megapixel photograph. Ours, in `open_image`, is as early.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, limits.IMAGE_PIXELS)
# Pillow can unpack deep grey TIFFs of either byte order and either polarity, but lists only some of them.
for _order, _mode in ((TiffImagePlugin.II, "I;16"), (TiffImagePlugin.MM, "I;16B")):
    for _polarity in (0, 1):
        TiffImagePlugin.OPEN_INFO.setdefault((_order, _polarity, (1,), 1, (12,), ()), ("I;16", "I;12"))
        TiffImagePlugin.OPEN_INFO.setdefault((_order, _polarity, (1,), 1, (16,), ()), (_mode, _mode))

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS, _LAST_ROW_FIRST = (5, 6, 7, 8), (3, 4, 6, 7)
_THUMBNAIL_OR_MASK = 0b101
_TOO_LARGE = f"the limits are {limits.IMAGE_PIXELS // 10**6} megapixels and {limits.IMAGE_SIDE:,} pixels a side."
_LIBRARY_BYTES = {"WEBP": 12, "AVIF": 12, "HEIF": 8}  # a pixel: these decode into buffers of their own first
_READ_SIZE = limits.MIB  # Pillow takes the GIL again for each read
_LOCKS = [threading.Lock() for _ in range(61)]


class ImageReader:
    """From the header alone: the `size` that a viewer shows, and the `working_bytes` that `read` allocates."""

    def __init__(self, source: MediaFile | Image.Image, lease: Lease, frame: int | None = None) -> None:
        """`frame` picks a page of a TIFF."""
        self._source, self._frame = source, frame
        # Some libraries read the file whole, and copy it.
        file_bytes = 2 * source.size if isinstance(source, MediaFile) else 0
        with lease.scratch(file_bytes), self._opened() as image, _decoding():
            self._orientation = _declared_orientation(image)
            upright = image.size[::-1] if self._orientation in _SIDEWAYS else image.size
            self.size = _with_square_pixels(image, upright)
            self._copy_bytes = 4 * image.width * image.height
            self.working_bytes = file_bytes + _decoding_bytes(image)
            if not is_plain_rgb(image):
                self.working_bytes += self._copy_bytes + min(STRIP_BYTES, 6 * self._copy_bytes)
            elif self._orientation in _TO_UPRIGHT:
                self.working_bytes += self._copy_bytes
            if self.size != upright:
                self.working_bytes += 4 * self.size[0] * self.size[1]

    def read(self) -> tuple[Image.Image, list[str]]:
        """As `upright_rgb`."""
        with self._opened() as image:
            if image.format == "PNG" and self._orientation == 1:  # its tag may follow its pixels
                with _decoding():
                    image.load()
                if (found := _orientation(image)) in _TO_UPRIGHT:
                    self._orientation, self.working_bytes = found, self.working_bytes + self._copy_bytes
                    raise StartAgain
            picture, notices = upright_rgb(image, is_page=self._frame is not None)
            return picture._new(picture.im), notices  # the same pixels, without the file and its decoder

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        if isinstance(self._source, Image.Image):
            # Pillow reads a caller's image from its file on first use, which two threads must not do at once.
            with _LOCKS[id(self._source) % len(_LOCKS)]:
                yield open_image(self._source)
        else:
            with self._source.open() as file:
                yield open_image(file, self._frame)


def open_image(source: bytes | BinaryIO | Image.Image, frame: int | None = None) -> Image.Image:
    """Reads only the header, and holds the declared size to the limits. The format is told by content."""
    if not isinstance(source, Image.Image):
        if source == b"":
            raise RequestError("is empty.")
        with _decoding():
            source = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS)
            source.decodermaxblock = _READ_SIZE
            if frame:
                source.seek(frame)
    width, height = source.size
    if not width or not height:
        raise RequestError("has no pixels.")
    if width * height > limits.IMAGE_PIXELS or max(width, height) > limits.IMAGE_SIDE:
        raise RequestError(f"declares {width}x{height} pixels; {_TOO_LARGE}")
    return source


def tiff_pages(file: MediaFile, most: int) -> list[int]:
    """Which of a TIFF's first `most` frames are pages: not thumbnails or masks."""
    pages = []
    with file.open() as content:
        image = open_image(content)
        with _decoding(), suppress(EOFError):
            for frame in range(most):
                image.seek(frame)
                pages += [frame] * (not tiff_tags(image).get(ExifTags.Base.NewSubfileType, 0) & _THUMBNAIL_OR_MASK)
    return pages


def upright_rgb(image: Image.Image, is_page: bool = False) -> tuple[Image.Image, list[str]]:
    """The picture, and what was changed on the way. `image` keeps its pixels."""
    notices = []
    with _decoding():
        # An MPO's further frames are previews.
        if not is_page and image.format != "MPO" and getattr(image, "is_animated", False):
            notices.append("has several frames; only the first was used.")
        tagged = _orientation(image) if image.format == "TIFF" else None
        square = _with_square_pixels(image, image.size)
        image.load()  # TIFF and HEIF turn themselves here
        orientation = _orientation(image)
        if {orientation, tagged, image.info.get("original_orientation")} & _TO_UPRIGHT.keys():
            notices.append("was turned upright, as its orientation tag says.")
        if is_plain_rgb(image):
            picture = _turned(image, orientation)
        else:
            picture = _converted(image, to_rgb := ToRgb(image), orientation)
            notices += ["has transparent parts, which were put on white."] * to_rgb.saw_transparency
        if image.format == "TIFF" and square != picture.size:
            notices.append("has pixels that are not square, and was stretched to {}x{}.".format(*square))
            picture = picture.resize(square, Image.Resampling.BILINEAR)
    return picture, notices


def _converted(image: Image.Image, to_rgb: ToRgb, orientation: int) -> Image.Image:
    """Strip by strip, so that the steps between take no copy of the whole."""
    sideways = orientation in _SIDEWAYS
    picture = Image.new("RGB", image.size[::-1] if sideways else image.size, None)
    for top, strip in strips(image):
        offset = image.height - top - strip.height if orientation in _LAST_ROW_FIRST else top
        picture.paste(_turned(to_rgb(strip), orientation), (offset, 0) if sideways else (0, offset))
    return picture


def _turned(picture: Image.Image, orientation: int) -> Image.Image:
    return picture.transpose(_TO_UPRIGHT[orientation]) if orientation in _TO_UPRIGHT else picture


def _orientation(image: Image.Image) -> int:
    """Viewers show a picture whose metadata is damaged, so we do too."""
    with suppress(Exception):
        return int(image.getexif()[ExifTags.Base.Orientation])
    return 1


def _declared_orientation(image: Image.Image) -> int:
    """Asking a PNG itself would decode it. A TIFF's size is upright already."""
    header = Image.Image()
    header.info = {} if image.format == "TIFF" else image.info
    return _orientation(header)


def _with_square_pixels(image: Image.Image, size: tuple[int, int]) -> tuple[int, int]:
    """A fax has half as many dots an inch down as across. Viewers heed that in a TIFF, and in no other format."""
    tags, tag = tiff_tags(image), ExifTags.Base
    with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
        ratio = float(tags[tag.YResolution]) / float(tags[tag.XResolution])  # a pixel's width, over its height
        ratio = 1 / ratio if getattr(image, "_tile_size", size) != size else ratio
        if 1.1 < (stretch := max(ratio, 1 / ratio)) <= 4 and stretch * size[0] * size[1] <= limits.IMAGE_PIXELS:
            return (round(size[0] * stretch), size[1]) if ratio > 1 else (size[0], round(size[1] * stretch))
    return size


def _decoding_bytes(image: Any) -> int:
    """What `load` allocates at its peak."""
    if not getattr(image, "tile", None) and image.format not in _LIBRARY_BYTES:
        return 0  # a caller's image, already in memory
    mode = ImageMode.getmode(image.mode)
    stored = 4 if len(mode.bands) > 1 else int(mode.typestr[-1])
    if image.format in _LIBRARY_BYTES:
        extra = _LIBRARY_BYTES[image.format]
    elif image.format in ("JPEG", "MPO"):
        extra = 2 * len(mode.bands) * bool(image.info.get("progressive"))  # every coefficient, until the last scan
    elif image.format in ("PNG", "GIF"):
        extra = 2 * stored * ("duration" in image.info or image.format == "GIF")  # frames to go back to
    else:
        tags, tag = tiff_tags(image), ExifTags.Base
        rows = min(int(tags.get(tag.RowsPerStrip, image.height)), image.height)
        extra = 0 if image.tile[0].codec_name == "raw" else -(-8 * rows // image.height)  # a strip, unpacked
        extra += stored * (tags.get(tag.Orientation) in _TO_UPRIGHT)
    return (stored + extra) * image.width * image.height


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise RequestError(
            f"is not an image, or its header is damaged or names a rare bit depth. We read {', '.join(_FORMATS)}, PDF."
        ) from error
    except Image.DecompressionBombError as error:
        raise RequestError(f"declares too many pixels; {_TOO_LARGE}") from error
    except MemoryError as error:
        raise RequestError("is too large to decode in the memory that is free.") from error
    except Exception as error:  # each codec has its own ways to fail on bad bytes
        raise RequestError(f"is truncated or damaged ({one_line(error)}).") from error
