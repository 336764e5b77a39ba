"""Checks OpenAI-style messages and turns them into typed turns."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from ... import limits
from ...errors import RequestError
from .fields import FieldChecker, json_text, pixel_count, text_field

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_PLURALS = {"image": "images", "video": "video", "audio": "audio"}
_KINDS = {name: kind for kind in _PLURALS for name in (kind, f"{kind}_url")} | {"input_audio": "audio", "file": "image"}
_PIXEL_KEYS = ("min_pixels", "max_pixels")
_LOW_DETAIL = 512 * 512
_ROLE_KEYS = {
    "assistant": ("tool_calls", "reasoning_content", "reasoning", "refusal", "annotations", "parsed"),
    "tool": ("tool_call_id",),
}


@dataclass(frozen=True)
class MediaPart:
    kind: str  # "image", "video" or "audio"
    source: Any  # an `ImageSource` as it was given; once a picture is opened, a `PictureSource`
    min_pixels: int | None = None
    max_pixels: int | None = None
    pages: Any = None  # of a document, as they were given
    place: int = 0  # among the request's media parts, from 0. A document's pages share theirs


@dataclass(frozen=True)
class Turn:
    role: str
    parts: list[str | MediaPart]
    is_string: bool = False  # the content is one string, not a list: templates tell the two apart
    calls: list[dict[str, Any]] = field(default_factory=list)  # each has an `id`, a `name` and `arguments`
    extras: dict[str, str] = field(default_factory=dict)  # `name`, `tool_call_id` and `reasoning_content`

    @property
    def characters(self) -> int:
        texts = [*self.parts, *self.extras.values(), *(value for call in self.calls for value in call.values())]
        return sum(len(text) for text in texts if isinstance(text, str))


def parse_messages(messages: Any, takes: tuple[str, ...], checker: FieldChecker | None = None) -> list[Turn]:
    """`takes` are the model's kinds of media. A bare string is one user message."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message.", "messages")
    if len(messages) > limits.MESSAGES:
        raise RequestError(f"There are {len(messages)} messages; the limit is {limits.MESSAGES}.", "messages")
    reader = _MessageReader(takes, checker := checker or FieldChecker())
    turns = [reader.turn(message, f"messages[{index}]") for index, message in enumerate(messages)]
    checker.refuse_unsupported()
    counts = Counter(part.kind for part in media_of(turns))
    for kind, name, most in (
        ("image", "images", limits.IMAGES),
        ("video", "videos", limits.VIDEOS),
        ("audio", "recordings", limits.SOUNDS),
    ):
        if counts[kind] > most:
            raise RequestError(f"There are {counts[kind]} {name}; the limit for one request is {most}.", "messages")
    return turns


def media_of(turns: list[Turn]) -> list[MediaPart]:
    return [part for turn in turns for part in turn.parts if isinstance(part, MediaPart)]


class _MessageReader:
    def __init__(self, takes: tuple[str, ...], checker: FieldChecker) -> None:
        self._takes, self._only, self._parts = takes, checker.only, 0

    def turn(self, message: Any, where: str) -> Turn:
        if not isinstance(message, Mapping):
            raise RequestError(f"{where} must be an object with a role and a content.", where)
        if not isinstance(given := message.get("role"), str) or (role := _ROLES.get(given)) is None:
            raise RequestError(
                f"{where}.role must be system, user, assistant or tool, not {given!r:.60}.", f"{where}.role"
            )
        self._only(message, ("role", "content", "name", *_ROLE_KEYS.get(role, ())), where)
        content, calls = message.get("content"), (role == "assistant" and message.get("tool_calls")) or []
        if content is None and role in ("assistant", "tool"):
            content = text_field(message, "refusal", where) or ""
        if not isinstance(content, str | list | tuple):
            raise RequestError(f"{where}.content must be a string or a list of parts.", f"{where}.content")
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{where}.tool_calls must be a list.", f"{where}.tool_calls")
        parts = [content] if isinstance(content, str) else content or [""]
        self._parts += len(parts) + len(calls)
        if self._parts > limits.PARTS:
            raise RequestError(f"The messages have more content parts than the limit of {limits.PARTS}.", "messages")
        extras = {key: text_field(message, key, where) for key in ("name", "tool_call_id", "reasoning_content")}
        extras["reasoning_content"] = extras["reasoning_content"] or text_field(message, "reasoning", where)
        turn = Turn(
            role,
            [self._part(part, f"{where}.content[{number}]") for number, part in enumerate(parts)],
            isinstance(content, str) or bool(calls and not content),
            [self._call(call, f"{where}.tool_calls[{number}]") for number, call in enumerate(calls)],
            {key: value for key, value in extras.items() if value},
        )
        if role != "user" and any(part.kind != "image" for part in media_of([turn])):
            raise RequestError(f"{where}: only a user's message can hold video or audio.", where)
        return turn

    def _call(self, call: Any, where: str) -> dict[str, Any]:
        """Its arguments stay text until the conversation's size has been checked."""
        function = call.get("function") if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not (name := text_field(function, "name", f"{where}.function")):
            raise RequestError(f"{where} must hold a function with a name.", where)
        self._only(call, ("id", "type", "function", "index"), where)
        self._only(function, ("name", "arguments", "parsed_arguments"), f"{where}.function")
        arguments = function.get("arguments") or {}
        text = arguments if isinstance(arguments, str) else json_text(arguments, f"{where}.function.arguments")
        return {"id": text_field(call, "id", where) or "", "name": name, "arguments": text}

    def _part(self, part: Any, where: str) -> str | MediaPart:
        if isinstance(part, str):
            return part
        if isinstance(part, Image.Image | os.PathLike | bytes):
            part = {"type": "image", "image": part}
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind in ("text", "refusal"):
            self._only(part, ("type", kind, "annotations"), where)
            if not isinstance(part.get(kind), str):
                raise RequestError(f"{where}.{kind} must be a string.", f"{where}.{kind}")
            return part[kind]
        media = _KINDS.get(kind) if isinstance(kind, str) else None
        if media in self._takes:
            if kind == "input_audio":
                return self._recording(part, where)
            return self._media(self._file_as_image(part, where) if kind == "file" else part, str(media), where)
        *some, last = ["text", *(_PLURALS[kind] for kind in self._takes)]
        taken = f"{', '.join(some)} and {last}" if some else "text only"
        if media:
            raise RequestError(
                f"This model takes {taken}, not {'files' if kind == 'file' else _PLURALS[media]}.", where
            )
        raise RequestError(f"{where} has the unknown type {kind!r:.60}. This model takes {taken}.", f"{where}.type")

    def _media(self, part: Mapping[str, Any], kind: str, where: str) -> MediaPart:
        """OpenAI's `image_url`, or transformers' `image` with its `image`, `url` or `path`; the like for the others."""
        keys = (kind, "url", "path") if part["type"] == kind else (part["type"],)
        pixel_keys = _PIXEL_KEYS if kind != "audio" else ()
        self._only(part, ("type", *keys, *pixel_keys, *["pages"] * (kind == "image")), where)
        given = [part[key] for key in keys if part.get(key) is not None]
        inner = given[0] if given and isinstance(given[0], Mapping) else {"url": given[0] if given else None}
        self._only(inner, ("url", "format", *(("detail", *pixel_keys) if pixel_keys else ())), f"{where}.{keys[0]}")
        source = inner.get("url")
        is_source = isinstance(source, str | bytes | os.PathLike) or (
            kind == "image" and isinstance(source, Image.Image)
        )
        if len(given) != 1 or source is None or not is_source:
            raise RequestError(f"{where} must hold exactly one {kind}, as {keys[0]}.", where)
        if inner.get("detail") not in (None, "auto", "low", "high", "original"):
            raise RequestError(f"{where}: detail must be auto, low, high or original.", f"{where}.{keys[0]}.detail")
        least, most = (pixel_count(part.get(key) if inner.get(key) is None else inner[key], key) for key in _PIXEL_KEYS)
        most = most or (_LOW_DETAIL if inner.get("detail") == "low" else None)
        return MediaPart(kind, source, least, most, part.get("pages"))

    def _file_as_image(self, part: Mapping[str, Any], where: str) -> dict[str, Any]:
        """A document is told by its content, so it may stand wherever a picture does."""
        file, rest = part.get("file"), {key: value for key, value in part.items() if key != "file"}
        if not isinstance(file, Mapping):
            if not isinstance(file, str | bytes | os.PathLike):
                raise RequestError(f"{where}.file must be an object with file_data, or a path.", f"{where}.file")
            return rest | {"type": "image", "image": file}
        if file.get("file_id") is not None:
            raise RequestError(f"{where}.file.file_id is not supported: no files are stored. Send file_data.", where)
        if not isinstance(data := file.get("file_data"), str):
            raise RequestError(f"{where}.file.file_data must be a data URL, or a string of base64.", f"{where}.file")
        self._only(file, ("file_data", "filename", "format", "pages"), f"{where}.file")
        return rest | {"type": "image", "image": _data_url(data), "pages": file.get("pages", part.get("pages"))}

    def _recording(self, part: Mapping[str, Any], where: str) -> MediaPart:
        """OpenAI's `input_audio`. Its `format` is not needed, since files are read by their content."""
        self._only(part, ("type", "input_audio"), where)
        inner, where = part.get("input_audio"), f"{where}.input_audio"
        if not isinstance(inner, Mapping) or not isinstance(data := inner.get("data"), str):
            raise RequestError(f"{where}.data must be a string of base64.", where)
        self._only(inner, ("data", "format"), where)
        return MediaPart("audio", _data_url(data))


def _data_url(data: str) -> str:
    return data if data.startswith("data:") else f"data:;base64,{data}"
