"""How a family writes a conversation as one text."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any

from ...errors import RequestError
from ...parsing.boxes import Grounding
from .messages import MediaPart, Turn, media_of

# Lone surrogates, which no valid text can contain.
SLOT = "\udfff"  # an image, a video or a recording goes here
VIEW = "\udffe"  # the rows of one view, or of one recording, go here
BREAK = "\udffd"  # no token reaches across this
CUT = "\udffc"  # the reply continues a message from here

Template = Callable[[list[dict[str, Any]]], str]  # the checkpoint's chat template


class ChatFormat:
    """The default hands the messages to the checkpoint's chat template."""

    own_format = False  # whether `write` does without that template
    through_processor = False  # whether transformers would use a processor, not the tokenizer alone
    tokenizer_class = "AutoTokenizer"  # one of transformers', or "SentencePiece" for a bare tokenizer.model
    needed: tuple[str, ...] = ()  # control tokens that prompts are made of
    reserved: tuple[str, ...] = ()  # further control tokens, which the vocabulary may lack
    stop_tokens: tuple[str, ...] = ()  # besides those of the generation config
    hidden: Mapping[str, str] = MappingProxyType({})  # ordinary tokens that readers do not see, each with any notice
    text_marks: tuple[str, ...] = ()  # no tokens, but the family's own code obeys them where a user types them
    config_ids: Mapping[str, str] = MappingProxyType({})  # keys of config.json, and the token whose id each holds
    penalises_prompt = True  # as transformers does; code that generates from embeddings never sees the prompt
    generation_prompt = ""  # with which `write` ends, if it has its own format
    grounding: Grounding | None = None
    adds_bos = True  # if false, the processor adds none even though its tokenizer would
    anchor = ""  # stands in for a VIEW while the text beside it is tokenised, for a vocabulary that minds

    def write(self, turns: list[Turn], template: Template) -> str:
        """Holds a SLOT for each image, video and recording, in their order."""
        return template([message(turn) for turn in turns])


class PlaceholderFormat(ChatFormat):
    """For templates that write the token `image` for an image part and, if they know video, the text `video`."""

    through_processor = True

    def __init__(
        self,
        image: str,
        video: str = "",
        needed: tuple[str, ...] = (),
        reserved: tuple[str, ...] = (),
        grounding: Grounding | None = None,
        **config_ids: str,
    ) -> None:
        self._image, self._video, self.grounding = image, video, grounding
        self.needed, self.reserved = (image, *needed), reserved
        self.config_ids = {"image_token_id": image, **config_ids}

    def write(self, turns: list[Turn], template: Template) -> str:
        if self._video and (videos := sum(part.kind == "video" for part in media_of(turns))):
            with suppress(RequestError):
                text = template([message(turn, typed=("image", "video")) for turn in turns])
                if text.count(self._video) == videos:
                    return text.replace(self._video, SLOT).replace(self._image, SLOT)
        return super().write(turns, template).replace(self._image, SLOT)


def message(turn: Turn, typed: tuple[str, ...] = ("image",)) -> dict[str, Any]:
    """A turn as templates take it. Media of a kind that is not `typed` go as text that holds their SLOT."""

    def part(given: str | MediaPart) -> dict[str, str]:
        if isinstance(given, MediaPart) and given.kind in typed:
            return {"type": given.kind, given.kind: given.kind}  # some templates look for the key, not the type
        return {"type": "text", "text": given if isinstance(given, str) else SLOT}

    calls = [
        {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}
        for call in turn.calls
    ]
    content = words(turn) if turn.is_string else list(map(part, turn.parts))
    return {"role": turn.role, "content": content, **turn.extras, **({"tool_calls": calls} if calls else {})}


def words(turn: Turn, between: str = "") -> str:
    return between.join(part if isinstance(part, str) else SLOT for part in turn.parts)


def with_media_on_lines(turn: Turn) -> str:
    """A line ends after each image or video, unless nothing follows or the user has ended it."""
    text = ""
    for part, following in zip(turn.parts, [*turn.parts[1:], "\n"], strict=True):
        ended = isinstance(following, str) and following.startswith("\n")
        text += part if isinstance(part, str) else SLOT if ended or part.kind == "audio" else f"{SLOT}\n"
    return text
