"""What a check reports."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any, Literal

from vergence import SetupError
from vergence.inspection import CORRECT

# An error stops Vergence. With a warning it runs, but another tool may not, or not alike. A note is harmless.
Level = Literal["error", "warning", "note"]
LEVELS: tuple[Level, ...] = ("error", "warning", "note")
_REPORT_VERSION = 1


@dataclass(frozen=True)
class Finding:
    level: Level
    message: str
    remedy: str = ""
    fixable: bool = False  # `prepare` mends it

    @classmethod
    def of(cls, error: SetupError) -> "Finding":
        return cls("error", error.cause, error.remedy or CORRECT)

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}".strip()


@dataclass(frozen=True)
class Memory:
    """What the rank that needs most takes on a GPU, in bytes."""

    dtype: str
    tp: int
    weights: int
    working: int  # with the largest image that the checkpoint asks for
    context: int  # tokens
    kv_cache: int  # for one such context


@dataclass(frozen=True)
class Report:
    model: str
    family: str | None
    findings: list[Finding]  # the gravest first
    memory: Memory | None

    @property
    def ok(self) -> bool:
        return all(finding.level != "error" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {"version": _REPORT_VERSION, "ok": self.ok, **asdict(self)}

    def __str__(self) -> str:
        lines = [f"{self.model} ({self.family})" if self.family else self.model]
        for finding in self.findings:
            lines += [
                f"{finding.level:8}{finding.message}",
                *([f"{'':8}-> {finding.remedy}"] if finding.remedy else []),
            ]
        levels = [finding.level for finding in self.findings]
        return "\n".join([*lines, ", ".join(counted(levels.count(level), level) for level in LEVELS) + "."])


def some_of(names: Collection[str], most: int = 3) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(list(names)[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(faults: list[Finding]) -> str:
    """For an exception's message."""
    if len(faults) == 1:
        return str(faults[0])
    return "\n- ".join([f"There are {len(faults)} faults:", *map(str, faults)])
