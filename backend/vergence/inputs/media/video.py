"""Turns bytes into the upright frames that a player would show. Only the frames asked for are kept.

Errors and notices are phrases that go on from the video's name.
"""

import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from ... import limits
from ...errors import RequestError
from ..host_memory import Lease, StartAgain, unlimited
from .colours import ToRgb
from .containers import main_stream, open_container, packets
from .sources import MediaFile
from .timeline import Timeline

_NOT_VIDEO = "is not a video, or its header is damaged or cut off. We read MP4, MOV, WebM, MKV, AVI, MPEG, Ogg and GIF."
_PIXEL_LIMIT = f"the limit is {limits.VIDEO_PIXELS // 10**6} megapixels."
_DAMAGED = "has damaged frames; where one was needed, the nearest that decodes was used."
_LEAST_JUMP = 64  # frames; a shorter way is decoded, since a jump restarts the decoder
_FIRST_GUESS, _ABOVE_4K = 640 * 480, 10_000_000  # pixels of a frame
_OPENING_BYTES = 20  # a pixel: the few frames that a decoder takes before it gives the first
_HDR_CURVES = (16, 18)  # PQ and HLG, as FFmpeg numbers them
_MOST_STRETCH = 4
# By the signs of a display matrix's upper left corner, which takes (x, y) to (a x + c y, b x + d y).
_TO_UPRIGHT = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


class VideoReader:
    """Reads the packets and decodes one frame, on `lease`.

    `size` is as a player shows it. `count`, `times` (seconds from the first frame) and `rate` are measured, not
    declared. No frame of more than `most_pixels` is ever allocated: one that is met raises that bound instead.
    """

    def __init__(self, file: MediaFile, lease: Lease, most_pixels: int = _FIRST_GUESS) -> None:
        self.file, self.lease, self.most_pixels = file, lease, most_pixels
        self.notices: list[str] = []
        while True:
            opening = _OPENING_BYTES * self.most_pixels + min(file.size, 4 * self.most_pixels)
            with suppress(StartAgain), lease.scratch(opening):
                self._inspect()
                return

    @property
    def working_bytes(self) -> int:
        """A bound on what `frames` allocates. The codecs' levels allow 16 reference frames, and 6 at 8K."""
        references = min(16, max(6, 6 * limits.VIDEO_PIXELS // self.most_pixels))
        decoder = (references + self.threads + 2) * self.most_pixels * (self._bits + 4) // 8  # 4 for motion vectors
        rgb = (14 if self._has_alpha else 8) * self.size[0] * self.size[1]
        return decoder + rgb + (self.threads + 2) * self.timeline.largest_packet

    @property
    def threads(self) -> int:
        """Each holds a frame. The machine has no say, so that a damaged file gives the same frames on every one."""
        return 2 if self._stored_pixels > _ABOVE_4K else 4

    def frames(self, indices: list[int]) -> Generator[Image.Image, None, None]:
        """RGB pictures of `size`, one at a time. `indices` ascend, and may repeat."""
        with closing(_Decoder(self, self.threads)) as decoder:
            for index in indices:
                self.lease.check()
                yield self._upright(self._rgb(decoder.nearest(index)))

    @contextmanager
    def opened(self) -> Iterator[tuple[Any, Any]]:
        """The container, and its video stream."""
        with open_container(self.file, _NOT_VIDEO, self.padded_pixels) as container:
            if (stream := main_stream(container.streams.video)) is None:
                raise RequestError("has no moving pictures.")
            if stream.codec_context is None:
                raise RequestError("is in a codec that cannot be decoded here.")
            self.check_size(stream.codec_context.width, stream.codec_context.height)
            yield container, stream

    @property
    def padded_pixels(self) -> int:
        """Decoders round a frame's sides up."""
        return self.most_pixels * 9 // 8 + 2**19

    def check_size(self, width: int, height: int) -> None:
        """FFmpeg forgets a size that it refuses, so none at all may be a larger one."""
        if width * height > limits.VIDEO_PIXELS:
            raise RequestError(f"declares {width}x{height} pixels; {_PIXEL_LIMIT}")
        if not 0 < width * height <= self.most_pixels and self.most_pixels < limits.VIDEO_PIXELS:
            self.most_pixels = min(width * height or 4 * self.most_pixels, limits.VIDEO_PIXELS)
            raise StartAgain

    def notice(self, phrase: str) -> None:
        if phrase not in self.notices:
            self.notices.append(phrase)

    def _inspect(self) -> None:
        with self.opened() as (container, stream):
            self.timeline = Timeline(container, stream, self.lease)
            pixel_shape, has_sound = stream.sample_aspect_ratio or 1, bool(container.streams.audio)
        self.count, self.times, self.rate = len(self.timeline.times), self.timeline.times, self.timeline.rate
        self.notices = list(self.timeline.notices)
        with closing(_Decoder(self, threads=1)) as decoder:
            first = decoder.nearest(0)
        self.check_size(first.width, first.height)
        self._stored_pixels, self._bits = first.width * first.height, first.format.padded_bits_per_pixel
        self._has_alpha = first.format.has_palette or any(part.is_alpha for part in first.format.components)
        believable = 1 / _MOST_STRETCH <= pixel_shape <= _MOST_STRETCH
        self._unturned = (max(1, round(first.width * pixel_shape)) if believable else first.width, first.height)
        self._turn = _turn_of(first)
        self.size: tuple[int, int] = self._upright(Image.new("1", self._unturned, None)).size
        for applies, phrase in (
            (has_sound, "has a sound track, which was not used."),
            (self._turn is not None, "was turned upright, as its rotation tag says."),
            (
                self._unturned[0] != first.width,
                "has pixels that are not square, and was stretched to {}x{}.".format(*self.size),
            ),
            (first.color_trc in _HDR_CURVES, "is HDR and was not tone-mapped, so the model sees paler colours."),
        ):
            self.notices += [phrase] * applies

    def _rgb(self, frame: Any) -> Image.Image:
        width, height = self._unturned  # a recorded call changes its size on the way
        form = "rgba" if self._has_alpha else "rgb24"
        picture = Image.fromarray(frame.to_ndarray(format=form, width=width, height=height))
        if not self._has_alpha:
            return picture
        picture = (to_rgb := ToRgb(picture))(picture)
        if to_rgb.saw_transparency:
            self.notice("has transparent parts, which were put on white.")
        return picture

    def _upright(self, picture: Image.Image) -> Image.Image:
        return picture if self._turn is None else picture.transpose(self._turn)


def open_video(data: bytes) -> VideoReader:
    """Outside any budget."""
    return VideoReader(MediaFile(data), unlimited(), limits.VIDEO_PIXELS)


class _Decoder:
    """Goes forwards through the file, from key frame to wanted frame, and holds one packet at a time."""

    def __init__(self, video: VideoReader, threads: int) -> None:
        self._video, self._timeline, self._threads = video, video.timeline, threads
        self._deadline = time.monotonic() + limits.VIDEO_DECODING_SECONDS
        self._packets: Generator[Any, None, None] | None = None
        self._place = 0  # of the next packet
        self._run: Iterator[Any] | None = None
        self._behind: Any = None
        self._ahead: Any = None

    def nearest(self, index: int) -> Any:
        """Frame `index`, or the nearest that decodes."""
        key = self._timeline.key_before(index)
        if self._run is None or (self._ahead and self._timeline.keys[key][0] > self._ahead.pts + _LEAST_JUMP):
            self._start(key)
        self._advance(index)
        while self._behind is None and not (self._ahead and self._ahead.pts == index) and key > 0:
            key -= 1  # that key frame is itself damaged
            self._start(key)
            self._advance(index)
        frame = min(filter(None, (self._behind, self._ahead)), key=lambda frame: abs(frame.pts - index), default=None)
        if frame is None and not self._codec.width:
            raise RequestError(f"declares no frame size, or a huge one; {_PIXEL_LIMIT}")
        if frame is None:
            raise RequestError("is truncated or damaged: none of its frames decodes.")
        if frame.pts != index:
            self._video.notice(_DAMAGED)
        return frame

    def close(self) -> None:
        """Frees the frames now. They and the generators are in a cycle, which only the collector would break."""
        self._run = self._behind = self._ahead = None
        if self._packets:
            self._packets.close()
        self._codec: Any = None

    def _start(self, key: int) -> None:
        number, place = self._timeline.keys[key]
        if self._packets is None or place < self._place:
            self.close()
            self._packets, self._place = self._read(), 0
        else:
            self._codec.flush_buffers()
        self._behind = self._ahead = None
        self._run = self._decode(number, islice(self._packets, place - self._place, None))
        self._ahead = next(self._run, None)

    def _advance(self, index: int) -> None:
        while self._run and self._ahead and self._ahead.pts < index:
            self._behind, self._ahead = self._ahead, next(self._run, None)

    def _read(self) -> Generator[Any, None, None]:
        """Each packet's stamp becomes its frame's number, which the decoder hands on. None empties the decoder."""
        with self._video.opened() as (container, stream):
            self._codec = codec = stream.codec_context
            codec.options = {"max_pixels": str(self._video.padded_pixels)}
            codec.thread_type, codec.thread_count = "AUTO", self._threads
            # AVI has no stamps for the order of display, so frames that the decoder reorders are counted as they come.
            self._counted = container.format.name == "avi" and codec.has_b_frames
            for number, packet in zip(self._timeline.numbers, packets(container, stream), strict=False):
                self._video.lease.check()
                packet.pts, packet.dts = number, None
                self._place += 1
                yield packet
            self._place += 1
            yield None

    def _decode(self, number: int, coded: Iterator[Any]) -> Iterator[Any]:
        import av

        for packet in coded:
            if time.monotonic() > self._deadline:
                raise RequestError(f"took more than {limits.VIDEO_DECODING_SECONDS} seconds to decode. Shorten it.")
            try:
                frames = self._codec.decode(packet)
            except av.FFmpegError:
                self._video.check_size(self._codec.width, self._codec.height)
                self._video.notice(_DAMAGED)
                continue
            while frames:
                frame = frames.pop(0)
                self._video.check_size(frame.width, frame.height)
                if self._counted or frame.pts is None:
                    frame.pts = number
                if frame.is_corrupt or frame.pts > number:  # a decoder may drop a frame without a word
                    self._video.check_size(self._codec.width, self._codec.height)
                    self._video.notice(_DAMAGED)
                number = max(number, frame.pts + 1)
                if not frame.is_corrupt:
                    yield frame


def _turn_of(frame: Any) -> Image.Transpose | None:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return None
    corner = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(float)
    a, b, c, d = np.sign(corner) * (np.abs(corner) > np.abs(corner).max() / 8)
    return _TO_UPRIGHT.get((a, b, c, d))
