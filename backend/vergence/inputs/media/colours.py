"""From any of Pillow's modes to the 8-bit RGB that a viewer shows."""

import io
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms

_STRIP_PIXELS = 2**20
STRIP_BYTES = 24 * _STRIP_PIXELS  # that converting one strip allocates
_WHITE_IS_ZERO, _UNSIGNED = 0, (1,)  # a TIFF's PhotometricInterpretation and SampleFormat


class ToRgb:
    """Converts the strips of one image. What depends on the whole image is worked out once."""

    def __init__(self, image: Image.Image) -> None:
        self.saw_transparency = False
        self._tags, self._inks = tiff_tags(image), _ink_transform(image)
        self._range = self._black_and_white(image) if image.mode == "F" or image.mode.startswith("I") else None

    def __call__(self, strip: Image.Image) -> Image.Image:
        if self._range:
            strip = self._eight_bit(strip, *self._range)
        if not strip.has_transparency_data:
            return self._inks.apply(strip) if self._inks else strip.convert("RGB")
        layer = (strip.convert("LA") if strip.mode == "La" else strip).convert("RGBA")
        self.saw_transparency |= layer.getchannel("A").getextrema()[0] != 255
        picture = Image.new("RGB", layer.size, "white")
        picture.paste(layer, mask=layer)
        return picture

    def _black_and_white(self, image: Image.Image) -> tuple[float, float]:
        """Their levels in a deep grey picture. Where the file does not say, the usual range that holds all its own."""
        extremes = [(levels.min(), levels.max()) for levels in (self._levels(strip) for _, strip in strips(image))]
        low, high = float(np.min(extremes)), float(np.max(extremes))
        declared = 2 ** self._tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
        whites: tuple[int, ...] = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (declared,))
        if image.mode == "I" and (image.format == "PPM" or (self._is_unsigned(image) and high > declared / 256)):
            whites = (declared,)
        if low >= 0 and high <= whites[-1]:
            low, high = 0, next(white for white in whites if high <= white)
        inverted = self._tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
        return (high, low) if inverted else (low, high)

    def _eight_bit(self, strip: Image.Image, black: float, white: float) -> Image.Image:
        """Pillow's own conversion would clip."""
        levels = self._levels(strip)
        grey = np.rint((levels - black) * (255 / ((white - black) or 1))).astype(np.uint8)
        if (clear := strip.info.get("transparency")) is None:
            return Image.fromarray(grey)
        return Image.fromarray(np.dstack((grey, (levels != clear) * np.uint8(255))))

    def _levels(self, strip: Image.Image) -> np.ndarray:
        levels = np.asarray(strip).view(np.uint32) if self._is_unsigned(strip) else np.asarray(strip)
        return np.nan_to_num(levels.astype(np.float32), copy=False, posinf=0, neginf=0)

    def _is_unsigned(self, image: Image.Image) -> bool:
        """Pillow holds all 32-bit levels as signed."""
        stored_as = self._tags.get(ExifTags.Base.SampleFormat, _UNSIGNED)
        return image.mode == "I" and bool(self._tags) and stored_as == _UNSIGNED


def is_plain_rgb(image: Image.Image) -> bool:
    return image.mode == "RGB" and "transparency" not in image.info


def strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Each with the number of its first row."""
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def tiff_tags(image: Image.Image) -> Mapping[int, Any]:
    return getattr(image, "tag_v2", {})


def _ink_transform(image: Image.Image) -> Any:
    """Ink means little without its profile. RGB profiles are left alone, as the models' own pipelines leave them."""
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(OSError, ImageCms.PyCMSError):  # a damaged profile, or one that is not for inks
            inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            return ImageCms.buildTransform(inks, ImageCms.createProfile("sRGB"), "CMYK", "RGB")
    return None
