"""Control tokens give a prompt its structure. This finds them, and keeps a user's text from becoming one."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

from ...errors import RequestError
from .chat_format import SLOT
from .messages import MediaPart, Turn

T = TypeVar("T")

_FIRST_SURROGATE = 0xD800
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_REASONING_TAGS = {"<think>", "</think>"}  # a template may write these around a reply, but so does the model


def turn_marks(write: Callable[[list[Turn]], str], added: Collection[str], special: Collection[str]) -> set[str]:
    """The tokens that `write` puts around turns and images, found by writing a few conversations."""
    pattern = any_of({*special, *filter(_TAG.fullmatch, added)})

    def written(*turns: Turn) -> set[str] | None:
        try:
            return set(pattern.findall(write(list(turns))))
        except RequestError:
            return None

    system, user, assistant, tool = (Turn(role, ["?"], True) for role in ("system", "user", "assistant", "tool"))
    showing = Turn("user", [MediaPart("image", b""), "?"])
    # With a system turn if the template takes one, since its default system prompt may mention other tokens.
    for opening in ([system, showing], [system, user], [showing], [user]):
        if (marks := written(*opening)) is not None:
            # Around replies and tools, a tag that is not marked as special is one that models and clients write too.
            for last in (user, tool):
                marks |= (written(*opening, assistant, last) or set()).intersection(special)
            return marks - _REASONING_TAGS
    return set()


class ControlGuard:
    """While a prompt is written, the first character of a typed control token is escaped as a lone surrogate."""

    def __init__(self, controls: Collection[str], template: str) -> None:
        self.pattern, self._structure = any_of(controls), any_of([*controls, SLOT])
        openers = sorted({token[0] for token in controls})
        self._escapes = {opener: chr(_FIRST_SURROGATE + index) for index, opener in enumerate(openers)}
        self._unescapes = {ord(escape): opener for opener, escape in self._escapes.items()}
        named = {tag for tag in _TAG.findall(template) if not any(tag in token or token in tag for token in controls)}
        self._typed_control = re.compile(f"(?={self.pattern.pattern}).", re.DOTALL)
        self._any_opener = re.compile(f"(?!{any_of(named).pattern}){any_of(openers).pattern}")

    def write(self, write: Callable[[T], str], given: T) -> str:
        """What `write` makes of `given`, with no control token that came from a string inside `given`.

        A template should see those strings as they are, but it may join two pieces into a control token, or cut
        something out of the middle of one. So it also runs with every opening character escaped, but for the tags that
        it looks for itself. If that changes the control tokens in the result, the safer text is the one returned.
        """
        faithful, safe = self._escaped(given, self._typed_control), self._escaped(given, self._any_opener)
        text = write(faithful)
        if safe == faithful:
            return text
        safe_text = write(safe)
        return text if self._structure.findall(text) == self._structure.findall(safe_text) else safe_text

    def escape(self, text: str) -> str:
        return self._escaped(text, self._typed_control)

    def unescape(self, text: str) -> str:
        return text.translate(self._unescapes)

    def _escaped(self, value: Any, pattern: re.Pattern[str]) -> Any:
        return map_strings(lambda text: pattern.sub(lambda opener: self._escapes[opener[0]], _valid(text)), value)


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """A copy of turns or of JSON data, with every string in it changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, (list, tuple)):
        return [map_strings(change, inner) for inner in value]
    if isinstance(value, Turn):
        return Turn(*[map_strings(change, inner) for inner in vars(value).values()])
    if isinstance(value, Mapping):
        return {map_strings(change, key): map_strings(change, inner) for key, inner in value.items()}
    return value


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Its one group is the token, so that `split` gives text and tokens in turn."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError("The text is not valid Unicode: it holds half of a surrogate pair.", "messages") from error
    return text
