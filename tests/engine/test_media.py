"""A file as people really save it gives the logits of the clean picture, or a refusal that names the cause."""

import base64
import io
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageOps

from support.requests import ask, data_url, noise, png_declaring, run, saved
from vergence import MediaError

CLEAN = noise(84, 56)
GREY = CLEAN.convert("L")


def assert_seen_as(engine, source, clean, notice=None):
    reply, logits = run(engine, ask(source, "?"), max_tokens=1)
    assert np.abs(logits - run(engine, ask(clean.convert("RGB"), "?"), max_tokens=1)[1]).max() <= 1e-4
    assert (notice in " ".join(reply.notices)) if notice else not reply.notices


def test_one_wrong_pixel_would_show(qwen):
    touched = CLEAN.copy()
    touched.putpixel((5, 5), (0, 0, 0))
    with pytest.raises(AssertionError):
        assert_seen_as(qwen, touched, CLEAN)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_every_orientation(qwen, format, orientation):
    # EXIF says which sides of the scene the stored top row and left column are.
    scene = np.asarray(CLEAN)
    mirrored = scene[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
    stored = mirrored.swapaxes(0, 1) if orientation > 4 else mirrored
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(Image.fromarray(stored), format, exif=exif, lossless=True)
    clean = ImageOps.exif_transpose(Image.open(io.BytesIO(file))) if format == "JPEG" else CLEAN
    assert_seen_as(qwen, file, clean, "upright")
    assert_seen_as(qwen, Image.open(io.BytesIO(file)), clean, "upright")


def test_transparency_in_any_mode_goes_on_white(qwen):
    def on_white(picture, alpha):
        share = alpha[..., None] / 255
        return Image.fromarray(np.rint(np.asarray(picture.convert("RGB")) * share + 255 * (1 - share)).astype(np.uint8))

    alpha = np.asarray(noise(84, 56, 1))[..., 0]
    for picture in (CLEAN.copy(), GREY.copy()):
        clean = on_white(picture, alpha)
        picture.putalpha(Image.fromarray(alpha))
        assert_seen_as(qwen, saved(picture), clean, "white")
    palette = CLEAN.quantize(16)
    for format in ("PNG", "GIF"):
        clean = on_white(palette, 255 * (np.asarray(palette) != 3))
        assert_seen_as(qwen, saved(palette, format, transparency=3), clean, "white")
    clean, deep = on_white(GREY, 255 * (np.asarray(GREY) != 128)), Image.fromarray(np.asarray(GREY) * np.uint16(257))
    assert_seen_as(qwen, saved(GREY, transparency=128), clean, "white")
    assert_seen_as(qwen, saved(deep, transparency=128 * 257), clean, "white")


@pytest.mark.parametrize(
    ("stored", "format", "clean"),
    [
        *((Image.fromarray(np.asarray(GREY) * np.uint16(257)), format, GREY) for format in ("PNG", "TIFF", "PPM")),
        (Image.fromarray(np.asarray(GREY) / np.float32(255)), "TIFF", GREY),
        (GREY, "PNG", GREY),
        (GREY.convert("1"), "PNG", GREY.convert("1")),
        (CLEAN.convert("CMYK"), "TIFF", CLEAN),
        (CLEAN.quantize(64), "GIF", CLEAN.quantize(64)),
        *((CLEAN, format, CLEAN) for format in ("BMP", "TIFF", "WEBP")),
    ],
    ids=lambda value: getattr(value, "mode", value),
)
def test_modes_and_formats_are_read_by_content(qwen, stored, format, clean):
    assert_seen_as(qwen, data_url(saved(stored, format, lossless=True), "image/jpeg"), clean)


def grey_tiff(levels, order, bits, white_is_zero, sample_format=1, deflate=False):
    """Pillow writes few of the layouts that scanners and scientific cameras do."""
    if bits == 12:
        pairs = levels.reshape(-1, 2).astype(np.uint32) @ [4096, 1]
        data = pairs.astype(">u4").view(np.uint8).reshape(-1, 4)[:, 1:].tobytes()
    else:
        data = levels.astype(f"{order}{'f' if sample_format == 3 else 'u'}{bits // 8}").tobytes()
    data = zlib.compress(data) if deflate else data
    height, width = levels.shape
    shorts = {258: bits, 259: 8 if deflate else 1, 262: int(not white_is_zero), 277: 1, 339: sample_format}
    longs = {256: width, 257: height, 273: 8 + 2 + 12 * 10 + 4, 278: height, 279: len(data)}
    entries = [struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in shorts.items()]
    entries += [struct.pack(f"{order}HHII", tag, 4, 1, value) for tag, value in longs.items()]
    entries.sort(key=lambda entry: struct.unpack_from(f"{order}H", entry))
    header = struct.pack(f"{order}2sHIH", b"II" if order == "<" else b"MM", 42, 8, len(entries))
    return header + b"".join(entries) + bytes(4) + data


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize(
    ("order", "bits", "white_is_zero", "sample_format"),
    [
        *((order, bits, inverted, 1) for order in "<>" for bits in (8, 12, 16) for inverted in (False, True)),
        ("<", 32, False, 1),
        ("<", 32, True, 3),
    ],
)
def test_a_tiffs_depth_and_polarity_count(qwen, order, bits, white_is_zero, sample_format, deflate):
    shares = np.asarray(GREY) / 255
    shares = 1 - shares if white_is_zero else shares
    levels = shares if sample_format == 3 else np.rint(shares * (2**bits - 1))
    file = grey_tiff(levels, order, bits, white_is_zero, sample_format, deflate)
    assert np.array_equal(qwen.prepare(ask(file)).spans[0].item.pixels, GREY.convert("RGB"))


def test_a_fax_gets_the_shape_of_its_page(qwen):
    squashed = GREY.resize((84, 28))
    stretched = squashed.resize((84, 56), Image.Resampling.BILINEAR)
    assert_seen_as(qwen, saved(squashed, "TIFF", dpi=(200, 100)), stretched, "stretched to 84x56")
    sideways = saved(squashed.rotate(90, expand=True), "TIFF", dpi=(100, 200), tiffinfo={274: 6})
    assert_seen_as(qwen, sideways, stretched, "stretched to 84x56")
    assert_seen_as(qwen, saved(GREY, "TIFF", dpi=(204, 196)), GREY)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_converting_in_strips_changes_nothing(qwen, monkeypatch, orientation):
    monkeypatch.setattr("vergence.inputs.media.colours._STRIP_PIXELS", 84 * 5)
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(Image.fromarray(np.asarray(GREY) * np.uint16(257)), exif=exif)
    clean = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(GREY, exif=exif))))
    assert np.array_equal(qwen.prepare(ask(file)).spans[0].item.pixels, clean.convert("RGB"))


def test_a_pngs_orientation_may_follow_its_pixels(qwen):
    exif = Image.Exif()
    exif[0x0112] = 6
    chunk, file = b"eXIf" + exif.tobytes()[6:], saved(CLEAN.rotate(90, expand=True))
    late = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    assert_seen_as(qwen, file[:-12] + late + file[-12:], CLEAN, "upright")


@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_damaged_metadata_does_not_cost_the_picture(qwen, format):
    assert_seen_as(qwen, saved(CLEAN, format, lossless=True, exif=b"Exif\0\0" + bytes(20)), CLEAN)
    assert_seen_as(qwen, saved(CLEAN.convert("CMYK"), "TIFF", icc_profile=b"junk"), CLEAN)


@pytest.mark.parametrize("slice_size", [37, 2**20])
def test_base64_as_other_encoders_write_it(qwen, monkeypatch, slice_size):
    monkeypatch.setattr("vergence.inputs.media.sources._SLICE", slice_size)
    packed = base64.encodebytes(saved(CLEAN)).decode()
    for payload in (packed, quote(packed, safe=""), packed.translate(str.maketrans("+/", "-_", "="))):
        assert_seen_as(qwen, f"data:image/png;base64,{payload}", CLEAN)


@pytest.mark.parametrize("format", ["HEIF", "AVIF"])
def test_phone_formats_under_a_wrong_name(qwen, tmp_path, format):
    pytest.importorskip("pillow_heif")
    exif = Image.Exif()
    exif[0x0112] = 6
    smooth = noise(6, 4).resize((84, 56))
    (tmp_path / "photo.jpg").write_bytes(saved(smooth.rotate(90, expand=True), format, exif=exif.tobytes(), quality=95))
    decoded = ImageOps.exif_transpose(Image.open(tmp_path / "photo.jpg"))
    assert np.abs(np.asarray(decoded, float) - np.asarray(smooth)).mean() < 4
    assert_seen_as(qwen, tmp_path / "photo.jpg", Image.fromarray(np.asarray(decoded)), "upright")


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(qwen, format):
    first, second = CLEAN.quantize(32).convert("RGB"), noise(84, 56, 2)
    assert_seen_as(qwen, saved(first, format, save_all=True, append_images=[second], lossless=True), first, "first")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_vl", "smolvlm"])
def test_any_shape_is_answered_within_the_limit_with_a_notice(start, tiny, family):
    with start(tiny(family)) as engine:
        most_tokens = engine.info.max_pixels // engine.info.model.vision.token_pixels
        for size in [(1, 1), (257, 27), (690, 15420), (1, 10000), (10000, 1), (8000, 6000)]:
            reply, logits = run(engine, ask(saved(noise(9, 9).resize(size, 0), "JPEG"), "?"), max_tokens=1)
            assert np.isfinite(logits).all()
            assert 0 < reply.image_tokens <= most_tokens
            assert "resized from {}x{}".format(*size) in reply.notices[0]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (png_declaring(40_000, 40_000), "declares too many pixels"),
        (png_declaring(17_000, 17_000), "declares 17000x17000 pixels"),
        (png_declaring(1, 5_000_000), "pixels a side"),
        *((saved(CLEAN, format)[:1500], "damaged") for format in ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")),
        (b"", "empty"),
        (b"%PDF-1.7 and so on", "PDF that is truncated or damaged"),
        (data_url(b"<svg/>"), "not an image"),
        ("data:image/png;base64,@@@@", "base64 is damaged"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bad_bytes_are_refused_by_cause(qwen, source, cause):
    parts = [{"type": "image", "image": CLEAN}, {"type": "image", "image": source}]
    with pytest.raises(MediaError, match=f"Image 2 .*{cause}") as refusal:
        qwen.stream([{"role": "user", "content": parts}])
    assert (refusal.value.kind, refusal.value.number, refusal.value.index) == ("image", 2, 1)
