"""Plans and decodes a request's files: within the memory budget, several at a time, and not twice in a row."""

import threading
import traceback
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image

from ... import limits, machine
from ...errors import HostMemoryExceeded, MediaError, RequestError
from ..host_memory import Lease, StartAgain
from ..protocol import MediaProcessor, PixelRange
from .documents import Page, PictureSource, reader_of
from .jobs import AudioJob, CachedJob, ImageJob, Job, Media, PdfPageJob, VideoJob
from .pdf import PdfPageReader
from .sources import Access, ImageSource, MediaFile, open_source

_MOST_CACHED_FILES = 256


class Wanted(NamedTuple):
    """A file that a request names, and the limits for it."""

    kind: str
    number: int  # among those of its kind, from 1
    place: int  # among all, from 0
    source: ImageSource | PictureSource
    pixels: PixelRange
    tokens: int  # that a video may take
    phrases: list[str]  # on how these limits differ from those that were asked for
    fps: float | None = None  # of a video, in place of the model's own


@dataclass
class Pending:
    wanted: Wanted
    key: Hashable | None  # in the cache
    job: Job
    result: Media | None = None

    @property
    def media(self) -> Media:
        return self.result or self.job.media


class MediaCache:
    """The latest files' items, by content and limits. A follow-up question finds its picture here."""

    def __init__(self, most_bytes: int) -> None:
        self.nbytes, self._most_bytes = 0, most_bytes
        self._recent: OrderedDict[Hashable, Media] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable | None) -> Media | None:
        with self._lock:
            if media := self._recent.get(key):
                self._recent.move_to_end(key)
        return media

    def put(self, key: Hashable | None, media: Media) -> None:
        with self._lock:
            if key is None or key in self._recent or media.nbytes > self._most_bytes:
                return
            self._recent[key] = media
            self.nbytes += media.nbytes
            while self.nbytes > self._most_bytes or len(self._recent) > _MOST_CACHED_FILES:
                self.nbytes -= self._recent.popitem(last=False)[1].nbytes


class MediaLoader:
    def __init__(self, processor: MediaProcessor, cache_bytes: int) -> None:
        self._processor, self.cache = processor, MediaCache(cache_bytes)
        self._most_helpers = machine.cpus() - 1
        self._helpers = ThreadPoolExecutor(max(self._most_helpers, 1), "vergence-media")

    def plan(self, files: Sequence[Wanted], access: Access, lease: Lease) -> list[Pending]:
        """Reads headers, and one frame of each video."""
        pending, size, counted = [], 0, set[MediaFile]()
        processor = self._processor.for_images(sum(file.kind == "image" for file in files))
        for file in files:
            with about(file.kind, file.number, file.place):
                if isinstance(source := file.source, Image.Image):
                    pending.append(Pending(file, None, _picture_job(processor, source, file.pixels, lease)))
                    continue
                if not isinstance(source, MediaFile | Page):
                    source = open_source(source, access, file.kind, lease)
                content, page = (source.document.file, source.number) if isinstance(source, Page) else (source, None)
                if content not in counted and (size := size + content.size) > limits.REQUEST_MEDIA_BYTES:
                    raise RequestError(f"takes the request past {limits.in_units(limits.REQUEST_MEDIA_BYTES)}.")
                counted.add(content)
                key = (file.kind, content.digest(lease), page, file.pixels, file.tokens, file.fps, processor)
                cached = self.cache.get(key)
                pending.append(
                    Pending(file, key, CachedJob(cached) if cached else _job(processor, file, source, lease))
                )
        return pending

    def decode(self, files: Sequence[Pending], lease: Lease) -> None:
        """Gives each its result, whose bytes stay on `lease`.

        The calling thread works too, and only it waits for memory. So a request needs no helper to get on, and other
        requests' large files cannot hold it up by occupying them.
        """
        queue = list(reversed(files))
        undecoded = sum(not isinstance(file.job, CachedJob) for file in files)
        helpers: list[Future[None]] = []
        try:
            with suppress(RuntimeError):  # the pool has shut down, or the system has no thread to spare
                for _ in range(min(undecoded - 1, self._most_helpers)):
                    helpers.append(self._helpers.submit(self._help, queue, lease))
            while file := _next_of(queue):
                self._decode_in_turn(file, lease)
        finally:
            queue.clear()
            wait([helper for helper in helpers if not helper.cancel()])
        for file in files:  # those that a helper had no room for, or failed on
            self._decode_in_turn(file, lease)

    def close(self) -> None:
        self._helpers.shutdown(wait=False)

    def _decode_in_turn(self, file: Pending, lease: Lease) -> None:
        while not file.result:
            scratch, kept = self._bytes_needed(file)
            with about(*file.wanted[:3]), suppress(StartAgain), lease.scratch(scratch, kept):
                self._run(file, kept, lease)

    def _help(self, queue: list[Pending], lease: Lease) -> None:
        while file := _next_of(queue):
            scratch, kept = self._bytes_needed(file)
            with lease.scratch_if_free(scratch, kept) as granted:
                if not granted:
                    return
                try:
                    self._run(file, kept, lease)
                except Exception:  # the calling thread will meet it again, and raise it
                    queue.clear()

    def _bytes_needed(self, file: Pending) -> tuple[int, int]:
        if cached := self.cache.get(file.key):  # it may have come since the file was planned
            file.job = CachedJob(cached)
        return file.job.bytes_needed()

    def _run(self, file: Pending, kept: int, lease: Lease) -> None:
        try:
            file.result = file.job.run()
        except Exception as error:
            _drop_locals(error)
            lease.release(kept)
            raise
        self.cache.put(file.key, file.result)


@contextmanager
def about(kind: str, number: int, index: int = 0) -> Iterator[None]:
    """Puts the file's name before the phrase that an error holds."""
    try:
        yield
    except HostMemoryExceeded as error:
        message = f"{kind.title()} {number} is too large to prepare. {error}"
        raise HostMemoryExceeded(message, "messages", needed=error.needed, limit=error.limit) from None
    except RequestError as error:
        raise MediaError(kind, number, index, str(error), error.param or "messages") from error


def _job(processor: MediaProcessor, file: Wanted, content: MediaFile | Page, lease: Lease) -> Job:
    if file.kind == "image" or isinstance(content, Page):
        return _picture_job(processor, content, file.pixels, lease)
    if file.kind == "video":
        return VideoJob(processor, content, file.pixels, file.tokens, lease, file.fps)
    return AudioJob(processor, content, lease)


def _picture_job(processor: MediaProcessor, source: PictureSource, pixels: PixelRange, lease: Lease) -> Job:
    if isinstance(reader := reader_of(source, lease), PdfPageReader):
        return PdfPageJob(processor, reader, pixels)
    return ImageJob(processor, reader, pixels)


def _next_of(queue: list[Pending]) -> Pending | None:
    with suppress(IndexError):
        return queue.pop()
    return None


def _drop_locals(error: BaseException | None) -> None:
    """A traceback would keep a half-decoded picture alive after its memory has been promised to another request."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
