"""Parsing in slices gives what `json.loads` gives, wherever the slices fall."""

import io
import json
import random
import tracemalloc

import pytest

from vergence import Cancelled, RequestError, TooLarge
from vergence_demo.api import json_body
from vergence_demo.api.json_body import memory_to_parse, parse_object

AWKWARD = ["a", "u", "d83d", '"', "\\", "\\\\", "\n", ",", "{", "é", "猫", "🙂", "\ud83d", "\ude42", "\0", "/"]


def parse(body):
    return parse_object(io.BytesIO(body), lambda: None)


def any_value(chance, depth=0):
    def string():
        return "".join(chance.choices(AWKWARD, k=chance.randrange(12)))

    kind = chance.randrange(5 if depth < 3 else 3) if depth else 4
    if kind < 3:
        return string() if kind else chance.choice([None, True, 0, -7, 2**70, 1.5e-9])
    values = [any_value(chance, depth + 1) for _ in range(chance.randrange(5))]
    return values if kind == 3 else {string(): value for value in values}


def test_any_body_damaged_or_not_is_read_as_the_library_reads_it(monkeypatch):
    chance, refused = random.Random(0), 0
    for _ in range(3000):
        monkeypatch.setattr(json_body, "SLICE_CHARACTERS", chance.randrange(4, 40))
        text = json.dumps(any_value(chance), ensure_ascii=chance.random() < 0.6, indent=chance.choice([None, 1]))
        if chance.random() < 0.3:
            at = chance.randrange(1, len(text))
            text = text[:at] + chance.choice(["", '"', "\\", "1"]) + text[at + chance.randrange(3) :]
        body = text.encode(chance.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"]), "surrogatepass")
        try:
            expected = json.loads(body)
        except ValueError:
            refused += 1
            with pytest.raises(RequestError, match="not JSON"):
                parse(body)
        else:
            assert parse(body) == expected, body
    assert 300 < refused < 900


def test_commas_in_text_are_not_values():
    assert parse(json.dumps({"prompt": "a," * 10**6}).encode()) == {"prompt": "a," * 10**6}


def test_much_wide_text_is_refused(monkeypatch):
    monkeypatch.setattr(json_body, "WIDE_CHARACTERS", 200_000)
    assert parse(json.dumps({"a": "🙂", "b": "A" * 300_000}).encode())
    with pytest.raises(TooLarge, match="not ASCII"):
        parse(json.dumps({"a": "🙂" + "A" * 300_000}).encode())


def test_parsing_ends_when_its_request_does():
    def check():
        raise Cancelled

    with pytest.raises(Cancelled):
        parse_object(io.BytesIO(b" " * 10**6), check)


@pytest.mark.parametrize(
    "value",
    [lambda: "A" * 10**6, lambda: ("🙂" + "A" * 999) * 1000, lambda: [{"a": {}}] * 5000, lambda: ["ab"] * 30_000],
    ids=["ascii", "wide", "objects", "strings"],
)
def test_the_memory_asked_for_is_enough(value):
    file = io.BytesIO(json.dumps({"a": value()}, separators=(",", ":")).encode())
    bound, for_the_slices = memory_to_parse(file), 2**21
    tracemalloc.start()
    try:
        parsed = parse_object(file, lambda: None)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert parsed and kept <= bound + 4096 and peak <= 2 * bound + for_the_slices
