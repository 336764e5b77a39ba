"""Writes replies as OpenAI does, whole or as server-sent events."""

import functools
import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import asdict, replace
from typing import Any

from vergence import Piece, Prompt, Reply, Sampling, TokenLogprob, Tokens, ToolCallDelta
from vergence.limits import MIB

from .errors import Failure, error_body, to_json
from .schemas import ChatRequest, CompletionRequest, Generation, Json

# Bytes of the host's memory, rounded up from what these objects take in CPython.
_TOKEN_LOGPROB, _TOP_LOGPROB, _LOGPROB_AS_JSON = 320, 8, 320
CHARACTER_AS_JSON = 24
_BULKY = 4 * MIB  # of those bytes: about 20 ms of writing
_DONE = "data: [DONE]\n\n"


class Format(ABC):
    """One request's replies as JSON. It does not keep the request, whose messages may be large.

    A stream is `opening`, then `events` for each piece, then `closing` or `failure`. Each returns the text to send.
    """

    id_prefix: str

    def __init__(self, request: Generation, model: str, tokenizer: Tokens) -> None:
        self.streams = request.stream
        self.is_bulky = False  # writing it would keep the event loop from other clients
        self._id, self._created, self._model = self.id_prefix + secrets.token_hex(12), int(time.time()), model
        self._choices, self._tokenizer = request.n, tokenizer
        self._wants_logprobs = bool(request.settings()["logprobs"] or request.settings()["top_logprobs"])
        self._wants_confidence = request.confidence
        self._wants_boxes = isinstance(request, ChatRequest) and request.boxes

    def memory_for_logprobs(self, sampling: Sampling, tokens: int) -> int:
        """They can make a reply large, so a request waits for this before it starts. The rest counts as it comes."""
        return tokens * logprob_bytes(sampling.top_logprobs, json_copies=not self.streams) * self._wants_logprobs

    def take_prompts(self, prompts: list[Prompt], sampling: Sampling) -> int:
        """Returns the memory for what the reply will repeat of the request."""
        size = self._take_prompts(prompts, sampling)
        self.is_bulky |= size > _BULKY
        return size

    @abstractmethod
    def whole(self, replies: list[Reply]) -> Json: ...

    def opening(self) -> str:
        return ""

    @abstractmethod
    def events(self, index: int, piece: Piece) -> str: ...

    @abstractmethod
    def closing(self, replies: list[Reply]) -> str: ...

    @abstractmethod
    def failure(self, failure: Failure) -> str: ...

    @abstractmethod
    def _take_prompts(self, prompts: list[Prompt], sampling: Sampling) -> int: ...

    def _findings(self, reply: Reply) -> Json:
        """What is known only once a reply has ended, as far as it was asked for."""
        findings: Json = {"confidence": reply.confidence} if self._wants_confidence else {}
        return findings | ({"boxes": list(map(asdict, reply.boxes))} if self._wants_boxes else {})

    def _token_logprobs(self, entries: list[TokenLogprob]) -> list[Any]:
        def one(token: int, logprob: float) -> Json:
            spelling, encoded = self._tokenizer.spelling(token), self._tokenizer.token_bytes(token)
            return {"token": spelling, "logprob": logprob, "bytes": [*encoded]}

        def position(entry: TokenLogprob) -> Json:
            return one(entry.token_id, entry.logprob) | {"top_logprobs": [one(*pair) for pair in entry.top]}

        return [functools.partial(position, entry) for entry in entries]  # `to_json` calls them


class ChoicesFormat(Format):
    """What chat completions and completions share."""

    whole_object: str
    chunk_object: str

    def __init__(self, request: Generation, model: str, tokenizer: Tokens) -> None:
        super().__init__(request, model, tokenizer)
        self._includes_usage, self._returns_ids = request.stream_options.include_usage, request.return_token_ids
        self._prompt_top = request.prompt_logprobs
        self._prompt_ids: list[list[int]] = []
        self._echoes: list[str] = []  # for each prompt, if the reply is to start with it
        self._begun: set[int] = set()

    def whole(self, replies: list[Reply]) -> Json:
        pieces = list(map(as_one_piece, replies))
        choices = [self._choice(index, piece, streaming=False) for index, piece in enumerate(pieces)]
        body = self._body(self.whole_object, choices) | {"usage": self._usage(replies), "notices": notices_of(replies)}
        return body | self._about_prompt(0, pieces[0], first=True)

    def events(self, index: int, piece: Piece) -> str:
        is_news = piece.text or piece.reasoning or piece.tool_calls or piece.audio or piece.reply
        if not (is_news or piece.logprobs or piece.prompt_logprobs or self._returns_ids):
            return ""
        if index in self._begun:
            return self._chunk(index, piece)
        # OpenAI's client puts choices in the order in which it first hears of them.
        earlier = [self._chunk(other, Piece("")) for other in range(len(self._begun), index)]
        return "".join(earlier) + self._chunk(index, piece)

    def closing(self, replies: list[Reply]) -> str:
        usage = self._body(self.chunk_object, []) | {"usage": self._usage(replies)}
        return _event(usage) * self._includes_usage + _DONE

    def failure(self, failure: Failure) -> str:
        return _event(error_body(*failure)) + _DONE

    @abstractmethod
    def _content(self, index: int, piece: Piece, streaming: bool, first: bool) -> Json:
        """A choice's own fields, with its `logprobs`."""

    def _take_prompts(self, prompts: list[Prompt], sampling: Sampling) -> int:
        self._prompt_ids = [prompt.token_ids for prompt in prompts]
        size = CHARACTER_AS_JSON * sum(map(len, self._echoes))
        if sampling.prompt_logprobs is not None:
            size += sum(map(len, self._prompt_ids)) * logprob_bytes(sampling.prompt_logprobs, json_copies=2)
        return self._choices * size

    def _body(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self._id, "created": self._created, "model": self._model, "object": kind, "choices": choices}

    def _chunk(self, index: int, piece: Piece) -> str:
        first = not self._begun
        chunk = self._body(self.chunk_object, [self._choice(index, piece, streaming=True)])
        if first or piece.prompt_logprobs:
            chunk |= self._about_prompt(index, piece, first)
        if piece.reply:
            chunk["notices"] = piece.reply.notices
        return _event(chunk)

    def _choice(self, index: int, piece: Piece, streaming: bool) -> Json:
        first = index not in self._begun
        self._begun.add(index)
        choice = {"index": index, **self._content(index, piece, streaming, first), "finish_reason": None}
        if piece.reply:
            choice |= {"finish_reason": piece.reply.finish_reason, **self._findings(piece.reply)}
        if self._returns_ids:
            choice["token_ids"] = piece.token_ids
            if first and len(self._prompt_ids) > 1:
                choice["prompt_token_ids"] = self._prompt_ids[index // self._choices]
        return choice

    def _about_prompt(self, index: int, piece: Piece, first: bool) -> Json:
        """Fields beside `choices`."""
        return {"prompt_token_ids": self._prompt_ids[0]} if first and self._returns_ids else {}

    def _prompt_logprobs(self, piece: Piece) -> Json:
        """In vLLM's form. Only the likeliest tokens have a known rank."""

        def position(entry: TokenLogprob) -> dict[int, Json]:
            ranked = {token: (logprob, rank) for rank, (token, logprob) in enumerate(entry.top, 1)}
            listed = (entry.token_id, *(token for token, _ in entry.top[: self._prompt_top]))
            found = {token: ranked.get(token, (entry.logprob, None)) for token in listed}
            return {
                token: {"logprob": logprob, "rank": rank, "decoded_token": self._tokenizer.spelling(token)}
                for token, (logprob, rank) in found.items()
            }

        if self._prompt_top is None or not piece.prompt_logprobs:
            return {}
        return {"prompt_logprobs": [entry and functools.partial(position, entry) for entry in piece.prompt_logprobs]}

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
            "completion_tokens_details": {
                "reasoning_tokens": sum(reply.reasoning_tokens for reply in replies),
                "accepted_prediction_tokens": sum(reply.accepted_draft_tokens for reply in replies),
                "rejected_prediction_tokens": sum(reply.rejected_draft_tokens for reply in replies),
            },
        }


class ChatFormat(ChoicesFormat):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ChatRequest, model: str, tokenizer: Tokens) -> None:
        super().__init__(request, model, tokenizer)
        if request.echo and request.messages:
            self._echoes = [_words_of_assistant(request.messages[-1])]

    def _content(self, index: int, piece: Piece, streaming: bool, first: bool) -> Json:
        logprobs = {"content": self._token_logprobs(piece.logprobs)} if self._wants_logprobs else None
        return {"delta" if streaming else "message": self._message(piece, streaming, first), "logprobs": logprobs}

    def _message(self, piece: Piece, streaming: bool, first: bool) -> Json:
        message: Json = {"content": piece.text}
        if first:
            message = {"role": "assistant", "content": "".join(self._echoes) + piece.text}
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            message["tool_calls"] = [_tool_call(call, streaming) for call in piece.tool_calls]
        if not message["content"] and (
            piece.tool_calls or (piece.reply.tool_calls if piece.reply else piece.reasoning)
        ):
            message["content"] = None
        return message

    def _about_prompt(self, index: int, piece: Piece, first: bool) -> Json:
        return super()._about_prompt(index, piece, first) | (self._prompt_logprobs(piece) if index == 0 else {})


class CompletionFormat(ChoicesFormat):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, request: CompletionRequest, model: str, tokenizer: Tokens) -> None:
        super().__init__(request, model, tokenizer)
        self._only_scores, self._top = request.only_scores(), request.logprobs
        self._echoed = request.prompts() if request.echo else []
        self._characters: Counter[int] = Counter()  # of each choice so far

    def _take_prompts(self, prompts: list[Prompt], sampling: Sampling) -> int:
        self._echoes = [one if isinstance(one, str) else self._tokenizer.decode(one, False) for one in self._echoed]
        return super()._take_prompts(prompts, sampling)

    def _choice(self, index: int, piece: Piece, streaming: bool) -> Json:
        if self._only_scores and piece.reply:
            piece = as_one_piece(_without_tokens(piece.reply))
        return super()._choice(index, piece, streaming)

    def _usage(self, replies: list[Reply]) -> Json:
        return super()._usage(list(map(_without_tokens, replies)) if self._only_scores else replies)

    def _content(self, index: int, piece: Piece, streaming: bool, first: bool) -> Json:
        text = self._echoes[index // self._choices] + piece.text if first and self._echoes else piece.text
        logprobs = self._logprobs(index, piece) if self._wants_logprobs else None
        return {"text": text, "logprobs": logprobs, **self._prompt_logprobs(piece)}

    def _logprobs(self, index: int, piece: Piece) -> Json:
        def likeliest(entry: TokenLogprob) -> Json:
            return {self._tokenizer.spelling(token): logprob for token, logprob in entry.top[: self._top]}

        tokens, entries = [entry.token_id for entry in piece.logprobs], list[TokenLogprob | None](piece.logprobs)
        if self._echoes and piece.prompt_logprobs:
            tokens, entries = self._prompt_ids[index // self._choices] + tokens, piece.prompt_logprobs + entries
        offsets = []
        for token in tokens:
            offsets.append(self._characters[index])
            self._characters[index] += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token))
        return {
            "tokens": list(map(self._tokenizer.spelling, tokens)),
            "token_logprobs": [entry and entry.logprob for entry in entries],
            "top_logprobs": [entry and functools.partial(likeliest, entry) for entry in entries],
            "text_offset": offsets,
        }


def as_one_piece(reply: Reply) -> Piece:
    """So that a whole reply is written by the code that writes a stream."""
    calls = [ToolCallDelta(index, call.id, call.name, call.arguments) for index, call in enumerate(reply.tool_calls)]
    parts: Json = {"reasoning": reply.reasoning or "", "tool_calls": calls, "prompt_logprobs": reply.prompt_logprobs}
    return Piece(reply.text, reply.token_ids, reply.logprobs, reply, reply.audio, **parts)


def notices_of(replies: list[Reply]) -> list[str]:
    return list(dict.fromkeys(notice for reply in replies for notice in reply.notices))


def logprob_bytes(top: int, json_copies: int) -> int:
    """For one position."""
    return _TOKEN_LOGPROB + top * _TOP_LOGPROB + json_copies * (top + 1) * _LOGPROB_AS_JSON


def _event(content: Json) -> str:
    return f"data: {to_json(content)}\n\n"


def _tool_call(call: ToolCallDelta, streaming: bool) -> Json:
    place = {"index": call.index} if streaming else {}
    if call.id is None:
        return place | {"function": {"arguments": call.arguments}}
    return place | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _words_of_assistant(message: Any) -> str:
    """Empty for anything else, which the engine will refuse if it is malformed."""
    match message:
        case {"role": "assistant", "content": str(text)}:
            return text
        case {"role": "assistant", "content": list(parts)}:
            texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
            return "".join(text for text in texts if isinstance(text, str))
    return ""


def _without_tokens(reply: Reply) -> Reply:
    return replace(reply, text="", token_ids=[], logprobs=[], finish_reason="length")
