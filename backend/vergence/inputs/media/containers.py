"""Opens bytes with FFmpeg, through PyAV, so that nothing but those bytes can be read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from ...errors import RequestError, one_line
from .sources import MediaFile

if TYPE_CHECKING:
    from av.container import InputContainer

# Playlists (hls, dash, concat) name other files and hosts. These formats hold all their data, and no protocol is
# left with which one could reach for more.
_SELF_CONTAINED = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,wav,w64,aiff,caf,flac,mp3,aac,amr"
_OPTIONS = {"format_whitelist": _SELF_CONTAINED, "protocol_whitelist": "none"}
_OPENING_PIXELS = 2**19


@contextmanager
def open_container(
    file: MediaFile, not_recognised: str, most_pixels: int = _OPENING_PIXELS
) -> Iterator["InputContainer"]:
    """The format is told by content. FFmpeg's errors become phrases that go on from the item's name.

    Opening decodes a frame or two, but none of more than `most_pixels`.
    """
    import av

    options = {"max_pixels": str(most_pixels)}
    with file.open() as content:
        try:
            container = av.open(content, "r", options=options, container_options=_OPTIONS, metadata_errors="ignore")
        except (av.FFmpegError, OSError, ValueError, OverflowError) as error:  # the last three from a seek out of range
            raise RequestError(not_recognised) from error
        try:
            with container:
                yield container
        except MemoryError as error:
            raise RequestError("is too large to decode in the memory that is free.") from error
        except av.FFmpegError as error:
            raise RequestError(f"is truncated or damaged ({error.strerror or one_line(error)}).") from error


def main_stream(streams: Iterable[Any]) -> Any:
    """The one that a player would pick: the first that is marked as the default, or else the first. Or None."""
    from av.stream import Disposition

    playable = [stream for stream in streams if not stream.disposition & Disposition.attached_pic]  # not cover art
    return max(playable, key=lambda stream: bool(stream.disposition & Disposition.default), default=None)


def packets(container: "InputContainer", stream: Any) -> Iterator[Any]:
    """A stream's packets, as far as the file can be read."""
    import av

    if stream.codec_context is None:
        raise RequestError("is in a codec that cannot be decoded here.")
    with suppress(av.FFmpegError, OSError, ValueError, OverflowError):
        yield from (packet for packet in container.demux(stream) if packet.size)
