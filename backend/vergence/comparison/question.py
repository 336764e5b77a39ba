"""Reads a question once for both sides."""

import base64
import io
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from ..errors import RequestError
from ..media.images import open_image, upright_rgb
from ..media.sources import Access, read_source
from ..prompt import about_image
from ..text.messages import Turn, images_of, parse_messages
from ..text.tokenizer import Tokenizer
from .report import Inputs

USUAL_TOKENS, MOST_TOKENS = 64, 512
MOST_PIXELS = 256_000_000  # all of a question's pictures are held decoded


@dataclass
class Question:
    """What both sides are given."""

    turns: list[Turn]
    files: list[bytes]  # the images as they came, or as PNG
    pictures: list[Image.Image]
    max_tokens: int
    repetition_penalty: float
    stop_ids: list[int]
    image_settings: dict[str, object] = field(default_factory=dict)
    view_sizes: list[tuple[int, int]] = field(default_factory=list)
    most_pixels: int | None = None  # that the limits allow for all the views
    penalises_prompt: bool = True
    typed_control: bool = False  # whether the text holds what transformers takes for a control token

    def messages(self) -> list[dict[str, Any]]:
        files = iter(self.files)
        return [
            {"role": turn.role, "content": [part if isinstance(part, str) else next(files) for part in turn.parts]}
            for turn in self.turns
        ]

    def penalised_ids(self, prompt: list[int], reply: list[int]) -> list[int]:
        return prompt + reply if self.penalises_prompt else reply

    def template_turns(self) -> list[dict[str, Any]]:
        def part(given: object) -> dict[str, str]:
            return {"type": "text", "text": given} if isinstance(given, str) else {"type": "image"}

        return [{"role": turn.role, "content": list(map(part, turn.parts))} for turn in self.turns]


def reply_length(max_tokens: int | None) -> int:
    if max_tokens is not None and (type(max_tokens) is not int or not 1 <= max_tokens <= MOST_TOKENS):
        raise RequestError(f"A comparison takes 1 to {MOST_TOKENS} new tokens, not {max_tokens!r}.", "max_tokens")
    return max_tokens or USUAL_TOKENS


def read_question(messages: Any, sees: bool, max_tokens: int | None, penalty: float, tokenizer: Tokenizer) -> Question:
    turns = parse_messages(messages, sees)
    question = Question(turns, [], [], reply_length(max_tokens), penalty, sorted(tokenizer.stop_ids))
    question.typed_control = any(isinstance(p, str) and tokenizer.has_control(p) for turn in turns for p in turn.parts)
    pixels = 0
    for number, part in enumerate(images_of(question.turns), 1):
        with about_image(number):
            if part.min_pixels or part.max_pixels:
                raise RequestError("has pixel limits of its own. A comparison takes one pair for all its images.")
            source = part.source if isinstance(part.source, Image.Image) else read_source(part.source, Access())
            image = open_image(source)
            if (pixels := pixels + image.width * image.height) > MOST_PIXELS:
                raise RequestError(f"takes the comparison past {MOST_PIXELS // 10**6} megapixels.")
            question.pictures.append(upright_rgb(image)[0])
        if isinstance(source, Image.Image):
            question.pictures[-1].save(file := io.BytesIO(), "PNG", compress_level=1)
            source = file.getvalue()
        question.files.append(source)
    return question


def inputs_of(question: Question) -> Inputs:
    turns = [
        {"role": turn.role, "text": "".join(part if isinstance(part, str) else "[image]" for part in turn.parts)}
        for turn in question.turns
    ]
    images = [base64.b64encode(file).decode() for file in question.files]
    return Inputs(turns, question.max_tokens, question.repetition_penalty, images)
