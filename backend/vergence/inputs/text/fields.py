"""Checks on the fields of messages and of the options beside them."""

import json
from collections.abc import Mapping
from typing import Any

from ...errors import RequestError

_INERT = ("cache_control", "prompt_cache_breakpoint", "provider_specific_fields")  # wherever they stand
_MOST_NAMED = 20
_MOST_DEPTH = 64


class FieldChecker:
    """Gathers the fields that are not supported, so that one refusal names them all."""

    def __init__(self) -> None:
        self._named: list[str] = []
        self._others = 0

    def only(self, given: Mapping[str, Any], known: tuple[str, ...], where: str) -> None:
        """Empty fields pass, since clients send a reply back with `"audio": null` and the like."""
        for key, value in given.items():
            if key in known or key in _INERT or value is None or (isinstance(value, list) and not value):
                continue
            if len(self._named) < _MOST_NAMED:
                self._named.append(f"{where}.{key!s:.60}")
            else:
                self._others += 1

    def refuse_unsupported(self) -> None:
        if self._named:
            *some, last = self._named + [f"{self._others:,} more"] * bool(self._others)
            names = f"{', '.join(some)} and {last} are" if some else f"{last} is"
            raise RequestError(f"{names} not supported.", self._named[0])


def text_field(given: Mapping[str, Any], key: str, where: str) -> str | None:
    if not isinstance(value := given.get(key), str | None):
        raise RequestError(f"{where}.{key} must be a string.", f"{where}.{key}")
    return value


def flag(value: Any, name: str, default: bool) -> bool:
    if not isinstance(value, bool | None):
        raise RequestError(f"{name} must be true or false, not {value!r:.60}.", name)
    return default if value is None else value


def pixel_count(value: Any, name: str) -> int | None:
    if value is not None and (type(value) is not int or value < 1):
        raise RequestError(f"{name} must be a whole number of at least 1, not {value!r:.60}.", name)
    return value


def json_text(value: Any, where: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{where} must be plain JSON data: {error}.", where) from error


def json_value(text: str, where: str) -> Any:
    """Shallow enough for code that walks it by recursion, as templates do."""
    try:
        level = [value := json.loads(text)]
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{where} is not JSON: {error}.", where) from error
    for _ in range(_MOST_DEPTH):
        inner = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        if not (level := [item for items in inner for item in items]):
            return value
    raise RequestError(f"{where} is nested more than {_MOST_DEPTH} deep.", where)
