"""What is read out of a whole reply: its JSON, the confidence in each field, and its boxes.

This runs on the reader's thread, since it may take a while, and a pydantic class brings code of the caller's own.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .errors import RequestError, one_line
from .inputs.prompt import Prompt
from .replies import Reply
from .sampling import Sampling
from .structured.compiler import ConstrainedPrompt
from .structured.confidence import field_confidence
from .structured.constraint import JsonConstraint

_CUT_OFF = {
    "length": "The reply was cut off by its length before the JSON was finished. Raise max_tokens.",
    "stop": "A stop string or a stop token ended the reply before the JSON was finished.",
}


class ResultReader:
    """It keeps nothing large of the prompt, since it lives as long as the stream."""

    def __init__(self, prompt: Prompt, sampling: Sampling, token_bytes: Callable[[int], bytes]) -> None:
        answer = prompt.answer if isinstance(prompt, ConstrainedPrompt) else None
        self._json = answer if isinstance(answer, JsonConstraint) else None
        self._boxes, self._token_bytes = prompt.box_reader, token_bytes
        if sampling.confidence and not self._json:
            raise RequestError(
                "confidence is given for the fields of JSON. Add a schema, or leave it out.", "confidence"
            )
        self.gives_confidence = self._json is not None and sampling.confidence is not False

    def complete(self, allowed_logprobs: list[float], reply: Reply) -> Reply:
        if self._boxes:
            reply = replace(reply, boxes=self._boxes.read(reply.text))
        if not self._json or reply.tool_calls or reply.finish_reason == "cancelled":
            return reply
        return replace(reply, **self._read_json(reply, self._json, allowed_logprobs))

    def _read_json(self, reply: Reply, asked: JsonConstraint, logprobs: list[float]) -> dict[str, Any]:
        if reply.finish_reason == "length":  # even if the text is JSON: 12 may be the start of 125
            return {"notices": [*reply.notices, _CUT_OFF["length"]]}
        try:
            found = {"parsed": json.loads(reply.text)}
        except json.JSONDecodeError:
            return {"notices": [*reply.notices, _CUT_OFF["stop"]]}
        except (ValueError, RecursionError) as error:  # thousands of digits, or of levels
            return {"notices": [*reply.notices, f"Python cannot read the reply's JSON: {one_line(error)}."]}
        if self.gives_confidence:
            found["confidence"] = field_confidence(reply.text, list(map(self._token_bytes, reply.token_ids)), logprobs)
        if asked.model:
            try:
                found["parsed"] = asked.model.model_validate_json(reply.text)
            except ValueError as error:  # a validator of its own, of which the schema says nothing
                notice = f"{asked.model.__name__} rejects the reply: {' '.join(str(error).split()):.300}"
                found |= {"parsed": None, "notices": [*reply.notices, notice]}
        return found
