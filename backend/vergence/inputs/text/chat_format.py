"""How a family writes a conversation as one text."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from .messages import Turn

# Lone surrogates, which no valid text can contain.
SLOT = "\udfff"  # an image, a video or a recording goes here
VIEW = "\udffe"  # the rows of one view, or of one recording, go here

Template = Callable[[list[dict[str, Any]]], str]  # the checkpoint's chat template


class ChatFormat:
    """The default hands each turn's words to the checkpoint's chat template."""

    own_format = False  # whether `write` does without that template
    tokenizer_class = "AutoTokenizer"  # one of transformers', or "SentencePiece" for a bare tokenizer.model
    needed: tuple[str, ...] = ()  # control tokens that prompts are made of
    stop_tokens: tuple[str, ...] = ()  # besides those of the generation config
    visible: tuple[str, ...] = ()  # marked as special, but meant for people: they may type them, and see them
    hidden: Mapping[str, str] = MappingProxyType({})  # ordinary tokens that are not, each with any notice for it
    penalises_prompt = True  # as transformers does; code that generates from embeddings never sees the prompt

    def write(self, turns: list[Turn], template: Template) -> str:
        """Holds a SLOT for each image, video and recording, in their order."""
        return template([{"role": turn.role, "content": words(turn)} for turn in turns])


class TypedParts(ChatFormat):
    """For templates that take a list of parts, and write the first of the `needed` tokens for an image."""

    def __init__(self, *needed: str) -> None:
        self.needed = needed

    def write(self, turns: list[Turn], template: Template) -> str:
        def part(given: Any) -> dict[str, str]:
            if isinstance(given, str) or given.kind != "image":  # not every template knows video
                return {"type": "text", "text": given if isinstance(given, str) else SLOT}
            return {"type": "image"}

        text = template([{"role": turn.role, "content": list(map(part, turn.parts))} for turn in turns])
        return text.replace(self.needed[0], SLOT) if self.needed else text


def words(turn: Turn, between: str = "") -> str:
    return between.join(part if isinstance(part, str) else SLOT for part in turn.parts)


def with_media_on_lines(turn: Turn) -> str:
    """A line ends after each image or video, unless nothing follows or the user has ended it."""
    text = ""
    for part, following in zip(turn.parts, [*turn.parts[1:], "\n"], strict=True):
        ended = isinstance(following, str) and following.startswith("\n")
        text += part if isinstance(part, str) else SLOT if ended or part.kind == "audio" else f"{SLOT}\n"
    return text
