"""Finds the boxes in a reply, and moves them from the model's frame to the pixels of the user's picture."""

import json
import math
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .results import Box

_NUMBER = re.compile(r"-?\d{1,9}(?:\.\d+)?")
_TAGGED = re.compile(
    r"(?:(?:<ref>|<\|object_ref_start\|>)(?P<label>[^<]*)(?:</ref>|<\|object_ref_end\|>)\s*)?"
    r"(?:<(?P<shape>box|quad)>|<\|(?P<qwen_shape>box|quad)_start\|>)(?P<numbers>[-\d\s.,()\[\]]+)(?:</\w+>|<\|\w+_end\|>)"
)
_BARE = re.compile(r"\s*[(\[][-\d\s.,()\[\]]+")
_HTML = re.compile(r'<(?P<tag>\w+)\s[^<>]*?data-bbox="(?P<numbers>[^"<>]*)"[^<>]*>')
_HTML_CLASS = re.compile(r'\sclass="([^"]*)"')
_DOC_TAG = re.compile(r"<(?!loc_)(\w+)>((?:<loc_\d{1,9}>){4})")
_MENTION = re.compile(r"\b(?:picture|image)[ -]?(\d{1,4})\b", re.IGNORECASE)
_BOX_KEYS, _LABEL_KEYS = ("bbox_2d", "bbox"), ("label", "text_content", "name")


class Written(NamedTuple):
    """A box as the model wrote it."""

    offset: int  # in the reply
    label: str
    numbers: Sequence[float]  # x and y of two corners, or of four


def in_tags(text: str) -> Iterator[Written]:
    """`<ref>cat</ref><box>1 2 3 4</box>`, in Qwen's tags too, with any brackets. Boxes may share a label."""
    label, end = "", 0
    for match in _TAGGED.finditer(text):
        label, end = match["label"] or ("" if text[end : match.start()].strip() else label), match.end()
        numbers, step = _numbers(match["numbers"]), 8 if "quad" in (match["shape"], match["qwen_shape"]) else 4
        for at in range(0, len(numbers) - step + 1, step):
            yield Written(match.start(), label, numbers[at : at + step])
    if _BARE.fullmatch(text) and len(numbers := _numbers(text)) == 4:  # asked for one box, models may drop the tags
        yield Written(0, "", numbers)


def in_json(text: str) -> Iterator[Written]:
    """`{"bbox_2d": [1, 2, 3, 4], "label": "cat"}`, at any depth, and also in JSON that was cut off later."""
    objects: list[dict[str, Any]] = []
    decoder, end = json.JSONDecoder(object_hook=objects.append, parse_int=float), 0
    while (start := text.find("{", end)) >= 0:
        try:
            end = decoder.raw_decode(text, start)[1]
        except json.JSONDecodeError as error:
            end = error.pos
        except RecursionError:
            return
        for one in objects:
            numbers = next((one[key] for key in _BOX_KEYS if key in one), None)
            if isinstance(numbers, list) and len(numbers) == 4 and all(map(_is_finite, numbers)):
                yield Written(start, next((one[key] for key in _LABEL_KEYS if type(one.get(key)) is str), ""), numbers)
        objects.clear()


def in_html(text: str) -> Iterator[Written]:
    """`<p data-bbox="1 2 3 4">`, as the Qwens write a document."""
    for match in _HTML.finditer(text):
        if len(numbers := _numbers(match["numbers"])) == 4:
            yield Written(match.start(), named[1] if (named := _HTML_CLASS.search(match[0])) else match["tag"], numbers)


def in_doc_tags(text: str) -> Iterator[Written]:
    """`<text><loc_1><loc_2><loc_3><loc_4>`. The label is the kind of element."""
    return (Written(match.start(), match[1], _numbers(match[2])) for match in _DOC_TAG.finditer(text))


@dataclass(frozen=True)
class Grounding:
    """How a family writes boxes."""

    scale: int | None  # what a whole side counts as; None for the pixels of the resized picture
    notations: tuple[Callable[[str], Iterator[Written]], ...] = (in_tags, in_json)
    token: str | None = None  # only those of its checkpoints ground that have this token


class Frame(NamedTuple):
    """The widths and heights of one picture."""

    size: tuple[int, int]  # the user's, upright
    padded: tuple[int, int]  # with the white that a thin picture gets to its right or below it
    resized: tuple[int, int]  # the padded picture, as the model saw it


@dataclass(frozen=True)
class BoxReader:
    grounding: Grounding
    frames: Sequence[Frame]

    def read(self, text: str) -> list[Box]:
        """No notation says which picture is meant. It is the last that the reply has named, or else the latest."""
        named = [match for match in _MENTION.finditer(text) if 1 <= int(match[1]) <= len(self.frames)]
        written = [one for notation in self.grounding.notations for one in notation(text)]
        boxes = []
        for offset, label, numbers in sorted(written, key=lambda one: one.offset):
            before = bisect_right(named, offset, key=re.Match.start)
            image = (int(named[before - 1][1]) if before else len(self.frames)) - 1
            (left, right), (top, bottom) = (self._extent(numbers, self.frames[image], axis) for axis in (0, 1))
            boxes.append(Box(label.strip(), image, (left, top, right, bottom)))
        return boxes

    def _extent(self, numbers: Sequence[float], frame: Frame, axis: int) -> tuple[int, int]:
        factor = frame.padded[axis] / (self.grounding.scale or frame.resized[axis])
        pixels = [round(min(max(number * factor, 0), frame.size[axis])) for number in numbers[axis::2]]
        return min(pixels), max(pixels)


def _numbers(text: str) -> list[float]:
    return list(map(float, _NUMBER.findall(text)))


def _is_finite(value: Any) -> bool:
    return isinstance(value, float) and math.isfinite(value)
