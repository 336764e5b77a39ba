"""A job's files: the records, the journal beside them, and the guard against overwriting what is not the job's.

The records' file holds nothing but records. The journal, FILE.job, is JSONL too, and is only ever appended to. After
its first line, an entry is one of:

    {"job": {...}}             what decides the answers, from here on
    {"id": ..., "stamp": ...}  the content from which that record was read
    {"wrote": SHA-256}         a CSV or Markdown file that the job may replace

A record is written before its entry, and counts only with it. So a run may end at any byte of either file.
"""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import RequestError
from .records import LINE_START, Record

_HEADER = b'{"format": "vergence batch journal", "version": 1}\n'
_ELSEWHERE = "Name another file, or delete it."


class Output:
    """Holds a lock from the start until `close`. Iterating gives the records, in the file's order."""

    def __init__(self, path: str | os.PathLike[str], job: Mapping[str, Any]) -> None:
        """`job` names, in a user's words, each thing that must be as it was for the records that are there."""
        self._name, self.path = os.fspath(path), Path(path).expanduser().resolve()
        self.journal_path = self.path.with_name(f"{self.path.name}.job")
        self.stamps: dict[str, str] = {}
        self._job = json.loads(json.dumps(job, default=repr))
        self._earlier_job: dict[str, Any] | None = None
        self._records: BinaryIO
        self._is_tidy = True  # whether the file holds whole lines alone, and each id once
        self._written: set[str] = set()
        self._offsets: dict[str, int] = {}
        self._open: list[BinaryIO] = []
        try:
            with _writing(self._name):
                self._take_over()
        except BaseException:
            self.close()
            raise

    @property
    def ids(self) -> list[str]:
        return list(self._offsets)

    def __iter__(self) -> Iterator[Record]:
        return self.records(self.ids)

    def records(self, ids: Iterable[str]) -> Iterator[Record]:
        return map(Record.from_line, self._lines(ids))

    def append(self, record: Record, stamp: str) -> None:
        with _writing(self._name):
            offset = self._records.seek(0, os.SEEK_END)
            _write_all(self._records, record.line())
            self._offsets[record.id] = offset
            self._note({"id": record.id, "stamp": stamp})

    def keep(self, ids: list[str]) -> None:
        """Leaves those records alone in the file, in that order."""
        if ids == self.ids and self._is_tidy:
            return
        offsets = {}
        with _writing(self._name):
            with _replacing(self.path) as file:
                for record_id, line in zip(ids, self._lines(ids), strict=True):
                    offsets[record_id] = file.tell()
                    file.write(line)
            self._records.close()
            self._records, self._offsets, self._is_tidy = self._opened(self.path), offsets, True

    def check_replaceable(self, path: Path) -> None:
        """Raises unless the file is new, or is just as this job wrote it."""
        if path.resolve() in (self.path, self.journal_path):
            raise RequestError(f"{path} is where the records go. Name another file.")
        with _writing(path):
            if path.exists() and not (path.is_file() and (not path.stat().st_size or _digest(path) in self._written)):
                raise RequestError(f"{path} exists, and is not as this job wrote it. Move it, or write elsewhere.")
            if not os.access(folder := next(one for one in path.absolute().parents if one.exists()), os.W_OK):
                raise RequestError(f"{path} cannot be written: {folder} is read-only.")
            if not folder.is_dir():
                raise RequestError(f"{path} cannot be written: {folder} is not a folder.")

    @contextmanager
    def exporting(self, path: Path) -> Iterator[BinaryIO]:
        """The file appears whole or not at all."""
        self.check_replaceable(path)
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with _replacing(path.resolve()) as file:
                yield file
                file.flush()
                if (digest := _digest(Path(file.name))) not in self._written:
                    self._written.add(digest)
                    self._note({"wrote": digest})

    def close(self) -> None:
        while self._open:
            self._open.pop().close()

    def _take_over(self) -> None:
        if sys.platform == "win32":  # which has no flock, and cannot replace a file that is open
            raise RequestError("A job cannot keep its records in a file on Windows. Use WSL 2.", "out")
        import fcntl

        if self._name == "-" or ((named := Path(self._name).expanduser()).exists() and not named.is_file()):
            raise RequestError(
                f"{self._name} is not a plain file, which a job needs to resume. Name one, such as records.jsonl.",
                "out",
            )
        if self.path.exists() and self.path.stat().st_size and not self.journal_path.exists():
            cause = f"{self._name} exists, and is not a job's own: there is no {self.journal_path.name} beside it."
            raise RequestError(f"{cause} {_ELSEWHERE}", "out")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._journal = self._opened(self.journal_path)
        try:
            fcntl.flock(self._journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RequestError(
                f"Another job is writing {self._name}. Wait for it, or name another file.", "out"
            ) from None
        self._read_journal()
        self._records = self._opened(self.path)
        earlier = self._earlier_job or {}
        differences = [name for name in earlier | self._job if _text(earlier, name) != _text(self._job, name)]
        if self._read_records() and differences:
            raise RequestError(f"{self._how_it_differs(differences[0])} {_ELSEWHERE}", "out")
        if differences:
            self.stamps.clear()
            self._note({"job": self._job})

    def _read_journal(self) -> None:
        with self.journal_path.open("rb") as file:
            if not _HEADER.startswith(first := file.readline(len(_HEADER))):
                raise RequestError(
                    f"{self.journal_path} is not a journal that this version can read. Move it away.", "out"
                )
            size = len(first)
            for line in file:
                try:
                    entry = json.loads(line if line.endswith(b"\n") else b"")
                except ValueError:  # where a run ended
                    break
                size += len(line)
                if "job" in entry:
                    self._earlier_job = entry["job"]
                    self.stamps.clear()
                elif "wrote" in entry:
                    self._written.add(entry["wrote"])
                else:
                    self.stamps[entry["id"]] = entry["stamp"]
        self._journal.truncate(size)
        _write_all(self._journal, _HEADER[len(first) :])

    def _read_records(self) -> bool:
        """Whether any is an answer."""
        answered, offset = False, 0
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                is_whole = line.endswith(b"\n")
                try:
                    record = Record.from_line(line)
                    self._is_tidy &= is_whole and record.id not in self._offsets
                    self._offsets[record.id], answered = offset, answered or not record.error
                except ValueError:
                    # A power cut can leave zeros where the last bytes should be.
                    is_torn = not is_whole and LINE_START.startswith(line.rstrip(b"\0")[: len(LINE_START)])
                    if line.strip() and not is_torn:
                        cause = f"Line {number} of {self._name} is not a record, so the file is not a job's own."
                        raise RequestError(f"{cause} {_ELSEWHERE}", "out") from None
                    self._is_tidy = False
                offset += len(line)
        return answered

    def _how_it_differs(self, name: str) -> str:
        if self._earlier_job is None:
            return f"{self.journal_path.name} does not say how {self._name} was made."
        before = _text(self._earlier_job, name)
        shown = before if len(before) <= 200 else f"see {self.journal_path.name}"
        return f"{self._name} was made with another {name} ({shown})."

    def _lines(self, ids: Iterable[str]) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            for record_id in ids:
                file.seek(self._offsets[record_id])
                yield file.readline().rstrip() + b"\n"

    def _note(self, entry: Mapping[str, Any]) -> None:
        _write_all(self._journal, f"{json.dumps(entry)}\n".encode())

    def _opened(self, path: Path) -> BinaryIO:
        self._open.append(file := path.open("ab", buffering=0))
        return file


@contextmanager
def _writing(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "The records so far are safe; put that right, and run the job again."
        raise RequestError(f"{name} cannot be written: {error.strerror}. {remedy}", "out") from error


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    draft = path.with_name(f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}.vergence-draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _write_all(file: BinaryIO, data: bytes) -> None:
    """A disk that is nearly full takes a part, and reports the error only for the rest."""
    while data:
        data = data[file.write(data) :]


def _text(job: Mapping[str, Any], name: str) -> str:
    """Compared as text, since the order of a schema's properties is that of the reply's."""
    return json.dumps(job[name], ensure_ascii=False) if name in job else "none"


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
