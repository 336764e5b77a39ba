"""Reads the values that the answers should have: a table as a spreadsheet saves it, or JSONL."""

import csv
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from ..batch.records import Record
from ..batch.tables import heading
from ..errors import RequestError

Values = dict[str, Any]  # by a field's heading in a batch job's table, such as `items.0.price`
_NO_VALUES = {"", "id", "confidence", "finish_reason", "error"}  # so that a corrected table of `batch` serves as it is
_TITLE_LINES = 10  # that may stand above a table's head
_ERROR_CELL = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")


def read_expected(path: Path) -> dict[str, Values]:
    """By `plain_id`. An empty cell is a value that nobody knows, and is left out."""
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        _refuse(path, f'cannot be read as UTF-8 text ({error}). In a spreadsheet, save it as "CSV UTF-8"')
    expected: dict[str, Values] = {}
    for line, row in (_json_rows if text.lstrip().startswith("{") else _table_rows)(path, text):
        values = {name: value for name, value in row.items() if name.lower() not in _NO_VALUES and value != ""}
        if not (name := plain_id(str(row.get("id", "")))) and values:
            _refuse(path, f"has no id in its line {line}")
        if broken := [value for value in values.values() if _ERROR_CELL.fullmatch(str(value))]:
            _refuse(path, f"has a spreadsheet's error, {broken[0]}, in its line {line}")
        if values and expected.setdefault(name, values) != values:
            _refuse(path, f"gives {name!r} other values in its line {line} than before")
    return expected or _refuse(path, "holds no values. It needs a column `id`, and one for each field")


def plain_id(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip().replace("\\", "/"))


def _table_rows(path: Path, text: str) -> Iterator[tuple[int, Values]]:
    for delimiter in ",;\t":  # which of them depends on the spreadsheet's language
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            heads = (["id" if name.strip().lower() == "id" else name.strip() for name in row] for row in rows)
            if names := next((head for head in itertools.islice(heads, _TITLE_LINES + 1) if "id" in head), None):
                break
        except csv.Error:
            continue
    else:
        _refuse(path, "has no column `id`. It must be a table, or have one JSON object on each line")
    if twice := [name for name in names if name and names.count(name) > 1]:
        _refuse(path, f"has two columns {twice[0]!r}")
    try:
        for cells in rows:
            if any(cell.strip() for cell in cells[len(names) :]):
                _refuse(path, f"has more cells in its line {rows.line_num} than columns. Put a {delimiter!r} in quotes")
            yield rows.line_num, {name: _unguarded(cell.strip()) for name, cell in zip(names, cells, strict=False)}
    except csv.Error as error:
        _refuse(path, f"is no sound table from its line {rows.line_num} on ({error})")


def _json_rows(path: Path, text: str) -> Iterator[tuple[int, Values]]:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            row = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError) as error:
            _refuse(path, f"is not JSON in its line {number} ({error})")
        if not isinstance(row, dict):
            _refuse(path, f"has no object in its line {number}")
        name, fields = row.pop("id", ""), row.get("json")
        if fields is None:
            fields = {} if "text" in row else row
        values = {heading(pointer): value for pointer, value in Record("", json=fields or None).fields().items()}
        yield number, {"id": name} | (values or {"text": row.get("text") or ""})


def _unguarded(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from taking it for a formula."""
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@")) else cell


def _refuse(path: Path, words: str) -> NoReturn:
    raise RequestError(f"{path} {words}.", "expected")
