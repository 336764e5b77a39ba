"""Turns bytes into the upright RGB picture that a viewer would show.

Errors and notices are phrases that go on from the image's name.
"""

import importlib.util
import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from ... import limits
from ...errors import RequestError, one_line

_FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "AVIF", "TIFF", "BMP", "PPM"]
if importlib.util.find_spec("pillow_heif"):
    import pillow_heif

    pillow_heif.register_heif_opener()
    _FORMATS.append("HEIF")
# Pillow's own guard would turn away a 200-megapixel photograph. Ours, in `open_image`, is as early.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, limits.IMAGE_PIXELS)

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TOO_LARGE = f"the limits are {limits.IMAGE_PIXELS // 10**6} megapixels and {limits.IMAGE_SIDE:,} pixels a side."


class _DecodingBudget:
    """Decoding takes up to 20 bytes a pixel, so all threads together decode no more than one largest image."""

    def __init__(self) -> None:
        self._left = limits.IMAGE_PIXELS
        self._turn, self._freed = threading.Lock(), threading.Condition()

    @contextmanager
    def __call__(self, image: Image.Image) -> Iterator[None]:
        pixels = min(image.width * image.height, limits.IMAGE_PIXELS)
        with self._turn, self._freed:  # in turn, or small images could keep a large one waiting for ever
            self._freed.wait_for(lambda: self._left >= pixels)
            self._left -= pixels
        try:
            yield
        finally:
            with self._freed:
                self._left += pixels
                self._freed.notify()


room_to_decode = _DecodingBudget()  # hold it for as long as the picture is kept at full size


def open_image(source: bytes | Image.Image) -> Image.Image:
    """Reads only the header, and holds the declared size to the limits. The format is told by content."""
    if isinstance(source, bytes):
        if not source:
            raise RequestError("is empty.")
        with _decoding():
            source = Image.open(io.BytesIO(source), formats=_FORMATS)
    width, height = source.size
    if not width or not height:
        raise RequestError("has no pixels.")
    if width * height > limits.IMAGE_PIXELS or max(width, height) > limits.IMAGE_SIDE:
        raise RequestError(f"declares {width}x{height} pixels; {_TOO_LARGE}")
    return source


def upright_rgb(image: Image.Image) -> tuple[Image.Image, list[str]]:
    """The picture, and what was changed on the way. `image` keeps its pixels."""
    notices = []
    with _decoding():
        if image.format != "MPO" and getattr(image, "is_animated", False):  # an MPO's further frames are previews
            notices.append("has several frames; only the first was used.")
        tagged = _orientation(image) if image.format == "TIFF" else None
        image.load()  # TIFF and HEIF turn themselves here
        turn = _TO_UPRIGHT.get(_orientation(image))
        if turn is not None or (tagged or image.info.get("original_orientation")) in _TO_UPRIGHT:
            notices.append("was turned upright, as its orientation tag says.")

        picture = _eight_bit(image)
        if picture.has_transparency_data:
            layer = picture.convert({"La": "LA"}.get(picture.mode, "RGBA")).convert("RGBA")
            if layer.getchannel("A").getextrema()[0] != 255:
                notices.append("has transparent parts, which were put on white.")
            picture = Image.new("RGB", layer.size, "white")
            picture.paste(layer, mask=layer)
        elif picture.mode != "RGB":
            picture = _to_rgb(picture)
    return picture if turn is None else picture.transpose(turn), notices


def _orientation(image: Image.Image) -> int:
    """Viewers show a picture whose metadata is damaged, so we do too."""
    with suppress(Exception):
        return int(image.getexif()[ExifTags.Base.Orientation])
    return 1


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scales deep grey levels, which Pillow's own conversion would clip."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    levels = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    low, high = float(levels.min()), float(levels.max())
    usual_whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    if image.format == "PPM" and image.mode == "I":
        usual_whites = (65535,)
    if low >= 0 and high <= usual_whites[-1]:
        low, high = 0, next(white for white in usual_whites if high <= white)
    grey = np.rint((levels - low) * (255 / ((high - low) or 1))).astype(np.uint8)
    if (clear := image.info.get("transparency")) is None:
        return Image.fromarray(grey)
    return Image.fromarray(np.dstack((grey, (levels != clear) * np.uint8(255))))


def _to_rgb(picture: Image.Image) -> Image.Image:
    """Ink means little without its profile. RGB profiles are left alone, as the models' own pipelines leave them."""
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        with suppress(OSError, ImageCms.PyCMSError):  # a damaged profile, or one that is not for inks
            inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            return ImageCms.buildTransform(inks, ImageCms.createProfile("sRGB"), "CMYK", "RGB").apply(picture)
    return picture.convert("RGB")


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise RequestError(f"is not an image, or its header is damaged. We read {', '.join(_FORMATS)}.") from error
    except Image.DecompressionBombError as error:
        raise RequestError(f"declares too many pixels; {_TOO_LARGE}") from error
    except MemoryError as error:
        raise RequestError("is too large to decode in the memory that is free.") from error
    except Exception as error:  # each codec has its own ways to fail on bad bytes
        raise RequestError(f"is truncated or damaged ({one_line(error)}).") from error
