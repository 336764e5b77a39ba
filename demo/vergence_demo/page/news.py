"""All that a page shows of the server's state is a topic, which it polls. So what it shows cannot go stale."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field

from .visitors import Visitor

Topic = Callable[[Visitor, str], Any]  # gets what follows the slash in "reply/ID", and returns JSON
_PACE_SECONDS, _HELD_SECONDS = 0.05, 1


class Poll(BaseModel):
    tags: dict[str, str] = Field(max_length=4096)  # each topic that the page follows: the tag of the value that it has
    fields: dict[str, Any] = {}


class News:
    def __init__(self, is_busy: Callable[[Visitor], bool]) -> None:
        self.topics: dict[str, Topic] = {}
        self._is_busy = is_busy

    async def answer(self, visitor: Visitor, poll: Poll) -> dict[str, Any]:
        """While work runs, the page asks again at once, and is kept waiting here until something has changed."""
        visitor, deadline = replace(visitor, fields=poll.fields), time.monotonic() + _HELD_SECONDS
        while True:
            if busy := self._is_busy(visitor):  # read first, so that the work's end is never missed
                await asyncio.sleep(_PACE_SECONDS)
            changed = await asyncio.to_thread(self._changes, visitor, poll.tags)
            if changed or not busy or time.monotonic() > deadline:
                return {"changed": changed, "busy": busy}

    def _changes(self, visitor: Visitor, tags: dict[str, str]) -> dict[str, Any]:
        changed = {}
        for name, known in tags.items():
            kind, _, argument = name.partition("/")
            value = self.topics[kind](visitor, argument) if kind in self.topics else None
            if (tag := str(hash(value if isinstance(value, str) else json.dumps(value)))) != known:
                changed[name] = {"tag": tag, "value": value}
        return changed
