"""Checks OpenAI-style messages and turns them into typed turns."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from ... import limits
from ...errors import RequestError
from ..media.sources import ImageSource

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_PLURALS = {"image": "images", "video": "video", "audio": "audio"}
_KINDS = {name: kind for kind in _PLURALS for name in (kind, f"{kind}_url")} | {"input_audio": "audio"}
_PIXEL_KEYS = ("min_pixels", "max_pixels")
_LOW_DETAIL = 512 * 512


@dataclass(frozen=True)
class MediaPart:
    kind: str  # "image", "video" or "audio"
    source: ImageSource
    min_pixels: int | None = None
    max_pixels: int | None = None


@dataclass(frozen=True)
class Turn:
    role: str
    parts: list[str | MediaPart]
    is_string: bool = False  # the content is one string, not a list: templates tell the two apart


def parse_messages(messages: Any, takes: tuple[str, ...]) -> list[Turn]:
    """`takes` are the model's kinds of media. A bare string is one user message."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message.", "messages")
    if len(messages) > limits.MESSAGES:
        raise RequestError(f"There are {len(messages)} messages; the limit is {limits.MESSAGES}.", "messages")
    turns, parts = [], 0
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        role, content = _role_and_content(message, where)
        if (parts := parts + len(content)) > limits.PARTS:
            raise RequestError(f"The messages have more content parts than the limit of {limits.PARTS}.", "messages")
        parsed = [_part(part, f"{where}.content[{number}]", takes) for number, part in enumerate(content)]
        turns.append(Turn(role, parsed, isinstance(message["content"], str)))
        if role != "user" and any(part.kind != "image" for part in media_of(turns[-1:])):
            raise RequestError(f"{where}: only a user's message can hold video or audio.", where)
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


def pixel_count(value: Any, name: str) -> int | None:
    if value is not None and (type(value) is not int or value < 1):
        raise RequestError(f"{name} must be a whole number of at least 1, not {value!r:.60}.", name)
    return value


def _role_and_content(message: Any, where: str) -> tuple[str, list[Any]]:
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} must be an object with a role and a content.", where)
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(f"{where}.role must be system, user or assistant, not {role!r:.60}.", f"{where}.role")
    _only(message, ("role", "content"), where)
    if not isinstance(content, str | list | tuple):
        raise RequestError(f"{where}.content must be a string or a list of parts.", f"{where}.content")
    return _ROLES[role], [content] if isinstance(content, str) else list(content) or [""]


def _part(part: Any, where: str, takes: tuple[str, ...]) -> str | MediaPart:
    if isinstance(part, str):
        return part
    if isinstance(part, Image.Image | os.PathLike | bytes):
        part = {"type": "image", "image": part}
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind == "text":
        _only(part, ("type", "text"), where)
        if not isinstance(part.get("text"), str):
            raise RequestError(f"{where}.text must be a string.", f"{where}.text")
        return part["text"]
    media = _KINDS.get(kind) if isinstance(kind, str) else None
    if media in takes:
        return _recording(part, where) if kind == "input_audio" else _media(part, str(media), where)
    *some, last = ["text", *(_PLURALS[kind] for kind in takes)]
    taken = f"{', '.join(some)} and {last}" if some else "text only"
    if media:
        raise RequestError(f"This model takes {taken}, not {_PLURALS[media]}.", where)
    raise RequestError(f"{where} has the unknown type {kind!r:.60}. This model takes {taken}.", f"{where}.type")


def _media(part: Mapping[str, Any], kind: str, where: str) -> MediaPart:
    """OpenAI's `image_url`, or transformers' `image` with its `image`, `url` or `path`; and the like for the others."""
    keys = (kind, "url", "path") if part["type"] == kind else (part["type"],)
    pixel_keys = _PIXEL_KEYS if kind != "audio" else ()
    _only(part, ("type", *keys, *pixel_keys), where)
    given = [part[key] for key in keys if part.get(key) is not None]
    inner = given[0] if given and isinstance(given[0], Mapping) else {"url": given[0] if given else None}
    _only(inner, ("url", "detail", *pixel_keys) if pixel_keys else ("url",), f"{where}.{keys[0]}")
    source = inner.get("url")
    is_source = isinstance(source, str | bytes | os.PathLike) or (kind == "image" and isinstance(source, Image.Image))
    if len(given) != 1 or source is None or not is_source:
        raise RequestError(f"{where} must hold exactly one {kind}, as {keys[0]}.", where)
    if inner.get("detail") not in (None, "auto", "low", "high"):
        raise RequestError(f"{where}: detail must be auto, low or high.", f"{where}.{keys[0]}.detail")
    least, most = (pixel_count(part.get(key) if inner.get(key) is None else inner[key], key) for key in _PIXEL_KEYS)
    return MediaPart(kind, source, least, most or (_LOW_DETAIL if inner.get("detail") == "low" else None))


def _recording(part: Mapping[str, Any], where: str) -> MediaPart:
    """OpenAI's `input_audio`. Its `format` is not needed, since files are read by their content."""
    _only(part, ("type", "input_audio"), where)
    inner, where = part.get("input_audio"), f"{where}.input_audio"
    if not isinstance(inner, Mapping) or not isinstance(data := inner.get("data"), str):
        raise RequestError(f"{where}.data must be a string of base64.", where)
    _only(inner, ("data", "format"), where)
    return MediaPart("audio", data if data.startswith("data:") else f"data:;base64,{data}")


def _only(given: Mapping[str, Any], known: tuple[str, ...], where: str) -> None:
    """Empty fields pass, since clients send a reply back with `"tool_calls": null` and the like."""
    for key, value in given.items():
        if key not in known and value is not None and not (isinstance(value, list) and not value):
            raise RequestError(f"{where}.{key!s:.60} is not supported.", f"{where}.{key!s:.60}")
