"""Turns bytes into the upright frames that a player would show. Only the frames asked for are kept.

Errors and notices are phrases that go on from the video's name.
"""

import time
from bisect import bisect_right
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from ... import limits
from ...errors import RequestError
from .containers import DECODER_OPTIONS, open_container, packets

_NOT_VIDEO = "is not a video, or its header is damaged or cut off. We read MP4, MOV, WebM, MKV, AVI, MPEG, Ogg and GIF."
_PIXEL_LIMIT = f"the limit is {limits.VIDEO_PIXELS // 10**6} megapixels."
_DAMAGED = "has damaged frames; where one was needed, the nearest that decodes was used."
_LEAST_JUMP = 64  # frames; a shorter way is decoded, since a jump restarts the decoder
_THREADS = 4  # fixed, so that a damaged file gives the same frames on every machine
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


class Video:
    """`size` is upright. `count`, `times` (seconds from the first frame) and `rate` are measured, not declared."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.notices: list[str] = []
        with open_container(data, _NOT_VIDEO) as container:
            track = _Track(container, self.notices)
            self.count, self.times, self.rate = len(track.times), track.times, track.rate
            first = track.nearest(0)
            _check_size(first.width, first.height)
            self._stored_size, self._turn = (first.width, first.height), _turn_of(first)
            if container.streams.audio:
                self.notices.append("has a sound track, which was not used.")
        self.size: tuple[int, int] = self._upright(Image.new("1", self._stored_size)).size
        if self._turn is not None:
            self.notices.append("was turned upright, as its rotation tag says.")

    def frames(self, indices: list[int]) -> Iterator[Image.Image]:
        """RGB pictures of `size`, one at a time. `indices` ascend, and may repeat."""
        width, height = self._stored_size  # a recorded call changes its size on the way
        with open_container(self._data, _NOT_VIDEO) as container:
            track = _Track(container, self.notices)
            for index in indices:
                pixels = track.nearest(index).to_ndarray(format="rgb24", width=width, height=height)
                yield self._upright(Image.fromarray(pixels))

    def _upright(self, picture: Image.Image) -> Image.Image:
        return picture if self._turn is None else picture.transpose(self._turn)


def open_video(data: bytes) -> Video:
    """Reads the packets and decodes one frame. Raises `RequestError`, as `Video.frames` may."""
    return Video(data)


class _Track:
    """A video stream's packets, and a decoder that goes forwards through them, from key frame to wanted frame."""

    def __init__(self, container: Any, notices: list[str]) -> None:
        from av.stream import Disposition

        films = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
        if not films:
            raise RequestError("has no moving pictures.")
        stream, self._notices = films[0], notices
        self._deadline = time.monotonic() + limits.VIDEO_DECODING_SECONDS
        self._packets = list(islice(packets(container, stream), limits.VIDEO_FRAMES + 1))
        if len(self._packets) > limits.VIDEO_FRAMES:
            raise RequestError(f"has more than the limit of {limits.VIDEO_FRAMES:,} frames.")
        self._decoder = stream.codec_context
        _check_size(self._decoder.width, self._decoder.height)
        self._decoder.options, self._decoder.thread_type = dict(DECODER_OPTIONS), "AUTO"
        self._decoder.thread_count = _THREADS
        if self._packets and self._packets[-1].is_corrupt:  # the file ends inside it
            self._packets.pop()
            self._notice("is cut off; the frames before the cut were used.")
        if stream.frames and stream.frames != len(self._packets):
            self._notice(f"declares {stream.frames:,} frames but holds {len(self._packets):,}, which were used.")
        self._number_frames(stream)
        # AVI has no stamps for the order of display, so frames that the decoder reorders are counted as they come.
        self._counted = container.format.name == "avi" and self._decoder.has_b_frames
        self._keys = [(0, 0)]  # a key frame's number, and its place among the packets
        self._keys += sorted((p.pts, at) for at, p in enumerate(self._packets) if p.is_keyframe and p.pts > 0)
        self._run: Iterator[Any] | None = None
        self._behind: Any = None
        self._ahead: Any = None

    def nearest(self, index: int) -> Any:
        """Frame `index`, or the nearest that decodes."""
        key = bisect_right(self._keys, index, key=lambda key: key[0]) - 1
        if self._run is None or (self._ahead and self._keys[key][0] > self._ahead.pts + _LEAST_JUMP):
            self._start(key)
        self._advance(index)
        while self._behind is None and not (self._ahead and self._ahead.pts == index) and key > 0:
            key -= 1  # that key frame is itself damaged
            self._start(key)
            self._advance(index)
        frame = min(filter(None, (self._behind, self._ahead)), key=lambda frame: abs(frame.pts - index), default=None)
        if frame is None and not self._decoder.width:  # FFmpeg forgets a size that it refuses
            raise RequestError(f"declares no frame size, or a huge one; {_PIXEL_LIMIT}")
        if frame is None:
            raise RequestError("is truncated or damaged: none of its frames decodes.")
        if frame.pts != index:
            self._notice(_DAMAGED)
        return frame

    def _number_frames(self, stream: Any) -> None:
        """Measures the times. Each packet's stamp becomes its frame's number, which the decoder hands on."""
        shown, stamp = [], 0
        for packet in self._packets:
            stamp = next(known for known in (packet.pts, packet.dts, stamp) if known is not None)
            if not packet.is_discard:  # trimmed away by an edit, though later frames build on it
                shown.append((stamp, packet))
            packet.pts, packet.dts = -1, None
        if not shown:
            raise RequestError("is truncated or damaged: it holds no frames.")
        shown.sort(key=lambda pair: pair[0])
        for number, (_, packet) in enumerate(shown):
            packet.pts = number
        tick, first = stream.time_base, shown[0][0]
        self.times = [(stamp - first) * tick.numerator / tick.denominator for stamp, _ in shown]
        span, nominal = (shown[-1][0] - first) * tick, stream.guessed_rate or Fraction(25)
        # Stamps are rounded, in WebM to milliseconds. A nominal rate that they bear out is the more exact.
        borne_out = abs(span - (len(shown) - 1) / nominal) < tick
        self.rate = float(nominal if borne_out or not span else (len(shown) - 1) / span)

    def _start(self, key: int) -> None:
        self._decoder.flush_buffers()
        self._run, self._behind = self._decode(*self._keys[key]), None
        self._ahead = next(self._run, None)

    def _advance(self, index: int) -> None:
        while self._run and self._ahead and self._ahead.pts < index:
            self._behind, self._ahead = self._ahead, next(self._run, None)

    def _decode(self, number: int, start: int) -> Iterator[Any]:
        import av

        for packet in (*islice(self._packets, start, None), None):
            if time.monotonic() > self._deadline:
                raise RequestError(f"took more than {limits.VIDEO_DECODING_SECONDS} seconds to decode. Shorten it.")
            try:
                frames = self._decoder.decode(packet)
            except av.FFmpegError:
                self._notice(_DAMAGED)
                continue
            for frame in frames:
                if self._counted or frame.pts is None:
                    frame.pts = number
                if frame.is_corrupt or frame.pts > number:  # a decoder may drop a frame without a word
                    self._notice(_DAMAGED)
                number = max(number, frame.pts + 1)
                if not frame.is_corrupt:
                    yield frame

    def _notice(self, phrase: str) -> None:
        if phrase not in self._notices:
            self._notices.append(phrase)


def _check_size(width: int, height: int) -> None:
    if width * height > limits.VIDEO_PIXELS:
        raise RequestError(f"declares {width}x{height} pixels; {_PIXEL_LIMIT}")


def _turn_of(frame: Any) -> Image.Transpose | None:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return None
    corner = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(float)
    a, b, c, d = np.sign(corner) * (np.abs(corner) > np.abs(corner).max() / 8)
    return _TO_UPRIGHT.get((a, b, c, d))
