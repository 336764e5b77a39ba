"""The things that a job reads, and what it asks about each. An item is small: its content stays on disk."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import RequestError
from ..inputs.files import media_kind
from ..inputs.host_memory import unlimited
from ..inputs.media.sources import MediaFile
from .openai_requests import translate

_SHAPE_THE_DRAW = ("top_p", "top_k", "min_p")
_CONSTRAINTS = ("schema", "response_format", "structured_outputs")


@dataclass(frozen=True)
class Task:
    """What is asked of every item."""

    prompt: str | None
    system: str | None
    settings: Mapping[str, Any]  # keywords of `Engine.chat`
    reread_below: float | None

    def messages(self, *parts: Mapping[str, Any]) -> list[dict[str, Any]]:
        opening = [{"role": "system", "content": self.system}] if self.system else []
        return [*opening, {"role": "user", "content": [*parts, {"type": "text", "text": self.prompt or ""}]}]


class Question(NamedTuple):
    messages: Any
    settings: dict[str, Any]
    model: str | None = None  # that a request names


@dataclass(frozen=True, slots=True)
class FileItem:
    """A picture, one page of a document, a video or a recording."""

    id: str
    path: str
    page: int | None = None
    is_picture: bool = True

    def stamp(self) -> str:
        """Changes when the content does."""
        return _file_digest(self.path)

    def question(self, task: Task) -> Question:
        kind = "image" if self.is_picture else media_kind(Path(self.path))
        part = {"type": kind, kind: Path(self.path)} | ({"pages": self.page} if self.page else {})
        return Question(task.messages(part), _greedy_unless_asked(task.settings))


@dataclass(frozen=True, slots=True)
class RequestItem:
    """A line of a file of OpenAI's batch requests."""

    id: str
    path: str
    offset: int
    digest: str
    page = None

    def stamp(self) -> str:
        return self.digest

    def question(self, task: Task) -> Question:
        """The job's settings serve where the request gives none."""
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            line = file.readline()
        if line_digest(line) != self.digest:
            raise RequestError(f"{self.path} changed while the job ran.")
        messages, own, model = translate(json.loads(line))
        overruled = _CONSTRAINTS if own.keys() & _CONSTRAINTS else ()
        defaults = {name: value for name, value in task.settings.items() if name not in overruled}
        return Question(messages, _greedy_unless_asked(defaults | own), model)


@dataclass(frozen=True, slots=True)
class FaultyItem:
    """Something that listing already found unreadable."""

    id: str
    path: str
    error: str
    page = None

    def stamp(self) -> str:
        return _file_digest(self.path)

    def question(self, task: Task) -> Question:
        raise RequestError(self.error)


Item = FileItem | RequestItem | FaultyItem


def page_id(document: str, page: int) -> str:
    return f"{document}#page={page}"


def split_id(item_id: str) -> tuple[str, int | None]:
    """The document's id, and the page if it names one."""
    document, mark, page = item_id.rpartition("#page=")
    return (document, int(page)) if mark and page.isdecimal() else (item_id, None)


def line_digest(line: bytes) -> str:
    return hashlib.sha256(line.strip()).hexdigest()


def _file_digest(path: str) -> str:
    with suppress(OSError, RequestError):
        if Path(path).is_file():
            return MediaFile(Path(path)).digest(unlimited()).hex()
    return ""


def _greedy_unless_asked(settings: Mapping[str, Any]) -> dict[str, Any]:
    return ({} if settings.keys() & _SHAPE_THE_DRAW else {"temperature": 0}) | dict(settings)
