"""Writes replies as OpenAI does, whole or in chunks."""

import functools
import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

from vergence import Piece, Reply, TokenLogprob, Tokens

from .schemas import Generation

Json = dict[str, Any]


class Format(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request: Generation, model: str, tokenizer: Tokens) -> None:
        """It does not keep `request`, whose messages may be large."""
        self.streams, self.includes_usage = request.stream, request.stream_options.include_usage
        self.prompt_token_ids: list[list[int]] = []  # set once the prompts are prepared
        self._choices, self._returns_ids, self._tokenizer = request.n, request.return_token_ids, tokenizer
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._wants_logprobs = bool(request.settings()["logprobs"] or request.settings()["top_logprobs"])
        self._begun: set[int] = set()

    def whole(self, replies: list[Reply]) -> Json:
        choices = [
            self._choice(index, Piece(reply.text, reply.token_ids, reply.logprobs, reply, reply.audio), streaming=False)
            for index, reply in enumerate(replies)
        ]
        body = {"object": self.whole_object, "choices": choices, "usage": self._usage(replies)}
        return self._head | body | {"notices": _notices(replies)} | self._prompt_ids()

    def chunk(self, index: int, piece: Piece) -> Json | None:
        """None for a token that brings the client nothing."""
        if not (piece.text or piece.audio or piece.reply or piece.logprobs or self._returns_ids):
            return None
        first = self._prompt_ids() if not self._begun else {}
        last = {"notices": piece.reply.notices} if piece.reply else {}
        choice = self._choice(index, piece, streaming=True)
        return self._head | {"object": self.chunk_object, "choices": [choice]} | first | last

    def usage_chunk(self, replies: list[Reply]) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [], "usage": self._usage(replies)}

    @abstractmethod
    def _content(self, piece: Piece, streaming: bool, first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, entries: list[TokenLogprob]) -> Json: ...

    def _choice(self, index: int, piece: Piece, streaming: bool) -> Json:
        choice = {"index": index, **self._content(piece, streaming, first=index not in self._begun)}
        choice["logprobs"] = self._logprobs(index, piece.logprobs) if self._wants_logprobs else None
        choice["finish_reason"] = piece.reply.finish_reason if piece.reply else None
        if self._returns_ids:
            choice["token_ids"] = piece.token_ids
            if len(self.prompt_token_ids) > 1 and index not in self._begun:
                choice["prompt_token_ids"] = self.prompt_token_ids[index // self._choices]
        self._begun.add(index)
        return choice

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self.prompt_token_ids[0]} if self._returns_ids else {}

    def _usage(self, replies: list[Reply]) -> Json:
        firsts = replies[:: self._choices]  # a prompt counts once, however many choices it has
        prompt = sum(len(reply.prompt_token_ids) for reply in firsts)
        completion = sum(len(reply.token_ids) for reply in replies)
        details = {name: sum(getattr(reply, name) for reply in firsts) for name in ("cached_tokens", "image_tokens")}
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": details,
        }


class ChatFormat(Format):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, piece: Piece, streaming: bool, first: bool) -> Json:
        role = {"role": "assistant"} if first else {}
        return {"delta" if streaming else "message": role | {"content": piece.text}}

    def _logprobs(self, index: int, entries: list[TokenLogprob]) -> Json:
        def one(token: int, logprob: float) -> Json:
            return {
                "token": self._tokenizer.spelling(token),
                "logprob": logprob,
                "bytes": [*self._tokenizer.token_bytes(token)],
            }

        def position(entry: TokenLogprob) -> Json:
            return one(entry.token_id, entry.logprob) | {"top_logprobs": [one(*pair) for pair in entry.top]}

        return {"content": [functools.partial(position, entry) for entry in entries]}  # `to_json` calls them


class CompletionFormat(Format):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._characters: Counter[int] = Counter()  # of each choice so far

    def _content(self, piece: Piece, streaming: bool, first: bool) -> Json:
        return {"text": piece.text}

    def _logprobs(self, index: int, entries: list[TokenLogprob]) -> Json:
        def likeliest(entry: TokenLogprob) -> Json:
            return {self._tokenizer.spelling(token): logprob for token, logprob in entry.top}

        offsets = []
        for entry in entries:
            offsets.append(self._characters[index])
            opening_bytes = (byte for byte in self._tokenizer.token_bytes(entry.token_id) if byte & 0xC0 != 0x80)
            self._characters[index] += sum(1 for _ in opening_bytes)
        return {
            "tokens": [self._tokenizer.spelling(entry.token_id) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [functools.partial(likeliest, entry) for entry in entries],
            "text_offset": offsets,
        }


def _notices(replies: list[Reply]) -> list[str]:
    return list(dict.fromkeys(notice for reply in replies for notice in reply.notices))
