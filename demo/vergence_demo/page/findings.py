"""Draws what was found in a reply, in Chat and in Batch: its fields with their confidence, and its boxes."""

import json
import math
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, PositiveInt

from vergence import DOUBTFUL

from .files import File
from .markup import escaped

_DEEPEST = 8  # tables within tables
_COLOURS = 6  # in browser/findings.css
_MOST_LABELS = 12  # more would cover the picture, so they show on hover


class Fields:
    """The JSON of a finished reply."""

    def __init__(self, text: str, confidence: Mapping[str, float]) -> None:
        self.value, self._confidence = json.loads(text, parse_int=str, parse_float=str), confidence  # 2.50 stays so

    def table(self) -> str:
        return f'<div class="fields">{self._drawn(self.value, "")}</div>'

    def cell(self, key: str) -> str:
        """Of the object at the top."""
        return self._cell(self.value, key, "")

    def _drawn(self, value: Any, pointer: str) -> str:
        if not (value and isinstance(value, dict | list)) or pointer.count("/") == _DEEPEST:
            return self._leaf(value, pointer)
        if isinstance(value, dict):
            rows = [f'<th scope="row">{escaped(key)}</th>{self._cell(value, key, pointer)}' for key in value]
        elif all(one and isinstance(one, dict) for one in value):
            keys = dict.fromkeys(key for one in value for key in one)
            rows = ["".join(f'<th scope="col">{escaped(key)}</th>' for key in keys)]
            rows += ["".join(self._cell(one, key, f"{pointer}/{at}") for key in keys) for at, one in enumerate(value)]
        else:
            rows = [f"<td>{self._drawn(one, f'{pointer}/{at}')}</td>" for at, one in enumerate(value)]
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"

    def _cell(self, holder: dict[str, Any], key: str, pointer: str) -> str:
        step = key.replace("~", "~0").replace("/", "~1")
        return f"<td>{self._drawn(holder[key], f'{pointer}/{step}') if key in holder else ''}</td>"

    def _leaf(self, value: Any, pointer: str) -> str:
        text = escaped(value) if isinstance(value, str) else f"<code>{escaped(json.dumps(value))}</code>"
        if (confidence := self._confidence.get(pointer)) is None:
            return f'<span dir="auto">{text}</span>'
        doubt = f' <small class="doubtful">{percent(confidence)}</small>' * (confidence < DOUBTFUL)
        return f'<span dir="auto" title="Confidence {percent(confidence)}">{text}</span>{doubt}'


def percent(share: float) -> str:
    """Rounded down, so that what is under a threshold also reads so."""
    return f"{math.floor(round(100 * share, 6))}%"


class Labelled(BaseModel):
    label: str
    box: tuple[int, int, int, int]


class Boxes(BaseModel):
    """Those on one picture, in its upright pixels."""

    file: File
    page: int = 1
    size: tuple[PositiveInt, PositiveInt]
    boxes: list[Labelled]

    def figure(self, url: str) -> str:
        (width, height), labels = self.size, list(dict.fromkeys(one.label for one in self.boxes))
        frames = []
        for one in self.boxes:
            left, top, right, bottom = one.box
            place = f"left:{left / width:.2%};top:{top / height:.2%};"
            place += f"width:{(right - left) / width:.2%};height:{(bottom - top) / height:.2%}"
            title = escaped(f"{one.label} [{left}, {top}, {right}, {bottom}]".strip())
            label = f"<span>{escaped(one.label)}</span>" * bool(one.label)
            colour = labels.index(one.label) % _COLOURS
            frames.append(f'<div class="box colour-{colour}" style="{place}" title="{title}">{label}</div>')
        crowded, name = " crowded" * (len(frames) > _MOST_LABELS), escaped(self.file.name)
        return (
            f'<figure class="boxes{crowded}" style="--shape:{width / height:.5f}">'
            f'<a href="{url}" target="_blank"><img src="{url}" alt="{name}"></a>{"".join(frames)}</figure>'
        )
