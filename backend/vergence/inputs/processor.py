"""Prepares a request on the caller's thread: messages in; token ids, positions and the encoders' items out."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .. import limits
from ..errors import OutOfService, RequestError
from ..parsing.boxes import BoxReader, Frame
from ..parsing.reply_format import ReplyFormat
from .draft_texts import DraftTexts
from .host_memory import HostMemory, Lease
from .layout import Layout, PromptBuilder
from .media.documents import Page
from .media.loader import MediaLoader, Pending, Wanted
from .media.loader import about as about
from .media.sources import Access
from .pages import with_pages
from .prompt import MediaInfo, Prompt, Span
from .protocol import ImagePlan, MediaProcessor, PixelRange
from .text.chat_format import SLOT
from .text.chat_options import ChatOptions
from .text.chat_prompt import ChatPrompt
from .text.fields import FieldChecker, pixel_count
from .text.messages import MediaPart, Turn, media_of, parse_messages
from .text.tokenizer import Tokenizer

_VIDEO_SHARE = 0.75  # of the context. It does not follow the text, so a follow-up question finds the same frames.
_CHARACTER_BYTES, _TEMPLATE_COPIES = 4, 12  # the most that Python takes for one; copies of the text while it is written
_NO_PIXELS = "This model takes text only, so it has no pixel limits."
_CLOSED = "The engine is closed."


@dataclass(frozen=True)
class PixelLimits:
    default: PixelRange
    ceiling_cause: str  # ends the sentence "... was held to N pixels, "


class _Conversation(NamedTuple):
    texts: list[str]  # what the template wrote before, between and after the files
    parts: list[MediaPart]
    files: list[Pending]
    reply_format: ReplyFormat | None
    notices: list[str]


class InputProcessor:
    """Safe from several threads.

    A call draws on its `lease` before it allocates, and raises `Cancelled` within one file's decoding once that is
    cancelled. It leaves `Prompt.nbytes` reserved, or nothing if it fails. Without a lease, it holds one while it runs.
    """

    def __init__(
        self,
        processor: MediaProcessor,
        tokenizer: Tokenizer,
        vocabulary: int,
        max_length: int,
        pixels: PixelLimits | None,
        memory: HostMemory,
        reads_text_layers: bool = False,
    ) -> None:
        self._processor, self._tokenizer, self._max_length, self._pixels = processor, tokenizer, max_length, pixels
        self._memory, self.media_loader = memory, MediaLoader(processor, memory.cache_bytes)
        self._builder = PromptBuilder(processor, tokenizer, vocabulary, max_length)
        self._draft_texts = DraftTexts(tokenizer, vocabulary, max_length * limits.CHARACTERS_PER_TOKEN)
        self._reads_text_layers = reads_text_layers
        self._under_way: set[Lease] = set()
        self._closed = False

    @property
    def preparing(self) -> int:
        """How many calls are under way."""
        return len(self._under_way)

    def chat(
        self,
        messages: Any,
        access: Access,
        min_pixels: Any = None,
        max_pixels: Any = None,
        lease: Lease | None = None,
        prediction: Any = None,
        **chat_options: Any,
    ) -> Prompt:
        """`chat_options` are among `CHAT_KEYWORDS`."""

        def build(lease: Lease) -> Prompt:
            options = ChatOptions.parse(chat_options, checker := FieldChecker())
            turns = parse_messages(messages, self._processor.takes, checker)
            least, most = pixel_count(min_pixels, "min_pixels"), pixel_count(max_pixels, "max_pixels")
            options = replace(options, min_pixels=least or options.min_pixels, max_pixels=most or options.max_pixels)
            predicted = self._draft_texts.prediction(prediction, lease)
            conversation = self._read(turns, options, access, lease)
            planned = list(map(self._describe, conversation.parts, conversation.files))
            layout = self._builder.from_chat(conversation.texts, planned, lease)  # refuses before any is decoded
            if planned:
                self.media_loader.decode(conversation.files, lease)
            media = list(map(self._describe, conversation.parts, conversation.files))
            if any(before.plan != after.plan for before, after in zip(planned, media, strict=True)):
                layout = self._builder.from_chat(conversation.texts, media, lease)
            prompt = _prompt(layout, media, conversation.notices)
            sources = [part.source for part in conversation.parts if self._reads_text_layers]
            return replace(
                prompt,
                reply_format=conversation.reply_format,
                box_reader=self._box_reader(media),
                last_turn=self._last_turn(prompt.token_ids),
                prediction=predicted,
                text_layers=self._draft_texts.text_layers(sources, lease),
            )

        return self._run(build, lease)

    def completion(self, prompt: str | Sequence[int], lease: Lease | None = None, prediction: Any = None) -> Prompt:
        """Text, or token ids, to be continued with no chat template."""

        def build(lease: Lease) -> Prompt:
            predicted, builder = self._draft_texts.prediction(prediction, lease), self._builder
            layout = builder.from_text(prompt, lease) if isinstance(prompt, str) else builder.from_ids(prompt, lease)
            return replace(_prompt(layout, []), prediction=predicted)

        return self._run(build, lease)

    def pixel_range(self, least: int | None, most: int | None) -> tuple[PixelRange, list[str]]:
        """The bounds that an image gets if these are asked for, and phrases on how they differ."""
        if self._pixels is None:
            raise RequestError(_NO_PIXELS, "max_pixels")
        default, least_pixels, phrases = self._pixels.default, self._processor.least_pixels, []
        if least and most and least > most:
            raise RequestError(f"has min_pixels {least} above its max_pixels {most}.", "min_pixels")
        if max(least or 0, most or 0) > default.most:
            phrases.append(self._held_to_ceiling())
        if most and most < least_pixels:
            phrases.append(f"got {least_pixels:,} pixels, the least that this model takes.")
        most = max(min(most or default.most, default.most), least_pixels)
        return PixelRange(min(least or default.least, most), most), phrases

    def video_tokens(self, videos: int) -> int:
        """What each of a request's videos may take."""
        return int(_VIDEO_SHARE * self._max_length) // max(videos, 1)

    def close(self) -> None:
        """Calls under way, and later ones, raise `OutOfService`."""
        self._closed = True
        for lease in list(self._under_way):
            lease.cancel(OutOfService, _CLOSED)
        self.media_loader.close()

    def _run(self, work: Callable[[Lease], Prompt], given: Lease | None) -> Prompt:
        """Once `work` has returned, all that it allocated but its result is gone, and the lease can say so."""
        lease = given or self._memory.lease()
        kept = lease.kept
        self._under_way.add(lease)
        try:
            if self._closed:
                raise OutOfService(_CLOSED)
            result = work(lease)
            lease.check()
            kept += result.nbytes if given else 0
            return result
        finally:
            self._under_way.discard(lease)
            lease.settle(kept)

    def _read(self, turns: list[Turn], options: ChatOptions, access: Access, lease: Lease) -> _Conversation:
        if (options.min_pixels or options.max_pixels) and self._pixels is None:
            raise RequestError(_NO_PIXELS, "max_pixels")
        chat = ChatPrompt(self._tokenizer, options)
        characters = chat.characters + sum(turn.characters for turn in turns)
        self._builder.check_characters(characters)
        turns = with_pages(turns, access, lease)
        with lease.scratch(_TEMPLATE_COPIES * (size := _CHARACTER_BYTES * characters), keep=2 * size):
            text, reply_format = chat.write(turns)
            texts = text.split(SLOT)
        if len(texts) != len(parts := media_of(turns)) + 1:
            raise RequestError("The model's chat template has no place for an image in such a message.", "messages")
        files = self.media_loader.plan(self._wanted(parts, options), access, lease) if parts else []
        return _Conversation(texts, parts, files, reply_format, chat.notices)

    def _wanted(self, parts: list[MediaPart], options: ChatOptions) -> list[Wanted]:
        wanted, numbers, least, most = [], Counter[str](), options.min_pixels, options.max_pixels
        share = self.video_tokens(sum(part.kind == "video" for part in parts))
        for part in parts:
            numbers[part.kind] += 1
            pixels, phrases = PixelRange(0, 0), list[str]()
            if part.kind != "audio":
                with about(part.kind, numbers[part.kind], part.place):
                    pixels, phrases = self.pixel_range(part.min_pixels or least, part.max_pixels or most)
            tokens, fps = (share, options.fps) if part.kind == "video" else (0, None)
            wanted.append(Wanted(part.kind, numbers[part.kind], part.place, part.source, pixels, tokens, phrases, fps))
        return wanted

    def _describe(self, part: MediaPart, file: Pending) -> MediaInfo:
        wanted, (size, plan, phrases, items) = file.wanted, file.media
        area = size[0] * size[1] if size and wanted.kind == "image" else 0
        above = self._pixels and area > self._pixels.default.most == wanted.pixels.most
        held = wanted.phrases or ([self._held_to_ceiling()] if above else [])
        page = part.source.number if isinstance(part.source, Page) else None
        return MediaInfo(wanted.kind, wanted.number, size, plan, phrases + held, items, part.place, page)

    def _box_reader(self, media: list[MediaInfo]) -> BoxReader | None:
        """After a video, a box would be in one of its frames."""
        frames = [
            Frame(one.size, one.plan.padding or one.size, one.plan.resizes[-1])
            for one in media
            if one.size and isinstance(one.plan, ImagePlan)
        ]
        latest = next((one.kind for one in reversed(media) if one.size), None)
        return BoxReader(grounding, frames) if (grounding := self._tokenizer.grounding) and latest == "image" else None

    def _last_turn(self, ids: list[int]) -> int | None:
        return next((at for at in reversed(range(len(ids))) if ids[at] in self._tokenizer.control_ids), None)

    def _held_to_ceiling(self) -> str:
        assert self._pixels
        return f"was held to {self._pixels.default.most:,} pixels, {self._pixels.ceiling_cause}."


def _prompt(layout: Layout, media: list[MediaInfo], notices: Sequence[str] = ()) -> Prompt:
    items, spans = (item for one in media for item in one.items), list[Span]()
    for start, run in layout.placeholders:
        spans.append(Span(start, spans[-1].item if run.first else next(items), run.time, run.first, run.length))
    notices = [*notices, *(line for one in media for line in one.notices)]
    return Prompt(layout.token_ids, layout.positions, spans, notices, media)
