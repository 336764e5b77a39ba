"""Preparing a request: within the host's memory, refused before decoding, in parallel, and cancellable."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from support.recordings import film, number_of, numbered, recording
from support.requests import ask, data_url, eventually, noise, saved
from support.voice import ORACLE
from vergence import Access, Cancelled, ContextOverflow, HostMemoryExceeded, MediaError, OutOfService
from vergence.checkpoint import Checkpoint
from vergence.families import family_of
from vergence.families.vita_audio import audio_spec
from vergence.inputs.host_memory import HostMemory
from vergence.inputs.items import View
from vergence.inputs.media.audio import AudioReader
from vergence.inputs.media.images import ImageReader
from vergence.inputs.native import NativeProcessor
from vergence.inputs.processor import InputProcessor, PixelLimits
from vergence.inputs.protocol import ImagePlan, PixelRange, Placeholder, Replacement
from vergence.inputs.text.chat_format import VIEW
from vergence.limits import MIB

CONTEXT = 4096


@pytest.fixture(scope="module")
def family(tiny):
    return family_of(Checkpoint(str(tiny("qwen2_vl"))))


@pytest.fixture
def make(family, qwen, monkeypatch):
    """An input processor for the tiny Qwen2-VL, as on four cores; or, given `audio`, for one that hears too."""
    monkeypatch.setattr("vergence.machine.cpus", lambda: 4)
    made = []

    def make(budget=512 * MIB, audio=None, kind=NativeProcessor):
        media, pixels = kind(family.vision, audio, 1 if audio else 3), PixelLimits(family.vision.own_range, "")
        memory = HostMemory(budget)
        made.append((InputProcessor(media, qwen.tokenizer, family.decoder.vocabulary, CONTEXT, pixels, memory), memory))
        return made[-1]

    yield make
    for inputs, memory in made:
        inputs.close()
        assert (memory.used, inputs.preparing) == (0, 0)


@pytest.fixture
def decoding(monkeypatch):
    """Lists the pictures that are decoded. `before` runs first each time."""

    class Decoding:
        sizes, before = [], staticmethod(lambda: None)

    def read(reader, read=ImageReader.read):
        Decoding.sizes.append(reader.size)
        Decoding.before()
        return read(reader)

    monkeypatch.setattr(ImageReader, "read", read)
    return Decoding


def parts(kind, *files):
    return [{"role": "user", "content": [{"type": kind, kind: file} for file in files]}]


def pictures(count, size=(84, 56)):
    return [saved(noise(*size, seed)) for seed in range(count)]


def test_only_the_prompt_stays_on_the_lease(make):
    inputs, memory = make()
    with memory.lease() as lease:
        lease.reserve(1000)
        prompt = inputs.chat(ask(data_url(noise(84, 56)), noise(30, 30), "?"), Access(), lease=lease)
        assert memory.used == 1000 + prompt.nbytes > 1000 + 3 * 84 * 56
        with pytest.raises(MediaError):
            inputs.chat(ask(data_url(noise(84, 56, 1)), saved(noise(84, 56))[:999]), Access(), lease=lease)
        assert memory.used == 1000 + prompt.nbytes
    assert [(one.kind, one.number, one.tokens, one.size) for one in prompt.media] == [
        ("image", 1, 6, (84, 56)),
        ("image", 2, 4, (30, 30)),
    ]
    assert prompt.notices == prompt.media[1].notices == ["Image 2 was resized from 30x30 to 56x56."]


def test_pictures_decode_at_the_same_time_to_the_same_pixels(make, decoding):
    files = pictures(8)
    alone = [make()[0].chat(ask(file), Access()).spans[0].item.key for file in files]
    decoding.before = threading.Barrier(4, timeout=30).wait
    assert [span.item.key for span in make()[0].chat(ask(*files), Access()).spans] == alone


def test_pictures_that_fit_only_one_at_a_time_take_turns(make, decoding):
    (inputs, memory), used = make(24 * MIB), []
    files = [saved(Image.new("RGB", (1500, 1000), level), "JPEG") for level in range(0, 240, 40)]
    decoding.before = lambda: used.append(memory.used)
    with ThreadPoolExecutor(3) as threads:
        prompts = list(
            threads.map(lambda pair: inputs.chat(ask(*pair), Access()), zip(files[:3], files[3:], strict=True))
        )
    assert [len(prompt.spans) for prompt in prompts] == [2, 2, 2]
    assert 4 * 1500 * 1000 < min(used) <= max(used) <= memory.size


def test_a_picture_that_could_never_fit_is_refused_undecoded(make, decoding):
    with pytest.raises(HostMemoryExceeded, match=r"Image 1 is too large.*--host-memory") as refusal:
        make(24 * MIB)[0].chat(ask(saved(Image.new("1", (3000, 3000)))), Access())
    assert refusal.value.needed > 4 * 3000**2 > refusal.value.limit
    assert not decoding.sizes


def test_a_small_request_passes_one_that_is_decoding_and_one_that_waits(make, decoding):
    (inputs, memory), go = make(24 * MIB), threading.Event()
    decoding.before = lambda: decoding.sizes[-1] == (84, 56) or go.wait(30)
    with ThreadPoolExecutor(2) as threads:
        files = [saved(Image.new("RGB", (1500, 1000), colour), "JPEG") for colour in ("red", "blue")]
        large = [threads.submit(inputs.chat, ask(file), Access()) for file in files]
        eventually(lambda: decoding.sizes and memory.waiting)
        assert len(inputs.chat(ask(*pictures(2), "?"), Access()).spans) == 2
        assert not any(request.done() for request in large)
        go.set()
    assert all(request.result().spans for request in large)


@pytest.mark.parametrize("error", [Cancelled, OutOfService])
def test_cancelling_ends_the_work_within_one_item(make, decoding, error):
    inputs, memory = make()
    with memory.lease() as lease, pytest.raises(error):
        decoding.before = lease.cancel if error is Cancelled else inputs.close
        inputs.chat(ask(*pictures(40)), Access(), lease=lease)
    assert len(decoding.sizes) <= 4  # one for each thread


def test_a_video_is_cancelled_between_frames(make):
    seen = []

    class Leaving(NativeProcessor):
        def process_video(self, frames, plan):
            return super().process_video((seen.append(lease.cancel()) or frame for frame in frames), plan)

    inputs, memory = make(kind=Leaving)
    with memory.lease() as lease, pytest.raises(Cancelled):
        inputs.chat(parts("video", film(numbered(40))), Access(), lease=lease)
    assert len(seen) == 1


def test_too_many_pictures_or_recordings_are_refused_from_their_headers(make, decoding, monkeypatch):
    monkeypatch.setattr(AudioReader, "read", None)
    inputs, _ = make(audio=audio_spec(Checkpoint(str(ORACLE / "tiny" / "VITA-1.5")), 64))
    with pytest.raises(ContextOverflow, match="fewer images") as refusal:
        inputs.chat(ask(*[saved(Image.new("1", (448, 448)))] * 17), Access())
    assert (refusal.value.image_tokens, refusal.value.audio_tokens, refusal.value.context) == (17 * 256, 0, CONTEXT)
    assert not decoding.sizes
    for format, codec, tokens in (("FLAC", None, 124), ("matroska", "flac", 118)):  # packets give only a lower bound
        with pytest.raises(ContextOverflow, match=r"\d audio tokens.*fewer recordings") as refusal:
            inputs.chat(parts("audio", *[recording(np.zeros(80_000), 8000, format, codec)] * 40), Access())
        assert (refusal.value.image_tokens, refusal.value.audio_tokens) == (0, 40 * tokens)


def test_a_long_text_is_refused_after_a_part_of_it(make, qwen, monkeypatch):
    lengths, encode = [], qwen.tokenizer.encode_rendered
    monkeypatch.setattr("vergence.inputs.layout._PIECE", 512)
    monkeypatch.setattr(qwen.tokenizer, "encode_rendered", lambda text: lengths.append(len(text)) or encode(text))
    inputs, _ = make()
    with pytest.raises(ContextOverflow, match=r"at least \d+ text tokens.*Shorten") as refusal:
        inputs.chat("字" * 16 * CONTEXT, Access())
    assert sum(lengths) <= refusal.value.text_tokens < 2 * CONTEXT
    just_fits = "a" * (CONTEXT - 1 - len(inputs.chat("", Access()).token_ids))
    assert inputs.chat(just_fits, Access()).length == CONTEXT - 1


def test_a_follow_up_decodes_nothing_and_the_cache_is_bounded(make, decoding):
    inputs, memory = make(8 * MIB)
    for file in pictures(60):
        inputs.chat(ask(file), Access())
        inputs.chat(ask(file, "And now?"), Access())
    assert len(decoding.sizes) == 60
    assert memory.cache_bytes // 2 < inputs.media_loader.cache.nbytes <= memory.cache_bytes < 60 * 3 * 84 * 56


def test_a_file_is_not_read_whole(make, tmp_path):
    (file := tmp_path / "film.avi").write_bytes(film(numbered(1) * 5000, "avi", "rawvideo", rate=1000))
    inputs, memory = make(20 * MIB)
    assert file.stat().st_size > memory.size
    assert inputs.chat(parts("video", file), Access()).media[0].tokens


def test_a_file_that_changes_meanwhile_is_refused(make, decoding, tmp_path):
    (file := tmp_path / "picture.png").write_bytes(saved(noise(84, 56)))
    decoding.before = lambda: file.write_bytes(saved(noise(300, 300)))
    with pytest.raises(MediaError, match="changed while"):
        make()[0].chat(ask(file), Access())


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
@pytest.mark.parametrize("size", [(800, 400), (1600, 900)])
def test_a_video_that_grows_past_its_header_reserves_again(make, codec, size):
    small, large = numbered(8, (56, 56)), numbered(16, size)[8:]
    file = film(small, "mpegts", codec, rate=25) + film(large, "mpegts", codec, rate=25, stamps=range(8, 16))
    [video] = make()[0].chat(parts("video", file), Access()).media
    shown = [number_of(Image.fromarray(frame)) for view in video.items for frame in view.pixels]
    assert shown == video.plan.indices
    assert shown[-1] > 8


def test_a_recording_longer_than_its_packets_say_reserves_again(make, monkeypatch):
    spec, file = (
        audio_spec(Checkpoint(str(ORACLE / "tiny" / "VITA-1.5")), 64),
        recording(np.ones(32000), 16000, "matroska", "flac"),
    )
    honest = make(audio=spec)[0].chat(parts("audio", file), Access())

    def understate(reader, measure=AudioReader._measure_with_ffmpeg):
        measure(reader)
        reader.least_samples = reader.most_samples = 100

    monkeypatch.setattr(AudioReader, "_measure_with_ffmpeg", understate)
    prompt = make(audio=spec)[0].chat(parts("audio", file), Access())
    assert (prompt.token_ids, prompt.spans[0].item.key) == (honest.token_ids, honest.spans[0].item.key)


def test_the_protocol_asks_for_nothing_of_our_own_families(qwen, family):
    """A processor with no vision spec behind it: a picture is three tokens, after its number in brackets."""

    class Foreign:
        takes, least_pixels = ("image",), 1

        def for_images(self, count):
            return self

        def plan_image(self, size, pixels):
            return ImagePlan((size,), (size,), tokens=3)

        def replacement(self, plan, number):
            return Replacement(f"[{number}]{VIEW}", [Placeholder(-1, plan.tokens)])

        def positions(self, length, placeholders):
            return np.arange(length, dtype=np.int32)[None]

        def process_image(self, picture, plan):
            return [View("key", np.asarray(picture), plan.tokens)]

    pixels = PixelLimits(PixelRange(1, 999), "")
    inputs = InputProcessor(Foreign(), qwen.tokenizer, family.decoder.vocabulary, CONTEXT, pixels, HostMemory(64 * MIB))
    prompt = inputs.chat(ask(noise(5, 4), noise(7, 2)), Access())
    start = prompt.spans[1].start
    assert prompt.token_ids[start - 3 : start + 3] == [*qwen.tokenizer.encode("[1]"), -1, -1, -1]
    assert prompt.spans[1].item.size == (7, 2)
