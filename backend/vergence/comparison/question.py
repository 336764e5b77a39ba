"""Reads a question once for both sides, and lists what the sides would do differently if left to their defaults."""

import base64
import io
from typing import Any

from PIL import Image

from ..errors import RequestError
from ..media.images import open_image, upright_rgb
from ..media.sources import Access, read_source
from ..prompt import about
from ..text.messages import media_of, parse_messages
from .reference_side import Question, ReferenceRun
from .report import Inputs

USUAL_TOKENS, MOST_TOKENS = 64, 512
MOST_PIXELS = 256_000_000  # all of a question's pictures are held decoded
# Keys of a generation config that both sides read alike, or that change no token.
_SHARED_KEYS = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "do_sample", "temperature", "top_k", "top_p", "use_cache"),
    *("repetition_penalty", "max_new_tokens", "transformers_version", "output_attentions", "output_hidden_states"),
}


def reply_length(max_tokens: int | None) -> int:
    if max_tokens is not None and (type(max_tokens) is not int or not 1 <= max_tokens <= MOST_TOKENS):
        raise RequestError(f"A comparison takes 1 to {MOST_TOKENS} new tokens, not {max_tokens!r}.", "max_tokens")
    return max_tokens or USUAL_TOKENS


def read_question(messages: Any, sees: bool, max_tokens: int | None, penalty: float, stop_ids: list[int]) -> Question:
    question = Question(
        parse_messages(messages, ("image",) * sees), [], [], reply_length(max_tokens), penalty, stop_ids
    )
    pixels = 0
    for number, part in enumerate(media_of(question.turns), 1):
        with about("image", number):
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


def differing_defaults(reference: ReferenceRun, question: Question) -> list[str]:
    own, (default_resize, resize), lines = reference.facts["generation_config"], reference.facts["resize"], []
    if question.pictures:
        if default_resize != resize:
            lines.append(
                f"Resize: transformers uses {default_resize} by default, and Vergence Pillow. Here both used Pillow."
            )
        lines.append(
            "Files: transformers' loader drops transparency and clips 16-bit levels. Here both got our picture."
        )
    for key, value in own.items():
        if key not in _SHARED_KEYS and not key.startswith("_"):
            lines.append(
                f"{key} = {value}: transformers takes it from the checkpoint; Vergence does not. Here neither did."
            )
    if own.get("do_sample"):
        lines.append("Sampling: the checkpoint samples, and the two sides draw different noise. Here both were greedy.")
    if question.repetition_penalty != 1:
        lines.append(
            f"repetition_penalty = {question.repetition_penalty:g}: some engines spare the prompt. "
            "Here it was applied to the prompt and the reply."
        )
    ends = own.get("eos_token_id")
    if extra := sorted(set(question.stop_ids) - set(ends if isinstance(ends, list) else [ends])):
        lines.append(
            f"Stop tokens: transformers would write past {extra}, the template's end of turn. Here it stopped."
        )
    return lines
