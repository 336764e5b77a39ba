"""A prepared prompt: token ids, positions, and the items that the encoders turn into embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..parsing.boxes import BoxReader
from ..parsing.reply_format import ReplyFormat
from .items import Item as Item
from .items import Processed as Processed
from .items import Sound as Sound
from .items import View as View
from .protocol import Plan, Size

TOKEN_BYTES = 80  # of the host's memory: its id as a Python int, in three lists, and its positions


class Span(NamedTuple):
    """The tokens whose embeddings a view or a recording supplies."""

    start: int
    item: Item
    time: int | None = None  # with M-RoPE: a later view of one video, this far along the time axis from the first
    first: int = 0  # where markup lies between an item's tokens, each run is a span: its first row, and how many
    rows: int = 0

    @property
    def stop(self) -> int:
        return self.start + (self.rows or self.item.tokens)


@dataclass(frozen=True)
class MediaInfo:
    """One image, video or recording of a request."""

    kind: str
    number: int  # among those of its kind, from 1
    size: Size | None  # as a viewer shows it; None for a recording
    plan: Plan
    phrases: list[str]  # what was changed on the way, in words that go on from its name
    items: Sequence[Item] = ()  # once it is decoded
    part: int = 0  # the media part that it came from, counted from 0 over all messages
    page: int | None = None  # from 1, if that part is a document

    @property
    def tokens(self) -> int:
        return self.plan.tokens

    @property
    def notices(self) -> list[str]:
        return [f"{self.kind.title()} {self.number} {phrase}" for phrase in self.phrases]


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]  # negative within a span, for a family that has no placeholder token
    positions: np.ndarray  # int32 [axes, tokens]
    spans: list[Span] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    media: list[MediaInfo] = field(default_factory=list)  # in the order of the messages' parts
    reply_format: ReplyFormat | None = None  # None: the reply is all answer, and needs no parser
    box_reader: BoxReader | None = None  # None: there is no picture, or the model writes no boxes
    last_turn: int | None = None  # where the last control token is. In a follow-up, a template may rewrite the rest
    prediction: np.ndarray | None = None  # this and the next are token ids, which serve only as drafts
    text_layers: np.ndarray | None = None  # of its PDF pages, end to end

    @property
    def nbytes(self) -> int:
        """Of the host's memory, while its request is open."""
        drafts = sum(ids.nbytes for ids in (self.prediction, self.text_layers) if ids is not None)
        items = sum(span.item.nbytes for span in self.spans if not span.first)
        return TOKEN_BYTES * len(self.token_ids) + items + drafts

    @property
    def image_tokens(self) -> int:
        return sum(span.stop - span.start for span in self.spans if not isinstance(span.item, Sound))

    @property
    def length(self) -> int:
        """How much of the context it takes. The positions of a long video may run ahead of its tokens."""
        return max(len(self.token_ids), int(self.positions.max()) + 1)
