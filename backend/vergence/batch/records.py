"""What a job gives for each item, and what it counts."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ..structured.confidence import DOUBTFUL

VERSION = 1
LINE_START = b'{"version": %d, "id": ' % VERSION
_ALWAYS = ("id", "text", "json", "confidence", "finish_reason", "image_tokens", "notices", "error")
_IF_ANY = ("reread", "reasoning", "tool_calls", "boxes", "logprobs")
_LINE_BREAKS = "\x85\u2028\u2029"  # JSON allows them in a string, but some readers end a line there


@dataclass(frozen=True)
class Record:
    id: str
    text: str | None = None
    json: Any = None  # the reply's value, under a schema
    confidence: dict[str, float] | None = None  # by JSON pointer
    finish_reason: str | None = None
    image_tokens: int = 0  # of both readings, if there were two
    notices: list[str] = field(default_factory=list)
    error: str | None = None
    reread: bool = False
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None  # as in OpenAI's API
    boxes: list[dict[str, Any]] | None = None
    logprobs: list[dict[str, Any]] | None = None
    # Where it came from, which is no part of its line:
    path: str | None = field(default=None, compare=False)
    page: int | None = field(default=None, compare=False)

    @classmethod
    def from_line(cls, line: bytes) -> "Record":
        """Raises `ValueError` for a line that is no record of this version."""
        values = json.loads(line)
        if not isinstance(values, dict) or values.get("version") != VERSION or not values.keys() >= set(_ALWAYS):
            raise ValueError("not a record")
        return cls(**{name: values[name] for name in (*_ALWAYS, *_IF_ANY) if name in values})

    def line(self) -> bytes:
        """Its line of JSONL, with the newline."""
        names = (*_ALWAYS, *(name for name in _IF_ANY if getattr(self, name)))
        text = json.dumps({"version": VERSION} | {name: getattr(self, name) for name in names}, ensure_ascii=False)
        for character in _LINE_BREAKS:
            text = text.replace(character, f"\\u{ord(character):04x}")
        return f"{text}\n".encode(errors="backslashreplace")  # a file's name need not be Unicode

    @property
    def least_confidence(self) -> float | None:
        return min(self.confidence.values()) if self.confidence else None

    def is_below(self, confidence: float) -> bool:
        return any(value < confidence for value in (self.confidence or {}).values())

    def fields(self) -> dict[str, Any]:
        """Each leaf of `json`, by its pointer, as in `confidence`."""
        return {} if self.json is None else dict(_leaves(self.json, ""))


@dataclass(frozen=True)
class BatchProgress:
    """The counts include what earlier runs did."""

    total: int
    skipped: int = 0  # files that are hidden or not media
    done: int = 0  # without an error; the next four are among these
    cut_off: int = 0
    doubtful: int = 0
    reread: int = 0
    resumed: int = 0  # by an earlier run
    failed: int = 0
    seconds: float = 0.0  # of this run, since its engine was ready

    @property
    def finished(self) -> int:
        return self.done + self.failed

    @property
    def rate(self) -> float | None:
        """Items a second. Failures take no time, and would flatter it."""
        return (self.done - self.resumed) / self.seconds if self.seconds and self.done > self.resumed else None

    @property
    def seconds_left(self) -> float | None:
        return (self.total - self.finished) / self.rate if self.rate else None

    def counting(self, record: Record) -> "BatchProgress":
        if record.error:
            return replace(self, failed=self.failed + 1)
        return replace(
            self,
            done=self.done + 1,
            cut_off=self.cut_off + (record.finish_reason == "length"),
            doubtful=self.doubtful + record.is_below(DOUBTFUL),
            reread=self.reread + record.reread,
        )

    def __str__(self) -> str:
        counts = {"done": self.done, "failed": self.failed, "cut off": self.cut_off, "doubtful": self.doubtful}
        further = {"read again": self.reread, "from an earlier run": self.resumed, "left": self.total - self.finished}
        counts |= {name: count for name, count in further.items() if count}
        skipped = f" Skipped {self.skipped:,} hidden or not media." if self.skipped else ""
        listed = ", ".join(f"{count:,} {name}" for name, count in counts.items())
        return f"{self.total:,} item{'s' * (self.total != 1)}: {listed}.{skipped}"


def _leaves(value: Any, pointer: str) -> Iterator[tuple[str, Any]]:
    if not (value and isinstance(value, dict | list)):
        yield pointer, value
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(inner, f"{pointer}/{str(key).replace('~', '~0').replace('/', '~1')}")
