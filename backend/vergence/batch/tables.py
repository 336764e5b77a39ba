"""Records as a CSV that a spreadsheet opens right."""

import codecs
import csv
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any, BinaryIO

from .records import Record

_OWN_COLUMNS = ("id", "text", "confidence", "finish_reason", "error")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+([.,][0-9]+)*")

_Tree = dict[str | None, Any]  # the key None marks where a leaf ends


def write_csv(records: Iterable[Record], file: str | os.PathLike[str] | BinaryIO) -> None:
    """A row for each record and a column for each field, such as `items.0.price`, with the least confidence."""
    records = list(records) if isinstance(records, Iterator) else records  # they are gone through twice
    tree: _Tree = {}
    has_text = False
    for record in records:
        has_text |= record.json is None and bool(record.text)
        for pointer, value in record.fields().items():
            branch = tree
            for step in pointer.split("/")[1:]:
                branch = branch.setdefault(step, {})
            if value not in ([], {}):
                branch[None] = pointer
    pointers = list(_columns(tree))
    with open(file, "wb") if isinstance(file, str | os.PathLike) else nullcontext(file) as content:
        # Without the byte-order mark, Excel would not take it for UTF-8.
        table = csv.writer(codecs.getwriter("utf-8-sig")(content, "backslashreplace"))
        ending = [*["text"] * has_text, *["confidence"] * bool(tree), "finish_reason", "error"]
        table.writerow(["id", *map(_cell, map(heading, pointers)), *ending])
        for record in records:
            fields, least = record.fields(), record.least_confidence
            own = {
                "text": record.text if record.json is None else None,
                "confidence": None if least is None else round(least, 3),
                "finish_reason": record.finish_reason,
                "error": record.error,
            }
            table.writerow(map(_cell, [record.id, *map(fields.get, pointers), *map(own.get, ending)]))


def _columns(tree: _Tree) -> Iterator[str]:
    """Depth first, so that a list's later entries stay beside its first."""
    for step, branch in tree.items():
        yield from [branch] if step is None else _columns(branch)


def heading(pointer: str) -> str:
    name = ".".join(step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:])
    return f"json.{name}" if name in _OWN_COLUMNS else name or "json"


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value in (None, [], {}) else json.dumps(value)
    return f"'{value}" if _FORMULA.match(value) and not _NEGATIVE_NUMBER.fullmatch(value) else value
