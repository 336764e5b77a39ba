"""Finds the stretches of a reply that the model gave a low probability."""

import math

from vergence import DOUBTFUL, Piece, TokenLogprob, Tokens


class Doubts:
    def __init__(self, tokenizer: Tokens) -> None:
        self.found: list[tuple[int, int, float]] = []  # start and stop in the answer, and the probability
        self._tokenizer, self._length = tokenizer, 0
        self._unseen: list[TokenLogprob] = []  # tokens of thinking, and those whose text is still held back

    def add(self, piece: Piece) -> None:
        self._unseen += piece.logprobs
        if not piece.text:
            return
        least, unspelled = 0.0, len(piece.text.encode())
        while self._unseen and unspelled > 0:
            token = self._unseen.pop()
            least, unspelled = min(least, token.logprob), unspelled - len(self._tokenizer.token_bytes(token.token_id))
        self._unseen.clear()
        if (word := piece.text.strip()) and math.exp(least) < DOUBTFUL:
            start = self._length + piece.text.index(word)
            self.found.append((start, start + len(word), math.floor(100 * math.exp(least)) / 100))
        self._length += len(piece.text)
