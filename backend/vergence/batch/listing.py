"""Finds a job's items in files, folders and files of requests, and gives each its id."""

import codecs
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import RequestError
from ..inputs.files import count_pages
from ..inputs.media.documents import PDF_MARK, chosen_pages, page_ranges
from ..inputs.media.images import open_image
from ..inputs.media.sources import MediaFile
from .items import FaultyItem, FileItem, Item, RequestItem, line_digest, page_id

PathName = str | os.PathLike[str]
Inputs = PathName | Iterable[PathName] | Mapping[str, PathName]

# A file with such a name is meant as media, so it is an error if it cannot be read. Any other is told by content.
_PICTURES = re.compile(r"\.(jpe?g|jfif|png|webp|gif|avif|hei[cf]|tiff?|bmp|p[pgb]m|pdf)")
_RECORDINGS = re.compile(r"\.(mp[34]|m4[av]|mov|webm|mkv|avi|mpe?g|flv|wmv|3gp|og[gav]|opus|wav|flac|aiff?|aac|amr)")
_REQUESTS = (".jsonl", ".ndjson")


class Listing:
    """`items` are in the order in which a person would sort them. A mapping gives the ids, and holds media only."""

    def __init__(self, inputs: Inputs, pages: Any = None) -> None:
        try:
            self._ranges = page_ranges(pages)
        except RequestError as error:
            raise RequestError(f"A document {error}", "pages") from error
        self.items: dict[str, Item] = {}
        self.skipped = 0
        self.asks_prompt = False  # whether anything but requests was found
        if isinstance(inputs, Mapping):
            for name, path in inputs.items():
                self._add_file(name, os.path.abspath(path))
        else:
            self._add_paths([inputs] if isinstance(inputs, str | os.PathLike) else list(inputs))
        if not self.items:
            found = f", only {self.skipped:,} hidden or other files" if self.skipped else ""
            raise RequestError(f"The inputs hold no media and no requests{found}.", "inputs")

    def _add_paths(self, given: list[PathName]) -> None:
        paths = list(dict.fromkeys(os.path.abspath(os.path.expanduser(path)) for path in given))
        if missing := [name for name in given if not os.path.exists(os.path.expanduser(name))]:
            raise RequestError(f"There is no file or folder {os.fspath(missing[0])!r:.200}.", "inputs")
        root = os.path.commonpath([path if os.path.isdir(path) else os.path.dirname(path) for path in paths] or ["/"])
        for path in paths:
            name = os.path.relpath(path, root)
            if os.path.isdir(path):
                self._add_folder("" if path == root else f"{name}/", path, ())
            elif _suffix(path) in _REQUESTS:
                self._add_requests(name, path)
            else:
                self._add_file(name, path)

    def _add_folder(self, prefix: str, folder: str, ancestors: tuple[str, ...]) -> None:
        if (real := os.path.realpath(folder)) in ancestors:  # a link that leads back
            return
        try:
            names = sorted(os.listdir(folder), key=natural_order)
        except OSError as error:
            return self._add(FaultyItem(prefix or "./", folder, f"The folder cannot be read: {error.strerror}."))
        for name in names:
            path = os.path.join(folder, name)
            if name.startswith("."):
                self.skipped += 1
            elif os.path.isdir(path):
                self._add_folder(f"{prefix}{name}/", path, (*ancestors, real))
            elif _PICTURES.fullmatch(suffix := _suffix(name)) or _RECORDINGS.fullmatch(suffix) or _has_pictures(path):
                self._add_file(prefix + name, path)
            else:
                self.skipped += 1

    def _add_file(self, name: str, path: str) -> None:
        self.asks_prompt = True
        if _RECORDINGS.fullmatch(_suffix(name)):
            return self._add(FileItem(name, path, is_picture=False))
        try:
            count = count_pages(Path(path))
        except RequestError as error:
            return self._add(FaultyItem(name, path, f"The file {error}"))
        if count is None:
            return self._add(FileItem(name, path))
        if not (pages := chosen_pages(self._ranges, count)):
            self._add(FaultyItem(name, path, f"The document ends at page {count}, before those that were chosen."))
        for page in sorted(pages):
            self._add(FileItem(page_id(name, page), path, page))

    def _add_requests(self, name: str, path: str) -> None:
        usable = False
        for number, offset, line in _lines(path):
            try:
                custom_id = json.loads(line.decode())["custom_id"]
                if type(custom_id) not in (str, int) or custom_id == "":
                    raise KeyError
            except (ValueError, RecursionError) as error:
                fault = f"is not JSON in UTF-8: {getattr(error, 'msg', None) or getattr(error, 'reason', 'too deep')}"
            except (KeyError, TypeError):
                fault = "has no custom_id"
            else:
                if (custom_id := str(custom_id)) in self.items:
                    raise RequestError(f"Line {number} of {name} repeats the custom_id {custom_id!r:.100}.", "inputs")
                usable = True
                self._add(RequestItem(custom_id, path, offset, line_digest(line)))
                continue
            self._add(FaultyItem(f"{name}#line={number}", path, f"Line {number} {fault}."))
        if not usable:
            form = '{"custom_id": ..., "body": {"messages": ...}}'
            raise RequestError(f"{name} holds no batch request. Each line should be {form}, in UTF-8.", "inputs")

    def _add(self, item: Item) -> None:
        if self.items.setdefault(item.id, item).path != item.path:
            raise RequestError(f"Two of the inputs would have the id {item.id!r:.200}.", "inputs")


def natural_order(name: str) -> tuple[list[Any], str]:
    """Sorts 2 before 10, whatever the case."""
    parts = re.split(r"([0-9]{1,30})", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _has_pictures(path: str) -> bool:
    with suppress(RequestError, OSError):
        if os.path.isfile(path):  # opening a pipe would block
            with (file := MediaFile(Path(path))).open() as content:
                return file.head(len(PDF_MARK)) == PDF_MARK or bool(open_image(content))
    return False


def _lines(path: str) -> Iterator[tuple[int, int, bytes]]:
    """Each one that is not blank, after its number and its offset."""
    if not os.path.isfile(path):
        raise RequestError(f"{path} is not a plain file, which a batch needs in order to resume.", "inputs")
    try:
        with open(path, "rb") as file:
            offset = 0
            for number, line in enumerate(file, 1):
                offset += len(line)
                if (line := line.removeprefix(codecs.BOM_UTF8)).strip():
                    yield number, offset - len(line), line
    except OSError as error:
        raise RequestError(f"{path} cannot be read: {error.strerror}.", "inputs") from error
