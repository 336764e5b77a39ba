"""One file on its way into a prompt: planned from its header when the job is made, and decoded when it runs."""

from abc import ABC, abstractmethod
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from ..host_memory import Lease
from ..items import Item
from ..protocol import MediaProcessor, PixelRange, Plan, Size
from .audio import AudioReader
from .images import ImageReader
from .pdf import PdfPageReader
from .sources import MediaFile
from .video import VideoReader
from .views import describe_changes, plan_video


class Media(NamedTuple):
    """What a file gives under certain limits, in whichever request."""

    size: Size | None
    plan: Plan
    phrases: list[str]
    items: list[Item]  # empty until it is decoded

    @property
    def nbytes(self) -> int:
        return sum(item.nbytes for item in self.items)


class Job(ABC):
    media: Media  # as far as it is known

    @abstractmethod
    def bytes_needed(self) -> tuple[int, int]:
        """Bounds on what `run` allocates for a while, and on what it returns."""

    @abstractmethod
    def run(self) -> Media:
        """May raise `StartAgain`, after which `bytes_needed` may give more."""


class CachedJob(Job):
    def __init__(self, media: Media) -> None:
        self.media = media

    def bytes_needed(self) -> tuple[int, int]:
        return 0, self.media.nbytes  # the request keeps them alive, whatever the cache does

    def run(self) -> Media:
        return self.media


class ImageJob(Job):
    def __init__(self, processor: MediaProcessor, reader: ImageReader, pixels: PixelRange) -> None:
        self._processor, self._pixels, self._reader = processor, pixels, reader
        self._plan = plan = processor.plan_image(size := self._reader.size, pixels)
        self.media = Media(size, plan, describe_changes(size, plan), [])

    def bytes_needed(self) -> tuple[int, int]:
        return self._reader.working_bytes + self._plan.working_bytes(self._reader.size), self._plan.nbytes

    def run(self) -> Media:
        picture, phrases = self._reader.read()
        size = picture.size
        plan = self._plan if size == self.media.size else self._processor.plan_image(size, self._pixels)
        return Media(size, plan, phrases + describe_changes(size, plan), self._processor.process_image(picture, plan))


class PdfPageJob(Job):
    """The page is drawn straight at the size at which the plan ends, so its print is never blurred by resizing."""

    def __init__(self, processor: MediaProcessor, reader: PdfPageReader, pixels: PixelRange) -> None:
        self._processor, self._reader, plan = processor, reader, processor.plan_image(reader.size, pixels)
        self._cutting = replace(plan, resizes=plan.resizes[-1:])
        if not plan.padding:
            reader.drawn_size = plan.drawn_size
        self.media = Media(reader.size, plan, describe_changes(reader.size, plan, drawn=not plan.padding), [])

    def bytes_needed(self) -> tuple[int, int]:
        return self._reader.working_bytes + self._cutting.working_bytes(self._reader.drawn_size), self._cutting.nbytes

    def run(self) -> Media:
        picture, phrases = self._reader.read()
        items = self._processor.process_image(picture, self._cutting)
        return self.media._replace(phrases=phrases + self.media.phrases, items=items)


class VideoJob(Job):
    def __init__(
        self,
        processor: MediaProcessor,
        file: MediaFile,
        pixels: PixelRange,
        tokens: int,
        lease: Lease,
        fps: float | None = None,
    ) -> None:
        """`pixels` bounds each frame, and `tokens` the whole video."""
        self._processor, self._reader = processor, VideoReader(file, lease)
        self._plan, self._phrases = plan_video(processor, self._reader, pixels, tokens, fps)
        self.media = self._with([])

    def bytes_needed(self) -> tuple[int, int]:
        return self._reader.working_bytes + self._plan.working_bytes(self._reader.size), self._plan.nbytes

    def run(self) -> Media:
        with closing(self._reader.frames(self._plan.indices)) as frames:
            return self._with(self._processor.process_video(frames, self._plan))

    def _with(self, items: list[Item]) -> Media:
        return Media(self._reader.size, self._plan, [*self._reader.notices, *self._phrases], items)


class AudioJob(Job):
    """Until it has run, its tokens are a lower bound: only decoding tells a compressed recording's exact length."""

    def __init__(self, processor: MediaProcessor, file: MediaFile, lease: Lease) -> None:
        self._processor, self._reader = processor, AudioReader(file, processor.most_seconds, lease)
        self.media = Media(None, processor.plan_audio(self._reader.least_samples, self._reader.rate), [], [])

    def bytes_needed(self) -> tuple[int, int]:
        longest = self._processor.plan_audio(self._reader.most_samples, self._reader.rate)
        return self._reader.working_bytes + longest.working_bytes, longest.nbytes

    def run(self) -> Media:
        samples, phrases = self._reader.read()
        plan = self._processor.plan_audio(len(samples), rate := self._reader.rate)
        if rate != plan.rate:
            phrases.append(f"was resampled from {rate:,} to {plan.rate:,} Hz.")
        return Media(None, plan, phrases, self._processor.process_audio(samples, rate))
