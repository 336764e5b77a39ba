"""How the sampler is told what to do with each row of logits, and how it answers. It needs no PyTorch."""

import math
from struct import Struct
from typing import NamedTuple

import numpy as np

NOT_FINITE = -1  # the token of a row whose logits hold NaN or an infinity
NONE = -1  # as a request slot, it marks a row of padding
TOP_LOGPROBS = 20

# A row of the result is int32: the token, then its log-probability, the likeliest ids and their log-probabilities.
TOKEN, LOGPROB, TOP_IDS, TOP_VALUES = 0, 1, 2, 2 + TOP_LOGPROBS
ALLOWED_LOGPROB = 2 + 2 * TOP_LOGPROBS  # last, in a masked row: the token's among those that the mask allows
RESULT_WORDS = ALLOWED_LOGPROB + 1


class SampleParams(NamedTuple):
    """What stays the same for every token of a request."""

    request_slot: int
    temperature: float = 0.0  # 0 takes the largest score, the first among equals
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all
    min_gap: float = -math.inf  # a score may lie this far from the best: temperature * log(min_p)
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    penalized: bool = False  # the slot's counts are kept, and the three penalties apply
    biased: bool = False  # the slot's biases are added
    top_logprobs: int = NONE  # 0 asks for the token's own log-probability alone

    def pack(self) -> bytes:
        """The start of a row, which `pack_draw` ends."""
        return _REQUEST.pack(*self)


_REQUEST = Struct("<ifdiffffiii")
pack_draw = Struct("<iiQ").pack  # this token's row among the masks, a token to force, and the key of its noise

ROW = np.dtype(
    [
        *zip(SampleParams._fields, (f"<{kind}" for kind in _REQUEST.format[1:]), strict=True),
        *(("mask_row", "<i"), ("forced", "<i"), ("key", "<2I")),
    ]
)
ROW_WORDS = ROW.itemsize // 4


def in_slot(row: bytes, request_slot: int) -> bytes:
    """The same row, or start of a row, for another slot."""
    return request_slot.to_bytes(4, "little") + row[4:]


def word_of(field: str) -> int:
    assert ROW.fields
    return ROW.fields[field][1] // 4


def as_array(rows: bytes) -> np.ndarray:
    """int32 `[rows, ROW_WORDS]`."""
    return np.frombuffer(bytearray(rows), np.int32).reshape(-1, ROW_WORDS)


def mask_words(vocabulary: int) -> int:
    """A mask is int32: bit `token % 32` of word `token // 32` is set if the token may come."""
    return -(-vocabulary // 32)
