"""Parses a JSON body of any size without stalling other threads.

`json.loads` holds the GIL from start to end, which is seconds for 100 MiB. So a large body is read in slices: its
strings are decoded piece by piece, and `json.loads` gets only the small outline, with a number in place of each string.
"""

import io
import json
import re
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from json.decoder import scanstring  # type: ignore[attr-defined]
from typing import IO, Any

from vergence import RequestError, TooLarge
from vergence.limits import MIB

MOST_VALUES = 500_000
DEEPEST_NESTING = 128  # room for the deepest schema
OUTLINE_CHARACTERS = 16 * MIB
WIDE_CHARACTERS = 16 * MIB  # in strings that are not ASCII, where a character may take four bytes
SLICE_CHARACTERS = 128 * 1024
_VALUE_BYTES = 200  # an object, and its place in a container
_ESCAPE_LENGTH = len(r"\u0000")
_HIGH_SURROGATE = re.compile(r"\\u[dD][89abAB]")
# Large bodies take turns, a slice at a time. Side by side they would go no faster, and crowd others out of the GIL.
_turn = threading.Lock()


def memory_to_parse(file: IO[bytes]) -> int:
    """A bound on what the parsed body takes. Parsing takes as much again."""
    file.seek(0)
    size, marks, is_wide = 0, 0, False
    while chunk := file.read(SLICE_CHARACTERS):
        size, marks = size + len(chunk), marks + len(chunk) - len(chunk.translate(None, b",:[{"))
        is_wide = is_wide or not chunk.isascii() or b"\\" in chunk
    return size + 3 * is_wide * min(size, WIDE_CHARACTERS) + _VALUE_BYTES * min(marks, MOST_VALUES)


def parse_object(file: IO[bytes], check: Callable[[], None]) -> dict[str, Any]:
    """`check` is called between slices, and may raise to end the work."""
    file.seek(0)
    head = file.read(SLICE_CHARACTERS)
    try:
        if len(head) < SLICE_CHARACTERS:
            parsed = _filled(json.loads(head), str)
        else:
            file.seek(0)
            text = io.TextIOWrapper(file, json.detect_encoding(head), "surrogatepass", newline="")
            with closing(_slices(text, check)) as slices:
                outline, strings = _split(slices)
            with _turn:
                # The hook lets other threads in between numbers, since a long one takes a while.
                numbered = json.loads(outline, parse_int=lambda digits: int(digits))
                parsed = _filled(numbered, lambda at: strings[int(at)])
    except RequestError:
        raise
    except RecursionError as error:
        raise _too_deep() from error
    except ValueError as error:
        has_false_place = isinstance(error, json.JSONDecodeError) and len(head) == SLICE_CHARACTERS
        cause = vars(error)["msg"].removesuffix(" at") if has_false_place else error
        raise RequestError(f"The body is not JSON: {cause}.") from error
    if not isinstance(parsed, dict):
        raise RequestError("The body must be a JSON object.")
    return parsed


def _slices(text: IO[str], check: Callable[[], None]) -> Generator[str, None, None]:
    """None ends inside an escape, or between the two that spell one character."""
    rest = ""
    while chunk := text.read(SLICE_CHARACTERS):
        check()
        chunk = rest + chunk
        cut = _last_escape(chunk, len(chunk))
        if _HIGH_SURROGATE.match(chunk, before := _last_escape(chunk, cut)):
            cut = before
        with _turn:
            yield chunk[:cut]
        rest = chunk[cut:]
    yield rest


def _last_escape(text: str, end: int) -> int:
    """Where the last escape starts that may reach `end`; else `end`."""
    at = text.rfind("\\", max(0, end - _ESCAPE_LENGTH), end)
    return end if at < 0 else at - (at - len(text[:at].rstrip("\\"))) % 2


def _split(slices: Iterator[str]) -> tuple[str, list[str]]:
    outline, strings = io.StringIO(), list[str]()
    pieces: list[str] | None = None  # of the string that is open
    values = length = wide = 0
    is_wide = False
    for text in slices:
        at, closed = 0, text + '"'  # so that a string which goes on in the next slice can be decoded so far
        while at < len(text):
            if pieces is None:
                quote = closed.index('"', at)
                values += sum(text.count(mark, at, quote) for mark in ",:[{")
                outline.write(text[at:quote])
                if quote < len(text):
                    outline.write(f'"{len(strings)}"')
                    pieces, length, is_wide = [], 0, False
                at = quote + 1
            else:
                piece, at = scanstring(closed, at)
                pieces.append(piece)
                length, is_wide = length + len(piece), is_wide or not piece.isascii()
                if wide + length * is_wide > WIDE_CHARACTERS:
                    raise TooLarge(
                        f"The body holds more than {WIDE_CHARACTERS:,} characters of text that is not ASCII."
                    )
                if at <= len(text):
                    strings.append("".join(pieces))
                    pieces, wide = None, wide + length * is_wide
            if max(values, len(strings)) > MOST_VALUES:
                raise TooLarge(f"The body holds more than {MOST_VALUES:,} JSON values.")
        if outline.tell() > OUTLINE_CHARACTERS:
            raise TooLarge(f"The body holds more than {OUTLINE_CHARACTERS:,} characters of numbers and white space.")
    if pieces is not None:
        raise RequestError("The body is not JSON: it ends inside a string.")
    return outline.getvalue(), strings


def _filled(value: Any, string: Callable[[str], str], depth: int = 1) -> Any:
    if not isinstance(value, dict | list):
        return string(value) if isinstance(value, str) else value
    if depth > DEEPEST_NESTING:
        raise _too_deep()
    if isinstance(value, list):
        return [_filled(inner, string, depth + 1) for inner in value]
    return {string(key): _filled(inner, string, depth + 1) for key, inner in value.items()}


def _too_deep() -> RequestError:
    return RequestError(f"The body is nested more than {DEEPEST_NESTING} levels deep.")
