"""Checks OpenAI-style messages and turns them into typed turns."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from .. import limits
from ..errors import RequestError
from ..media.sources import ImageSource

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_OTHER_MEDIA = {"input_audio": "audio", "audio": "audio", "audio_url": "audio", "video_url": "video", "video": "video"}
_PIXEL_KEYS = ("min_pixels", "max_pixels")
_LOW_DETAIL = 512 * 512


@dataclass(frozen=True)
class ImagePart:
    source: ImageSource
    min_pixels: int | None = None
    max_pixels: int | None = None


@dataclass(frozen=True)
class Turn:
    role: str
    parts: list[str | ImagePart]


def parse_messages(messages: Any, takes_images: bool) -> list[Turn]:
    """A bare string is one user message."""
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
        turns.append(Turn(role, [_part(p, f"{where}.content[{n}]", takes_images) for n, p in enumerate(content)]))
    if (images := len(images_of(turns))) > limits.IMAGES:
        raise RequestError(f"There are {images} images; the limit for one request is {limits.IMAGES}.", "messages")
    return turns


def images_of(turns: list[Turn]) -> list[ImagePart]:
    return [part for turn in turns for part in turn.parts if isinstance(part, ImagePart)]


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


def _part(part: Any, where: str, takes_images: bool) -> str | ImagePart:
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
    if kind in ("image_url", "image") and takes_images:
        return _image(part, where)
    takes = "text and images" if takes_images else "text only"
    if kind in ("image_url", "image", *_OTHER_MEDIA):
        raise RequestError(f"This model takes {takes}, not {_OTHER_MEDIA.get(kind, 'images')}.", where)
    raise RequestError(f"{where} has the unknown type {kind!r:.60}. This model takes {takes}.", f"{where}.type")


def _image(part: Mapping[str, Any], where: str) -> ImagePart:
    """OpenAI's `image_url`, or transformers' `image` with its `image`, `url` or `path`."""
    keys = ("image_url",) if part["type"] == "image_url" else ("image", "url", "path")
    _only(part, ("type", *keys, *_PIXEL_KEYS), where)
    given = [part[key] for key in keys if part.get(key) is not None]
    inner = given[0] if given and isinstance(given[0], Mapping) else {"url": given[0] if given else None}
    _only(inner, ("url", "detail", *_PIXEL_KEYS), f"{where}.{keys[0]}")
    source = inner.get("url")
    if len(given) != 1 or not isinstance(source, str | bytes | os.PathLike | Image.Image):
        raise RequestError(f"{where} must hold exactly one image, as {keys[0]}.", where)
    if inner.get("detail") not in (None, "auto", "low", "high"):
        raise RequestError(f"{where}: detail must be auto, low or high.", f"{where}.{keys[0]}.detail")
    least, most = (pixel_count(part.get(key) if inner.get(key) is None else inner[key], key) for key in _PIXEL_KEYS)
    return ImagePart(source, least, most or (_LOW_DETAIL if inner.get("detail") == "low" else None))


def _only(given: Mapping[str, Any], known: tuple[str, ...], where: str) -> None:
    """Empty fields pass, since clients send a reply back with `"tool_calls": null` and the like."""
    for key, value in given.items():
        if key not in known and value is not None and not (isinstance(value, list) and not value):
            raise RequestError(f"{where}.{key!s:.60} is not supported.", f"{where}.{key!s:.60}")
