"""A conversation as the browser sends it, and as the engine's messages."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from pydantic import BaseModel, Field

from vergence import ContextOverflow, EngineInfo, MediaError, RequestError, limits

from .controls import LABELS
from .files import File, Files
from .findings import Boxes
from .formats import Asked
from .visitors import Visitor

_KINDS = {"image": "a picture", "video": "a video", "audio": "a recording"}


class Answer(BaseModel):
    text: str = ""
    facts: str = ""  # set once the reply has ended
    notices: list[str] = []
    speech: File | None = None
    reasoning: str = ""
    is_json: bool = False
    confidence: dict[str, float] | None = None  # of JSON that was finished
    doubts: list[tuple[int, int, float]] = []  # where each doubtful token starts and stops in the text; its probability
    boxes: list[Boxes] = []


class Turn(BaseModel):
    text: str = ""
    files: list[File] = []
    reply: Answer = Answer()


class Conversation(Asked):
    turns: list[Turn] = Field(min_length=1, max_length=limits.MESSAGES)
    system: str = ""
    speak: bool = True


class Transcript:
    """A conversation whose last turn is to be answered. An earlier turn goes without a file that cannot be used."""

    def __init__(self, conversation: Conversation, files: Files, visitor: Visitor, info: EngineInfo) -> None:
        self._system, self._files, self._visitor, self._info = conversation.system, files, visitor, info
        *earlier, last = conversation.turns
        if faults := [f"{file.name} {fault}." for file in last.files if (fault := self._fault_of(file))]:
            raise RequestError(" ".join(faults))
        faulty = {file: fault for turn in earlier for file in turn.files if (fault := self._fault_of(file))}
        self.notices = [f"{file.name} {fault}, so the model was not shown it." for file, fault in faulty.items()]
        kept = [turn.model_copy(update={"files": [one for one in turn.files if one not in faulty]}) for turn in earlier]
        self.turns = [*kept, last]

    def _fault_of(self, file: File) -> str:
        if file.kind not in self._info.model.takes:
            return f"is {_KINDS[file.kind]}, which this model does not take"
        return "" if self._files.has(self._visitor, file) else "is no longer on the server"

    def files(self, first: int = 0) -> list[File]:
        return [file for turn in self.turns[first:] for file in turn.files]

    def messages(self, first: int = 0) -> list[dict[str, Any]]:
        """From turn `first` on, and without the last reply."""
        return messages_of(self.turns[first:], self._system, partial(self._files.part, self._visitor))[:-1]

    @contextmanager
    def in_page_terms(self, first: int = 0) -> Iterator[None]:
        """Has the engine's refusals of `messages(first)` name the visitor's files and the page's controls."""
        try:
            yield
        except MediaError as error:
            raise RequestError(f"{self.files(first)[error.index].name} {error.phrase}") from error
        except ContextOverflow as error:
            remedy = "Shorten the text."
            if error.image_tokens + error.video_tokens > error.text_tokens:
                has_documents = any(file.page_count for file in self.files(first))
                remedy = (
                    f"Lower “{LABELS['most_tokens']}”, or {'use fewer pages' if has_documents else 'remove a file'}."
                )
            elif error.audio_tokens > error.text_tokens:
                remedy = "Send a shorter recording."
            raise RequestError(f"{error.cause} {remedy}") from error


def messages_of(turns: list[Turn], system: str, part: Callable[[File], Any]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system.strip() else []
    for turn in turns:
        words = [{"type": "text", "text": turn.text}] if turn.text else []
        messages.append({"role": "user", "content": [*map(part, turn.files), *words]})
        thinking = {"reasoning_content": turn.reply.reasoning} if turn.reply.reasoning else {}
        messages.append({"role": "assistant", "content": turn.reply.text} | thinking)
    return messages
