"""Asks an OpenAI-compatible server, and reads as much as it shows."""

import base64
import io
import math
import os
import time
from dataclasses import dataclass
from typing import Any

import httpx

from ..errors import ComparisonError, one_line
from .question import Question
from .report import Comparison

KEY_VARIABLE = Comparison.KEY_VARIABLE
_TIMEOUT = httpx.Timeout(600, connect=10)


@dataclass(frozen=True)
class Answer:
    text: str
    seconds: float
    ended: bool  # of its own accord, not at the limit
    prompt_tokens: int | None
    prompt_token_ids: list[int] | None
    token_ids: list[int] | None
    logprobs: list[float] | None


def ask(url: str, model: str, question: Question) -> Answer:
    """Asks for all that a server might show, and for less each time that it refuses."""
    pictures = iter(question.pictures)

    def part(given: object) -> dict[str, Any]:
        if isinstance(given, str):
            return {"type": "text", "text": given}
        next(pictures).save(file := io.BytesIO(), "PNG", compress_level=1)
        return {
            "type": "image_url",
            "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
        }

    messages = [{"role": turn.role, "content": list(map(part, turn.parts))} for turn in question.turns]
    body = {"model": model, "messages": messages, "max_tokens": question.max_tokens, "temperature": 0}
    headers = {"authorization": f"Bearer {key}"} if (key := os.environ.get(KEY_VARIABLE)) else {}
    base = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    try:
        beyond_openai = {"return_token_ids": True, "repetition_penalty": question.repetition_penalty}
        for wishes in ({"logprobs": True} | beyond_openai, {"logprobs": True}, {}):
            began = time.perf_counter()
            response = httpx.post(f"{base}/v1/chat/completions", json=body | wishes, headers=headers, timeout=_TIMEOUT)
            if response.status_code not in (400, 422):
                break
        if not response.is_success:
            hint = {401: f" Put its key in {KEY_VARIABLE}.", 404: " Check the address and --endpoint-model."}
            words = " ".join(response.text.split())[:300]
            raise ComparisonError(
                f"The server answered {response.status_code}: {words}{hint.get(response.status_code, '')}"
            )
        return _read(response.json(), time.perf_counter() - began, question.max_tokens)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ComparisonError(f"The server cannot be reached: {one_line(error)}. Check --endpoint.") from error
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ComparisonError("The server's reply is not an OpenAI chat completion.") from error


def _read(reply: dict[str, Any], seconds: float, limit: int) -> Answer:
    def numbers(values: Any, kind: type) -> Any:
        return list(map(kind, values)) if values else None

    choice, usage = reply["choices"][0], reply.get("usage") or {}
    content = choice["message"].get("content") or ""
    text = content if isinstance(content, str) else "".join(part["text"] for part in content)
    text.encode()  # JSON can hold half of a surrogate pair
    logprobs = numbers([entry["logprob"] for entry in (choice.get("logprobs") or {}).get("content") or []], float)
    if logprobs and not all(map(math.isfinite, logprobs)):
        raise ComparisonError(
            "No verdict: the server's log-probabilities are not finite. Run it in bfloat16 or float32."
        )
    return Answer(
        text=text,
        seconds=seconds,
        ended=choice.get("finish_reason") == "stop" and int(usage.get("completion_tokens") or 0) < limit,
        prompt_tokens=int(usage.get("prompt_tokens") or 0) or None,
        prompt_token_ids=numbers(reply.get("prompt_token_ids"), int),
        token_ids=numbers(choice.get("token_ids"), int),
        logprobs=logprobs,
    )
