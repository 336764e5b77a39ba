"""Boxes come back in the pixels of the user's upright file, from each family's notation and frame."""

import json

import numpy as np
import pytest
from PIL import Image

from support.conversations import Prompts
from support.requests import ask, noise, saved
from support.tiny import add_tokens
from vergence.parsing.boxes import BoxReader, Frame, Grounding, in_html, in_json, in_tags

SQUARE = (90, 350, 330, 800)  # in an upright picture of 600 x 1000


def photo(size=(600, 1000), square=SQUARE):
    """Stored on its side, as a phone does."""
    upright = Image.new("RGB", size, "white")
    upright.paste("black", square)
    (exif := Image.Exif())[0x0112] = 6
    return saved(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)


def seen(view, scale):
    """Where a perfect model would find the square in the pixels that its encoder got."""
    rows, columns = np.nonzero(view.pixels.mean(axis=-1) < 128)
    box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    return (box * scale / np.tile(view.size, 2) if scale else box).round().astype(int).tolist()


QWEN_TAGS = "<|object_ref_start|>cat<|object_ref_end|><|box_start|>({},{}),({},{})<|box_end|>"
QWEN_JSON = '```json\n[\n\t{{"bbox_2d": [{}, {}, {}, {}], "label": "cat"}}\n]\n```'


@pytest.mark.parametrize(
    ("family", "scale", "overview", "reply"),
    [
        ("qwen2_vl", 1000, 0, QWEN_TAGS),
        ("qwen2_5_vl", None, 0, QWEN_JSON),
        ("qwen2_5_vl", None, 0, '<div class="cat" data-bbox="{} {} {} {}"></div>'),
        ("qwen3_vl", 1000, 0, QWEN_JSON),
        ("smolvlm", 500, -1, "<doctag><cat><loc_{}><loc_{}><loc_{}><loc_{}></cat></doctag>"),
        pytest.param("internvl2-8b", 1000, -1, "<ref>cat</ref><box>[[{}, {}, {}, {}]]</box>", marks=pytest.mark.slow),
        pytest.param("minicpm-v-2", 1000, 0, "<ref>cat</ref><box>{} {} {} {}</box>", marks=pytest.mark.slow),
        pytest.param("minicpm-v-2.6", 1000, 0, "<ref>cat</ref><box>{} {} {} {}</box>", marks=pytest.mark.slow),
    ],
    ids=lambda value: str(value)[:13],
)
def test_a_box_lands_on_a_rotated_and_resized_picture(tiny_copy, skeleton, family, scale, overview, reply):
    folder = skeleton(family) if "-" in family else tiny_copy(family)
    if family == "smolvlm":
        assert Prompts(folder)(ask(photo())).box_reader is None
        add_tokens(folder, ["<doctag>"], special=True)
    prompt = Prompts(folder)(ask(photo(), "Where?"))
    view = prompt.spans[overview].item
    (box,) = prompt.box_reader.read(reply.format(*seen(view, scale)))
    assert (box.label, box.image, view.size != (600, 1000)) == ("cat", 0, True)
    assert np.abs(np.subtract(box.box, SQUARE)).max() <= 1000 / view.size[1]  # one of the view's pixels


def test_a_thin_pictures_padding_is_not_part_of_it(tiny):
    prompt = Prompts(tiny("qwen3_vl"))(ask(noise(56, 56), photo((4000, 10), (1000, 0, 3000, 5))))
    (box,) = prompt.box_reader.read(QWEN_JSON.format(*seen(prompt.spans[1].item, 1000)))
    assert (box.image, box.box) == (1, pytest.approx((1000, 0, 3000, 5), abs=1))


@pytest.mark.parametrize(
    ("reply", "boxes"),
    [
        ("<ref>a</ref><box>[[1, 2, 3, 4], [5, 6, 7, 8]]</box>", [("a", 1, (1, 2, 3, 4)), ("a", 1, (5, 6, 7, 8))]),
        (
            "<ref>a</ref><box>1 2 3 4</box><box>1 2 3 4</box>, <box>1 2 3 4</box>",
            [(x, 1, (1, 2, 3, 4)) for x in ("a", "a", "")],
        ),
        ("<|quad_start|>(2,1),(9,3),(8,7),(1,5)<|quad_end|>", [("", 1, (1, 1, 9, 7))]),
        ("(30,2000),(10,-4)", [("", 1, (10, 0, 30, 1000))]),
        ("Picture 1: <box>100 200 300 400</box>", [("", 0, (50, 20, 150, 40))]),
        ('{"found": [{"label": "a}", "bbox_2d": [1, 2, 3, 4.2]}, {"bbox_2d": [5, 6', [("a}", 1, (1, 2, 3, 4))]),
        ("The points (1,2),(3,4) and [[1, 2, 3, 4]], <box>1 2 3</box>", []),
        (json.dumps([{"bbox_2d": [1, 2, 3, float("nan")]}, {"bbox_2d": [1, 2, 3, "4"]}]) + '{"a":' * 5000, []),
    ],
    ids=range(8),
)
def test_notations(reply, boxes):
    frames = [Frame(size, size, (28, 28)) for size in ((500, 100), (1000, 1000))]
    found = BoxReader(Grounding(1000, (in_tags, in_json, in_html)), frames).read(reply)
    assert [(box.label, box.image, box.box) for box in found] == boxes
