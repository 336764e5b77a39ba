"""A video as people really save it gives the frames that a player shows, or a refusal that names the cause."""

import socket
import struct
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image, ImageOps

from support.recordings import film, number_of, numbered, recording
from vergence import RequestError, limits
from vergence.inputs.media.sources import Access, read_source
from vergence.inputs.media.video import open_video

FRAMES = numbered(240)


def numbers(video, indices):
    return [number_of(frame) for frame in video.frames(indices)]


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("mp4", "libx264", {"g": "25", "x264-params": "b-adapt=0:scenecut=0"}),
        ("mp4", "libx264", {"g": "25", "x264-params": "b-adapt=0:scenecut=0:open-gop=1"}),
        ("mov", "libx265", {"g": "25", "preset": "ultrafast", "x265-params": "log-level=none"}),
        ("webm", "libvpx", {"g": "25"}),
        ("matroska", "libx264", {}),
        ("avi", "mpeg4", {"bf": "2"}),
        ("avi", "libx264", {"g": "25", "x264-params": "b-adapt=0:scenecut=0"}),
        ("avi", "mjpeg", {}),
        ("mpegts", "libx264", {"g": "25"}),
    ],
)
def test_every_container_gives_the_frames_asked_for(format, codec, options):
    video = open_video(film(FRAMES, format, codec, rate=30, **options))
    assert (video.size, video.count, video.rate) == ((64, 48), 240, 30)
    for wanted in ([0, 0, 1, 7, 99, 99, 198, 199, 239], [124], list(range(240))):
        assert numbers(video, wanted) == wanted
    assert video.notices == []


def test_times_come_from_the_stamps():
    video = open_video(film(FRAMES[:5], "matroska", "libx264", rate=30, stamps=[30, 33, 36, 60, 90]))
    assert video.times == pytest.approx([0, 0.1, 0.2, 1, 2])
    assert video.rate == pytest.approx(2)
    assert open_video(film(FRAMES[:1], "mp4", "libx264")).rate > 0


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_rotation_tag_is_obeyed(degrees, mirrored):
    stored = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))
    shown = stored.rotate(degrees, expand=True)
    shown = ImageOps.mirror(shown) if mirrored else shown
    video = open_video(film([stored] * 2, turn=(degrees, mirrored)))
    assert video.size == shown.size
    assert np.array_equal(next(video.frames([1])), shown)
    assert ("upright" in " ".join(video.notices)) == bool(degrees or mirrored)


@pytest.mark.parametrize("format", ["mp4", "matroska", "mpegts"])
@pytest.mark.parametrize(
    ("shape", "turn", "size"), [((2, 1), None, (128, 48)), ((3, 4), None, (48, 48)), ((2, 1), (90, False), (48, 128))]
)
def test_pixels_that_are_not_square_are_stretched(format, shape, turn, size):
    if turn and format == "mpegts":
        turn, size = None, size[::-1]  # it has no rotation tag
    video = open_video(
        film(FRAMES[:7], format, "libx264", turn=turn, declared={"sample_aspect_ratio": Fraction(*shape)})
    )
    frame = next(video.frames([5]))
    assert (video.size, frame.size, number_of(frame.rotate(-90 if turn else 0, expand=True))) == (size, size, 5)
    assert "stretched to {}x{}".format(*size) in video.notices[-1]


@pytest.mark.parametrize(("format", "codec"), [("mpegts", "libx264"), ("mpeg", "mpeg2video")])
@pytest.mark.parametrize("second_starts", [0, 10, 9000])
def test_recordings_joined_end_to_end_play_one_after_another(format, codec, second_starts):
    first = film(FRAMES[:30], format, codec, rate=25, bf="2")
    second = film(FRAMES[30:50], format, codec, rate=25, bf="2", stamps=range(second_starts, second_starts + 20))
    video = open_video(first + second)
    assert (video.count, video.rate) == (50, 25)
    assert video.times == pytest.approx([number / 25 for number in range(50)])
    assert numbers(video, list(range(50))) == list(range(50))
    assert "one after another" in " ".join(video.notices)


def test_transparent_frames_go_on_white_and_hdr_is_named():
    frame = Image.new("RGBA", (64, 48), (200, 0, 0, 0))
    frame.paste((0, 0, 200, 255), (0, 0, 32, 48))
    video = open_video(film([frame] * 2, declared={"pix_fmt": "rgba"}))
    assert [next(video.frames([1])).getpixel((x, 9)) for x in (9, 40)] == [(0, 0, 200), (255, 255, 255)]
    assert video.notices == ["has transparent parts, which were put on white."]
    assert "HDR" in open_video(film(FRAMES[:2], "mp4", "libx264", declared={"color_trc": 18})).notices[0]


def test_a_wrong_frame_count_is_not_believed():
    file = bytearray(film(FRAMES[:20], "avi", "mjpeg"))
    struct.pack_into("<I", file, file.index(b"strh") + 40, 2_000_000_000)
    video = open_video(bytes(file))
    assert (video.count, numbers(video, [0, 19])) == (20, [0, 19])
    assert video.notices == ["declares 2,000,000,000 frames but holds 20, which were used."]


def test_a_cut_off_download_gives_the_frames_that_arrived():
    whole = film(FRAMES[:100], "avi", "mjpeg")
    video = open_video(whole[: len(whole) // 2])
    assert 20 < video.count < 60
    assert numbers(video, [video.count - 1]) == [video.count - 1]
    assert "declares 100 frames" in " ".join(video.notices)


def test_a_bad_frame_gives_way_to_the_nearest_good_one():
    video = open_video(film(FRAMES, damage={0, 5, 150, 151, 152, 153, 239}))
    assert numbers(video, [0, 4, 5, 6, 150, 153, 239]) == [1, 4, 4, 6, 149, 154, 238]
    assert len(video.notices) == 1
    assert "damaged" in video.notices[0]

    video = open_video(film(FRAMES, "mp4", "libx264", damage={12}, g="25"))
    assert numbers(video, [3, 30, 239]) == [3, 30, 239]
    assert "damaged" in video.notices[0]


def test_a_sound_track_is_said_to_be_unused():
    assert open_video(film(FRAMES[:5], sound=True)).notices == ["has a sound track, which was not used."]


def declaring(width, height):
    file = bytearray(film(FRAMES[:2], "avi", "rawvideo"))
    struct.pack_into("<II", file, file.index(b"strf") + 12, width, height)
    return bytes(file)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "is empty"),
        (lambda: b"Not a film at all. " * 99, "is not a video"),
        (lambda: film(FRAMES, "mp4", "libx264")[:2000], "cut off"),
        (lambda: recording(np.zeros(800)), "no moving pictures"),
        (lambda: film(FRAMES[:3], damage={0, 1, 2}), "none of its frames"),
        (lambda: declaring(8000, 8000), "35 megapixels"),
        (lambda: declaring(40000, 40000), "35 megapixels"),
    ],
)
def test_refusals_name_the_cause(make, cause):
    with pytest.raises(RequestError, match=cause):
        open_video(make())


def test_the_limits_hold(monkeypatch):
    file = film(FRAMES[:20])
    monkeypatch.setitem(limits.MEDIA_BYTES, "video", len(file) - 1)
    with pytest.raises(RequestError, match="larger than the limit"):
        read_source(file, Access(), "video")
    video = open_video(file)
    monkeypatch.setattr(limits, "VIDEO_DECODING_SECONDS", -1)
    with pytest.raises(RequestError, match="seconds to decode"):
        numbers(video, [19])
    monkeypatch.setattr(limits, "VIDEO_FRAMES", 19)
    with pytest.raises(RequestError, match="limit of 19 frames"):
        open_video(file)


def test_a_playlist_opens_no_file_and_no_host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.ts").write_bytes(film(FRAMES[:9], "mpegts", "libx264"))
    with socket.create_server(("127.0.0.1", 0)) as ours:
        for target in ("private.ts", f"http://127.0.0.1:{ours.getsockname()[1]}/private.ts"):
            hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
            for playlist in (hls, f"ffconcat version 1.0\nfile {target}\n"):
                with pytest.raises(RequestError, match="is not a video"):
                    open_video(playlist.encode())
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()
