"""Files that are small to send and large to decode."""

import io
import itertools
import struct

import av
import numpy as np
from PIL import Image

from support.recordings import recording
from support.requests import saved

_serial = itertools.count()


def unique(content):
    """The same picture or MP4 under another hash, so that no cache helps. The addition is an empty MP4 box."""
    return content + struct.pack(">I4sQ", 16, b"free", next(_serial))


def flat_picture(size, format, mode="RGB"):
    return saved(Image.new(mode, size, "white"), format)


def flat_clip(width, height, frames=8):
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", 2, options={"preset": "ultrafast"})
        stream.width, stream.height = width, height
        for index in range(frames):
            planes = np.full((height * 3 // 2, width), 60 + 10 * index, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        container.mux(stream.encode())
    return file.getvalue()


def write_padded_clip(path, size):
    with path.open("wb") as file:
        file.write(unique(flat_clip(640, 360)) + struct.pack(">I4s", size, b"free"))
        file.truncate(file.tell() + size - 8)
    return path


def quiet_flac(seconds, rate, channels=1):
    samples = np.zeros((seconds * rate, channels), np.int16)
    samples[:: rate // 10] = next(_serial) % 1000 + 1
    return recording(samples, rate, "FLAC")
