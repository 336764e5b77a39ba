"""Videos and sound files, as cameras and recorders write them."""

import io

import av
import numpy as np
import soundfile
from PIL import Image


def numbered(count, size=(64, 48)):
    """Frames that `number_of` tells apart after lossy coding: eight bars, one for each bit."""
    bits = (np.arange(count)[:, None] >> np.arange(8) & 1).astype(np.uint8) * 255
    return [Image.fromarray(row[None]).resize(size, Image.Resampling.NEAREST).convert("RGB") for row in bits]


def number_of(frame):
    bars = np.asarray(frame.convert("L").resize((8, 1), Image.Resampling.BOX))[0]
    return int((bars > 127) @ (1 << np.arange(8)))


def film(
    frames,
    format="mov",
    codec="png",
    rate=10,
    stamps=None,
    turn=None,
    sound=False,
    damage=(),
    muxer=None,
    declared=(),
    **more,
):
    """Lossless by default. `turn` is degrees anticlockwise, then mirrored or not; `damage` lists packets to garble.

    `declared` sets properties of the codec, by PyAV's names. `more` are the encoder's options.
    """
    file = io.BytesIO()
    with av.open(file, "w", format, container_options=muxer) as container:
        stream = container.add_stream(codec, rate, options=more)
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = {"png": "rgb24", "mjpeg": "yuvj420p", "gif": "rgb8"}.get(codec, "yuv420p")
        for name, value in dict(declared).items():
            setattr(stream.codec_context, name, value)
        if turn:
            stream.set_display_rotation(*turn)
        if sound:
            container.mux(_sound_packets(container, "aac", np.zeros((1, 8000), np.float32), 16000))
        packets = []
        for picture, stamp in zip(frames, stamps or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(np.asarray(picture), {"RGB": "rgb24", "RGBA": "rgba"}[picture.mode])
            frame.pts = stamp
            packets += stream.encode(frame)
        for at, packet in enumerate(packets + stream.encode()):
            if at in damage:
                packet.update(bytes(packet)[:5].ljust(packet.size, b"\xff"))
            container.mux(packet)
    return file.getvalue()


def recording(samples, rate=16000, format="WAV", codec=None):
    """`samples` are `[time]` or `[time, channels]`. Formats in capitals are soundfile's, the others FFmpeg's."""
    file = io.BytesIO()
    if format.isupper():
        soundfile.write(file, samples, rate, codec, format=format)
        return file.getvalue()
    # A browser writes as it records, so its file has no duration.
    with av.open(file, "w", format, container_options={"live": "1"} if format == "webm" else None) as container:
        container.mux(_sound_packets(container, codec, np.atleast_2d(samples.T).astype(np.float32), rate))
    return file.getvalue()


def with_tracks(tracks, default):
    """A Matroska file with a mono sound track for each array of samples."""
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        packets = [_sound_packets(container, "flac", samples[None], 16000) for samples in tracks]
        container.streams[default].disposition = av.stream.Disposition.default
        for track in packets:
            container.mux(track)
    return file.getvalue()


def _sound_packets(container, codec, channels, rate):
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(channels)]
    stream = container.add_stream(codec, 48000 if codec == "libopus" else rate, layout=layout)
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(channels), "fltp", layout)
    frame.sample_rate, frame.pts = rate, 0
    return stream.encode(frame) + stream.encode()
