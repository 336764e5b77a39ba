"""Turns a line of OpenAI's batch input into messages and keywords for the engine.

The keywords are the fields' names, so the engine itself checks nearly all of a body, as it does for the API.
"""

from typing import Any

from ..errors import RequestError

_ROUTES = ("/v1/chat/completions", "/chat/completions")
# These say who asks, or how the reply is billed, kept or delivered. A record has its confidence and boxes unasked.
_INERT = {
    *("user", "metadata", "safety_identifier", "service_tier", "store", "include_obfuscation", "cache_control"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "stream", "stream_options"),
    *("confidence", "boxes"),
}
# Fields for which a record has no place, each with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "use_beam_search": (False,),
    "echo": (False,),
    "return_token_ids": (False,),
    "prompt_logprobs": (),
    "modalities": (["text"],),
    "audio": (),
    "verbosity": ("medium",),
    "functions": ([],),
    "function_call": ("none", "auto"),
}


def translate(request: dict[str, Any]) -> tuple[Any, dict[str, Any], str | None]:
    """The messages, the settings, and the model that it names."""
    if request.get("method", "POST") != "POST" or request.get("url", _ROUTES[0]) not in _ROUTES:
        asked = f"{request.get('method', 'POST')} {request.get('url')}"
        raise RequestError(f"A batch takes requests to POST {_ROUTES[0]}, not {asked:.100}.", "url")
    if not isinstance(body := request.get("body"), dict):
        raise RequestError("The request has no body.", "body")
    asked_for = {
        name: value
        for name, value in body.items()
        if value is not None and name not in _INERT and value not in _NEUTRAL.get(name, ())
    }
    if refused := [name for name in asked_for if name in _NEUTRAL]:
        raise RequestError(f"A batch does not support {', '.join(refused)}.", refused[0])
    if (length := asked_for.pop("max_completion_tokens", None)) is not None:  # noqa: SIM102
        if asked_for.setdefault("max_tokens", length) != length:
            raise RequestError("max_tokens and max_completion_tokens disagree; give one.", "max_completion_tokens")
    messages, prompt, model = (asked_for.pop(name, None) for name in ("messages", "prompt", "model"))
    if (messages is None) == (prompt is None):
        raise RequestError("Give either messages or prompt.", "messages")
    return prompt if messages is None else messages, asked_for, model
