"""The questions that an empty chat offers."""

import base64
import functools
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from vergence import Engine

from .attachments import encoded, fitted

_FOLDER = Path(__file__).parents[3] / "assets" / "examples"  # a wheel has none


class Example(NamedTuple):
    text: str
    picture: Path | None = None


_WITH_PICTURES = [
    Example("Describe this image.", _FOLDER / "cat.png"),
    Example("What is the total on this receipt?", _FOLDER / "receipt.png"),
    Example("What is about to happen?", _FOLDER / "rocket.jpg"),
]
_IN_WORDS = [Example("The three primary colours are"), Example("A telescope works by")]


def examples_for(engine: Engine) -> list[Example]:
    return _WITH_PICTURES if engine.family.vision and _FOLDER.is_dir() else _IN_WORDS


def cards(engine: Engine) -> list[dict[str, Any]]:
    return [{"text": text, **({"icon": {"url": _icon(path)}} if path else {})} for text, path in examples_for(engine)]


@functools.cache
def _icon(path: Path) -> str:
    with Image.open(path) as picture:
        content = encoded(picture.convert("RGB").resize(fitted(picture.size, 320)))
    return f"data:image/jpeg;base64,{base64.b64encode(content).decode()}"
