"""Writes a reply as a response of OpenAI's Responses route: items of reasoning, text and function calls."""

import itertools
import secrets
from dataclasses import dataclass, field
from typing import Any

from vergence import Piece, Prompt, Reply, Sampling, TokenLogprob, Tokens

from .errors import Failure, error_body, to_json
from .formats import CHARACTER_AS_JSON, Format, as_one_piece, logprob_bytes
from .schemas import ChatRequest, Json

# By the item's type: how its id starts, and what the events that bring its text are called.
_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
_EVENT_NAMES = {"reasoning": "reasoning_text", "message": "output_text", "function_call": "function_call_arguments"}
_CLOSING_COPIES = 4  # a stream ends by stating the text, the part, the item and the response


@dataclass
class _Item:
    type: str
    index: int
    call: Json  # a function call's `call_id` and `name`
    id: str
    status: str = "in_progress"
    fragments: list[str] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)

    @property
    def place(self) -> Json:
        """As events name it."""
        return {"item_id": self.id, "output_index": self.index} | ({} if self.call else {"content_index": 0})

    def part(self) -> Json:
        part: Json = {"type": _EVENT_NAMES[self.type], "text": "".join(self.fragments)}
        return part | ({"annotations": [], "logprobs": self.logprobs} if self.type == "message" else {})

    def as_json(self) -> Json:
        item: Json = {"id": self.id, "type": self.type, "status": self.status}
        if self.call:
            return item | self.call | {"arguments": "".join(self.fragments)}
        item["content"] = [self.part()] if self.fragments else []
        return item | {"role": "assistant"} if self.type == "message" else item | {"summary": []}


class ResponsesFormat(Format):
    """One item is open at a time. A whole response takes the same steps as a stream, and sends none of their events."""

    id_prefix = "resp_"

    def __init__(self, request: ChatRequest, model: str, tokenizer: Tokens, repeated: Json) -> None:
        super().__init__(request, model, tokenizer)
        self.is_bulky, self._repeated = self._wants_logprobs, repeated
        self._items: list[_Item] = []
        self._logprobs: list[TokenLogprob] = []  # of tokens since the last text
        self._unsent: list[str] = []
        self._numbers = itertools.count()

    def memory_for_logprobs(self, sampling: Sampling, tokens: int) -> int:
        copies = _CLOSING_COPIES if self.streams else 1
        return tokens * logprob_bytes(sampling.top_logprobs, copies) * self._wants_logprobs

    def whole(self, replies: list[Reply]) -> Json:
        self._take(as_one_piece(replies[0]))
        return self._finish(replies[0])

    def opening(self) -> str:
        for name in ("created", "in_progress"):
            self._emit(f"response.{name}", response=self._response("in_progress"))
        return self._flush()

    def events(self, index: int, piece: Piece) -> str:
        self._take(piece)
        return self._flush()

    def closing(self, replies: list[Reply]) -> str:
        response = self._finish(replies[0])
        self._emit(f"response.{response['status']}", response=response)
        return self._flush()

    def failure(self, failure: Failure) -> str:
        """OpenAI's client raises on the inner `error`, and its types declare the outer fields."""
        self._emit("error", code=failure.code, message=failure.message, param=failure.param, **error_body(*failure))
        error = {"code": "server_error", "message": failure.message}
        self._emit("response.failed", response=self._response("failed") | {"error": error})
        return self._flush()

    def _take_prompts(self, prompts: list[Prompt], sampling: Sampling) -> int:
        return CHARACTER_AS_JSON * len(to_json(self._repeated))

    def _take(self, piece: Piece) -> None:
        self._logprobs += piece.logprobs
        if piece.reasoning:
            self._extend("reasoning", piece.reasoning)
        if piece.text:
            self._extend("message", piece.text)
        for call in piece.tool_calls:
            if call.id is not None:
                self._open("function_call", call_id=call.id, name=call.name)
            if call.arguments:
                self._extend("function_call", call.arguments)

    def _finish(self, reply: Reply) -> Json:
        if not self._items:
            self._extend("message", "")
        is_cut_off = reply.finish_reason == "length"
        self._close(status := "incomplete" if is_cut_off else "completed")
        prompt, output = len(reply.prompt_token_ids), len(reply.token_ids)
        details = {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0, "image_tokens": reply.image_tokens}
        return self._response(status) | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": details,
                "output_tokens": output,
                "output_tokens_details": {
                    "reasoning_tokens": reply.reasoning_tokens,
                    "accepted_prediction_tokens": reply.accepted_draft_tokens,
                    "rejected_prediction_tokens": reply.rejected_draft_tokens,
                },
                "total_tokens": prompt + output,
            },
            "notices": reply.notices,
            **self._findings(reply),
        }

    def _extend(self, kind: str, text: str) -> None:
        if not self._items or self._items[-1].type != kind:
            self._open(kind)
        item = self._items[-1]
        item.fragments.append(text)
        logprobs = {"logprobs": self._move_logprobs(item)} if kind == "message" else {}
        self._emit(f"response.{_EVENT_NAMES[kind]}.delta", **item.place, delta=text, **logprobs)

    def _open(self, kind: str, **call: Any) -> None:
        if self._items:
            self._close("completed")
        self._items.append(item := _Item(kind, len(self._items), call, f"{_ID_PREFIXES[kind]}_{secrets.token_hex(12)}"))
        self._emit("response.output_item.added", output_index=item.index, item=item.as_json())
        if not call:
            self._emit("response.content_part.added", **item.place, part=item.part())

    def _close(self, status: str) -> None:
        item = self._items[-1]
        item.status, done, text = status, f"response.{_EVENT_NAMES[item.type]}.done", "".join(item.fragments)
        if item.type == "message":
            self._move_logprobs(item)
        if item.call:
            self._emit(done, **item.place, name=item.call["name"], arguments=text)
        else:
            self._emit(done, **item.place, text=text, **({"logprobs": item.logprobs} if item.type == "message" else {}))
            self._emit("response.content_part.done", **item.place, part=item.part())
        self._emit("response.output_item.done", output_index=item.index, item=item.as_json())

    def _move_logprobs(self, item: _Item) -> list[Any]:
        moved, self._logprobs = self._token_logprobs(self._logprobs) if self._logprobs else [], []
        item.logprobs += moved
        return moved

    def _response(self, status: str) -> Json:
        head = {"id": self._id, "object": "response", "created_at": self._created, "model": self._model}
        state = {"status": status, "error": None, "incomplete_details": None, "usage": None}
        return head | state | {"output": [item.as_json() for item in self._items]} | self._repeated

    def _emit(self, name: str, /, **fields: Any) -> None:
        if self.streams:
            event = {"type": name, "sequence_number": next(self._numbers), **fields}
            self._unsent.append(f"event: {name}\ndata: {to_json(event)}\n\n")

    def _flush(self) -> str:
        text, self._unsent = "".join(self._unsent), []
        return text
