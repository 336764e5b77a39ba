"""Reads a question once for both sides."""

import base64
import io
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from ..errors import RequestError
from ..inputs.host_memory import unlimited
from ..inputs.media.documents import Page, reader_of
from ..inputs.media.images import open_image, upright_rgb
from ..inputs.media.sources import Access, MediaFile, read_source
from ..inputs.pages import with_pages
from ..inputs.processor import about
from ..inputs.text.chat_format import SLOT, with_media_on_lines
from ..inputs.text.messages import MediaPart, Turn, media_of, parse_messages
from ..inputs.text.tokenizer import Tokenizer
from .report import Comparison, Inputs

MOST_PIXELS = 256_000_000  # all of a question's pictures are held decoded


@dataclass
class Question:
    """What both sides are given."""

    turns: list[Turn]
    max_tokens: int
    repetition_penalty: float
    stop_ids: list[int]
    typed_control: bool  # whether the text holds what the reference takes for a control token
    files: list[bytes] = field(default_factory=list)  # one for each part that is not text: as it came, or as PNG
    pictures: list[Image.Image] = field(default_factory=list)  # or the frames that are shown of a video
    penalises_prompt: bool = True
    chat_template: str | None = None  # given in place of the checkpoint's
    # The rest is filled in by `sharing`, from the engine's limits and settings.
    adapted: bool = False  # whether the engine's processor and tower are transformers' too
    image_settings: dict[str, object] = field(default_factory=dict)
    view_sizes: list[tuple[int, int]] = field(default_factory=list)
    most_pixels: int | None = None  # that the limits allow for all the views
    video: dict[str, object] | None = None  # transformers' video metadata
    sound: dict[str, Any] | None = None

    def files_of(self, *kinds: str) -> list[bytes]:
        return [file for part, file in zip(media_of(self.turns), self.files, strict=True) if part.kind in kinds]

    def messages(self) -> list[dict[str, Any]]:
        files = iter(self.files)

        def part(given: str | MediaPart) -> object:
            return given if isinstance(given, str) else {"type": given.kind, given.kind: next(files)}

        return [
            {
                "role": turn.role,
                "content": turn.parts[0] if turn.is_string and turn.parts[1:] == [] else list(map(part, turn.parts)),
            }
            for turn in self.turns
        ]

    def penalised_ids(self, prompt: list[int], reply: list[int]) -> list[int]:
        return prompt + reply if self.penalises_prompt else reply

    def template_turns(self) -> list[dict[str, Any]]:
        """`around` is the text before, between and after the media, for code that takes a turn as one string."""

        def part(given: str | MediaPart) -> dict[str, str]:
            return {"type": "text", "text": given} if isinstance(given, str) else {"type": given.kind}

        return [
            {
                "role": turn.role,
                "content": list(map(part, turn.parts)),
                "is_string": turn.is_string,
                "around": with_media_on_lines(turn).split(SLOT),
            }
            for turn in self.turns
        ]

    def inputs(self) -> Inputs:
        def words(turn: Turn) -> str:
            return "".join(part if isinstance(part, str) else f"[{part.kind}]" for part in turn.parts)

        images, recordings = (
            [base64.b64encode(file).decode() for file in self.files_of(*kinds)]
            for kinds in (["image"], ["video", "audio"])
        )
        turns = [{"role": turn.role, "text": words(turn)} for turn in self.turns]
        return Inputs(turns, self.max_tokens, self.repetition_penalty, images, recordings)


def read_question(
    messages: Any, takes: tuple[str, ...], max_tokens: int | None, penalty: float, tokenizer: Tokenizer
) -> Question:
    turns = with_pages(list(map(tokenizer.fitted, parse_messages(messages, takes))), Access(), unlimited())
    if any(turn.role == "tool" or turn.calls or "reasoning_content" in turn.extras for turn in turns):
        raise RequestError("A comparison takes no tool calls, tool results or reasoning_content.", "messages")
    texts = [part for turn in turns for part in turn.parts if isinstance(part, str)]
    typed = any(
        tokenizer.has_control(text) or any(mark in text for mark in tokenizer.chat_format.text_marks) for text in texts
    )
    question = Question(turns, Comparison.reply_length(max_tokens), penalty, sorted(tokenizer.stop_ids), typed)
    question.chat_template = tokenizer.template.source if tokenizer.template and tokenizer.template.is_given else None
    kinds = [part.kind for part in media_of(turns)]
    if kinds.count("video") + ("image" in kinds) > 1 or kinds.count("audio") > 1:
        raise RequestError("A comparison takes either images or one video, and at most one recording.", "messages")
    for index, part in enumerate(media_of(turns)):
        with about(part.kind, kinds[: index + 1].count(part.kind)):
            question.files.append(_read(part, question.pictures))
    return question


def check_pixels(count: int) -> None:
    if count > MOST_PIXELS:
        raise RequestError(f"takes the comparison past {MOST_PIXELS // 10**6} megapixels. Send less, or smaller.")


def _read(part: MediaPart, pictures: list[Image.Image]) -> bytes:
    """An image also joins `pictures`."""
    if part.min_pixels or part.max_pixels:
        raise RequestError("has pixel limits of its own. A comparison takes one pair for all that it is shown.")
    source = part.source
    if isinstance(source, Page):
        source, _ = reader_of(source, unlimited()).read()
    elif not isinstance(source, Image.Image):
        source = source.read() if isinstance(source, MediaFile) else read_source(source, Access(), part.kind)
    if part.kind == "image":
        image = open_image(source)
        check_pixels(sum(one.width * one.height for one in (*pictures, image)))
        pictures.append(upright_rgb(image)[0])
    if isinstance(source, bytes):
        return source
    pictures[-1].save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
