"""A checkpoint as it will be once it is mended.

Each check that can mend its finding does so here, in memory, and later checks see the result. So one fault does not
hide the next, and `prepare` has only to write the draft out.
"""

import functools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vergence import SetupError
from vergence.inspection import PREPARE, Checkpoint, Fields, StoredTensor

from .findings import Finding, Level
from .values import Weight


class AlreadyReported(SetupError):
    """A check needs a file that an earlier one has set aside."""


@dataclass
class Inventory:
    """What is known of the files of weights."""

    files: list[str] = field(default_factory=list)  # those that hold the draft's tensors
    remote: dict[str, int] = field(default_factory=dict)  # the sizes of those that are still on the hub
    unseen: set[str] = field(default_factory=set)  # tensors that the index places in files that could not be read
    named: bool = True  # whether every tensor's name is known
    damaged: set[str] = field(default_factory=set)
    whole: bool = True  # whether every file is here, and whole


class Draft(Checkpoint):
    def __init__(
        self, name: str, revision: str | None = None, chat_template: str | None = None, model_impl: str = "auto"
    ) -> None:
        super().__init__(name, revision, chat_template, model_impl=model_impl)
        self.findings: list[Finding] = []
        self.changes: list[str] = []
        self.files: dict[str, Path | bytes | None] = {}  # where it differs from the source; None: left out
        self.overlaid: set[str] = set()
        self.unreadable: set[str] = set()  # reported already, and treated as missing from then on
        self.faulty: set[str] = set()  # JSON files with a setting that was reported
        self.weights: dict[str, Weight] = {}
        self.inventory = Inventory()
        self._parsed: dict[str, Fields] = {}

    @property
    def config(self) -> Fields:
        return self.fields("config.json")

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        return {name: replace(weight.stored, dtype=weight.dtype) for name, weight in self.weights.items()}

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "error"]

    def has(self, file: str) -> bool:
        return self.files[file] is not None if file in self.files else super().has(file)

    def glob(self, pattern: str) -> list[str]:
        added = [file for file in self.files if Path("/", file).match(f"/{pattern}")]
        return sorted(filter(self.has, {*super().glob(pattern), *added}))

    def path(self, file: str) -> Path:
        return content if isinstance(content := self.files.get(file), Path) else super().path(file)

    def read(self, file: str) -> bytes:
        return content if isinstance(content := self.files.get(file), bytes) else super().read(file)

    def fields(self, file: str, optional: bool = False) -> Fields:
        if not self.has(file):
            return super().fields(file, optional)
        if file not in self._parsed:
            self._parsed[file] = replace(super().fields(file), report=functools.partial(self._report_setting, file))
        return self._parsed[file]

    def stub_fault(self, file: str) -> SetupError | None:
        if file in self.unreadable and not self.has(file):
            return AlreadyReported(file)
        return super().stub_fault(file) if isinstance(self.files.get(file, self.folder), Path) else None

    def top_files(self) -> list[str]:
        """Also the links that lead nowhere."""
        names = {entry.name for entry in self.folder.iterdir() if not entry.is_dir()}
        left_out = {name for name, content in self.files.items() if content is None}
        return sorted(name for name in (names | self.files.keys()) - left_out if "/" not in name)

    def put(self, file: str, content: Path | bytes | dict[str, Any] | None) -> None:
        self.files[file] = json_bytes(content) if isinstance(content, dict) else content
        self._parsed.pop(file, None)

    def overlay(self, folder: Path) -> None:
        for file, path in walk(folder):
            self.put(file, path)
            self.overlaid.add(file)

    def add(self, level: Level, message: str, remedy: str = "") -> None:
        self.record(Finding(level, message, remedy))

    def record(self, finding: Finding) -> None:
        if finding not in self.findings:
            self.findings.append(finding)

    def report(self, error: SetupError) -> None:
        if not isinstance(error, AlreadyReported):
            self.record(Finding.of(error))

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except SetupError as error:
            self.report(error)

    def mended(self, level: Level, message: str, change: str) -> None:
        """A finding that the caller has just mended in the draft."""
        self.record(Finding(level, message, PREPARE, fixable=True))
        self.changes.append(change)

    def mend_json(self, level: Level, message: str, file: str, values: dict[str, Any], change: str) -> None:
        """A file from --overlay is the user's last word."""
        if file in self.overlaid:
            self.add(level, message, f"Edit the overlay's {file}.")
        else:
            self.put(file, values)
            self.mended(level, message, change)

    def set_aside(self, file: str, finding: Finding) -> None:
        self.record(finding)
        self.unreadable.add(file)
        self.put(file, None)

    def _report_setting(self, file: str, error: SetupError) -> None:
        self.faulty.add(file)
        self.report(error)


def json_bytes(values: dict[str, Any]) -> bytes:
    return (json.dumps(values, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def everywhere(config: dict[str, Any], **settings: Any) -> dict[str, Any]:
    """`config` with those of `settings` changed that it has, in its sections too."""
    return {
        key: everywhere(value, **settings) if key.endswith("_config") and isinstance(value, dict)
        else settings.get(key, value)
        for key, value in config.items()
    }  # fmt: skip


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[str, Path]]:
    """The files below `folder`, through links, without the hidden ones of Git and of the hub's client."""
    if (real := folder.resolve()) in above or any(place.is_relative_to(real) for place in above):
        return  # a link back up
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if os.path.isdir(path):
            yield from ((f"{path.name}/{file}", found) for file, found in walk(path, (*above, real)))
        else:
            yield path.name, path
