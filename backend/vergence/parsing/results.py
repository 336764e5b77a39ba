"""What is found in a reply, beside its text."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text, as in OpenAI's API


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A stretch of the call at `index`. Only its first has the id and the name."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


@dataclass(frozen=True)
class Box:
    label: str
    image: int  # among the request's pictures, from 0
    box: tuple[int, int, int, int]  # left, top, right and bottom, in the pixels of the user's upright file
