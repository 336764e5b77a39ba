"""A document's pages are the pictures that a viewer shows, or a refusal by cause. No PDF harms the process."""

import base64
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from PIL import Image

from support import pdfs
from support.requests import ask, eventually, noise, saved
from vergence import Access, Cancelled, HostMemory, HostMemoryExceeded, MediaError, count_pages, limits, read_picture

RED, WHITE = [255, 0, 0], [255, 255, 255]


def asking(source, **keys):
    return [{"role": "user", "content": [{"type": "file", "file": source, **keys}, {"type": "text", "text": "?"}]}]


def pixels(prompt):
    return [span.item.pixels for span in prompt.spans]


def levels(prompt):
    return [int(np.median(view)) for view in pixels(prompt)]


def renderers():
    return [child for child in psutil.Process().children() if any("pdf_main" in word for word in child.cmdline())]


def busy_renderer():
    before = {child: child.cpu_times().user for child in renderers()}
    return eventually(lambda: [one for one in renderers() if one.cpu_times().user > before.get(one, 0.3) + 0.2])[0]


def test_every_way_to_give_a_pdf_gives_its_pages_in_order(qwen, tmp_path):
    (path := tmp_path / "报告 without a suffix").write_bytes(file := pdfs.greys(10, 120, 240))
    packed = base64.b64encode(file).decode()
    for messages in (
        asking(path),
        asking(file),
        asking(b"\r\njunk before\n" + file),
        asking({"file_data": f"data:application/pdf;base64,{packed}", "filename": "a.pdf"}),
        asking({"file_data": packed}),
        ask(path, "?"),
    ):
        assert levels(qwen.prepare(messages)) == [10, 120, 240]
    assert count_pages(path) == 3
    assert count_pages(saved(noise(9, 9), "JPEG", comment=b"%PDF-1.4")) is None
    with pytest.raises(MediaError, match="operator allowed"):
        qwen.prepare(asking(path), access=Access((), ()))


@pytest.mark.parametrize(
    ("pages", "expected"), [("1-2, 4", [1, 2, 4]), ("3-", [3, 4]), ("4,1–2,2", [4, 1, 2]), (2, [2]), ([3, 1], [3, 1])]
)
def test_pages_are_chosen(qwen, pages, expected):
    assert levels(qwen.prepare(asking(pdfs.greys(1, 2, 3, 4), pages=pages))) == expected


@pytest.mark.parametrize(
    ("pages", "cause"),
    [
        ("2-5", "has 4 pages, so there is no page 5"),
        *((bad, "Count from 1") for bad in ("0", "3-2", "a", "1,", "", [], 1.5, True)),
    ],
)
def test_pages_that_cannot_be_are_refused(qwen, pages, cause):
    with pytest.raises(MediaError, match=cause):
        qwen.prepare(asking(pdfs.greys(1, 2, 3, 4), pages=pages))


@pytest.mark.parametrize("turns", range(4))
def test_a_rotated_page_is_upright(qwen, turns):
    clean = np.full((112, 168, 3), 255, np.uint8)
    clean[:28, :56] = RED
    (seen,) = pixels(qwen.prepare(asking(pdfs.pdf(pdfs.RED_CORNER, page=b"/Rotate %d" % (90 * turns)))))
    assert np.array_equal(seen, np.rot90(clean, -turns))


def test_a_page_is_drawn_at_the_models_size_and_not_resized(qwen):
    prompt = qwen.prepare(asking(pdfs.pdf(pdfs.RED_CORNER)), min_pixels=336 * 224)
    (seen,) = pixels(prompt)
    assert (seen.shape, prompt.media[0].size) == ((224, 336, 3), (168, 112))
    assert np.unique(seen.reshape(-1, 3), axis=0).tolist() == [RED, WHITE]  # a filter would leave shades at the edge


def test_a_tiled_model_gets_the_tiles_of_the_same_picture(start, tiny):
    file = pdfs.pdf(pdfs.RED_CORNER)
    with start(tiny("smolvlm")) as engine, engine.host_memory.lease() as lease:
        drawn, resized = engine.prepare(asking(file)), engine.prepare(ask(read_picture(file, lease)[0], "?"))
    assert drawn.token_ids == resized.token_ids and len(drawn.spans) == 7
    assert np.abs(np.array(pixels(drawn), float) - pixels(resized)).mean() < 1


def test_a_scan_shows_its_own_pixels(qwen):
    assert np.array_equal(pixels(qwen.prepare(asking(pdfs.scan(picture := noise(168, 112)))))[0], picture)


def test_what_was_typed_into_a_form_shows(qwen):
    field = b"<< /Type /Annot /Subtype /Widget /FT /Tx /T (a) /V (WWWW) /Rect [0 0 84 56] /F 4 /DA (/Helv 20 Tf 0 g) >>"
    file = pdfs.pdf(b"", page=b"/Annots [3 0 R]", catalog=b"/AcroForm << /Fields [3 0 R] >>", objects=[field])
    (seen,) = pixels(qwen.prepare(asking(file)))
    assert seen.min() < 50 and seen[2, 2].tolist() == WHITE


@pytest.mark.parametrize("size", [(14_400, 14_400), (10**8, 10**8), (14_400, 3), (1, 1)])
def test_a_page_of_any_size_is_answered(qwen, size):
    prompt = qwen.prepare(asking(pdfs.pdf(b"0 0 %d %d re f" % size, size=size)))
    assert 0 < prompt.media[0].plan.pixels <= qwen.info.max_pixels
    assert pixels(prompt)[0][0, 0].tolist() == [0, 0, 0]


def test_a_damaged_pdf_that_can_be_repaired_says_so(qwen):
    prompt = qwen.prepare(asking(pdfs.greys(77).replace(b"startxref\n", b"startxref\n9")))
    assert levels(prompt) == [77] and "damaged PDF" in prompt.notices[0]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (pdfs.locked(), "needs a password"),
        (pdfs.greys(1)[:60], "truncated or damaged"),
        (pdfs.pdf(), "truncated or damaged"),
        (pdfs.greys(*range(129)), "129 pages; the limit for one request is 128"),
    ],
    ids=["locked", "cut", "no pages", "long"],
)
def test_a_pdf_is_refused_by_cause(qwen, file, cause):
    with pytest.raises(MediaError, match=cause):
        qwen.prepare(asking(file))
    assert qwen.host_memory.used == 0


@pytest.mark.slow
def test_a_pdf_that_spins_or_swells_is_stopped(qwen, monkeypatch):
    monkeypatch.setattr(limits, "PDF_PAGE_BYTES", 192 * limits.MIB)
    with pytest.raises(MediaError, match="over 192 MiB of memory"):
        qwen.prepare(asking(pdfs.swelling()))
    with pytest.raises(HostMemoryExceeded):
        read_picture(pdfs.swelling(), HostMemory(200 * limits.MIB).lease())
    monkeypatch.setattr(limits, "PDF_PAGE_SECONDS", 0.3)
    with pytest.raises(MediaError, match=r"over 0\.3 s"):
        qwen.prepare(asking(pdfs.slow()))
    assert qwen.host_memory.used == 0


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["crash", "cancel"])
def test_a_renderer_ends_with_its_request_and_harms_no_other(qwen, ending):
    with ThreadPoolExecutor(1) as thread, qwen.host_memory.lease() as lease:
        preparing = thread.submit(qwen.prepare, asking(pdfs.slow()), lease=lease)
        renderer = busy_renderer()
        assert levels(qwen.prepare(asking(pdfs.greys(len(ending))))) == [len(ending)]
        os.kill(renderer.pid, signal.SIGSEGV) if ending == "crash" else lease.cancel()
        with pytest.raises(MediaError if ending == "crash" else Cancelled, match=ending):
            preparing.result(timeout=10)
    assert not renderer.is_running()


def test_a_tiff_has_pages_of_their_own_sizes_and_modes(qwen):
    first, fax, thumbnail = noise(84, 56), noise(56, 112, 1).convert("1"), Image.new("RGB", (8, 8))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    prompt = qwen.prepare(ask(saved(first, "TIFF", save_all=True, append_images=[thumbnail, fax]), "?"))
    assert [view.tolist() for view in pixels(prompt)] == [
        np.asarray(one.convert("RGB")).tolist() for one in (first, fax)
    ]
    assert not prompt.notices
