"""How sure the model was of each value in a JSON reply, from the probabilities of the tokens that spell it."""

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

DOUBTFUL = 0.7  # a field below this is worth a second look

_LEXEME = re.compile(rb'"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}\[\],:]|[^\s{}\[\],:]+')


def field_confidence(text: str, tokens: Sequence[bytes], logprobs: Sequence[float]) -> dict[str, float]:
    """By JSON pointer: the product of the probabilities of each leaf's tokens.

    `logprobs` are among the tokens that the grammar allowed. Raw ones would doubt what the schema forced.
    """
    return {pointer: math.exp(min(sum(logprobs[span]), 0)) for pointer, span in leaf_tokens(text, tokens).items()}


def leaf_tokens(text: str, tokens: Sequence[bytes]) -> dict[str, slice]:
    """By JSON pointer: the tokens that decide each leaf. `text` is valid JSON, and the last thing that they spell."""
    document = text.encode()
    if (offset := b"".join(tokens).rfind(document)) < 0:
        return {}
    ends = list(accumulate(map(len, tokens)))
    return {
        pointer: slice(bisect_right(ends, offset + start), bisect_left(ends, offset + stop) + 1)
        for pointer, start, stop in _leaves(document)
    }


def _leaves(document: bytes) -> Iterator[tuple[str, int, int]]:
    """Each scalar and each empty container, with the bytes that decide it."""
    path: list[int | str | None] = []  # an index in each open array, a key in each open object; None awaits the key
    for found in _LEXEME.finditer(document):
        match found[0]:
            case b"{":
                path.append(None)
            case b"[":
                path.append(0)
            case b"}" | b"]":
                path.pop()
            case b",":
                path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None
            case b":":
                pass
            case key if path and path[-1] is None:
                path[-1] = json.loads(key).replace("~", "~0").replace("/", "~1")
            case value:
                is_string = value.startswith(b'"')  # its opening quote competes with a blank, which is only layout
                is_number = value[-1:].isdigit()  # only what follows says that it has no more digits
                yield "".join(f"/{step}" for step in path), found.start() + is_string, found.end() + is_number
