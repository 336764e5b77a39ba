"""Opens bytes with FFmpeg, through PyAV, so that nothing but those bytes can be read."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from ... import limits
from ...errors import RequestError, one_line

if TYPE_CHECKING:
    from av.container import InputContainer

# Playlists (hls, dash, concat) name other files and hosts. These formats hold all their data, and no protocol is
# left with which one could reach for more.
_SELF_CONTAINED = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,wav,w64,aiff,caf,flac,mp3,aac,amr"
_OPTIONS = {"format_whitelist": _SELF_CONTAINED, "protocol_whitelist": "none"}
# Opening a file decodes a frame or two. This keeps a huge one from being allocated, and leaves room for padding.
DECODER_OPTIONS = {"max_pixels": str(2 * limits.VIDEO_PIXELS)}


@contextmanager
def open_container(data: bytes, not_recognised: str) -> Iterator["InputContainer"]:
    """The format is told by content. FFmpeg's errors become phrases that go on from the item's name."""
    import av

    if not data:
        raise RequestError("is empty.")
    try:
        container = av.open(
            io.BytesIO(data), "r", options=DECODER_OPTIONS, container_options=_OPTIONS, metadata_errors="ignore"
        )
    except (av.FFmpegError, OSError, ValueError, OverflowError) as error:  # the last three from a seek out of range
        raise RequestError(not_recognised) from error
    try:
        with container:
            yield container
    except MemoryError as error:
        raise RequestError("is too large to decode in the memory that is free.") from error
    except av.FFmpegError as error:
        raise RequestError(f"is truncated or damaged ({error.strerror or one_line(error)}).") from error


def packets(container: "InputContainer", stream: Any) -> Iterator[Any]:
    """A stream's packets, as far as the file can be read."""
    import av

    if stream.codec_context is None:
        raise RequestError("is in a codec that cannot be decoded here.")
    with suppress(av.FFmpegError, OSError, ValueError, OverflowError):
        yield from (packet for packet in container.demux(stream) if packet.size)
