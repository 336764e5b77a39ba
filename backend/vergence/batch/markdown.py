"""Records as Markdown: one file for each document."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from ..errors import RequestError, one_line
from .items import split_id
from .records import Record

_DOCTAGS = re.compile(r"\s*(<doctag>|<\w+><loc_[0-9]+>)")
_LONGEST_NAME = 240  # bytes


def markdown_files(ids: Iterable[str], folder: Path) -> dict[Path, list[str]]:
    """The ids that go into each file. scans/a.pdf becomes scans/a.md, or scans/a.pdf.md if a.png is there too."""
    documents: dict[str, list[str]] = {}
    for item_id in ids:
        documents.setdefault(split_id(item_id)[0], []).append(item_id)
    stems = {document: os.path.splitext(document)[0] for document in documents}
    uses = Counter(name.casefold() for document, stem in stems.items() for name in {document, stem})
    return {
        folder / f"{_inside(stem if uses[stem.casefold()] == 1 else document)}.md": documents[document]
        for document, stem in stems.items()
    }


def to_markdown(pages: Iterable[Record]) -> bytes:
    """A page that is missing or cut off is marked by a comment."""
    return ("\n\n".join(filter(None, map(_page, pages))) + "\n").encode(errors="replace")


def _page(record: Record) -> str:
    page = split_id(record.id)[1]
    name, text = f"Page {page}" if page else "This", record.text or ""
    if record.error:
        return _comment(f"{name} was not read. {record.error}")
    if record.json is not None:
        return f"```json\n{text}\n```"
    text = _from_doctags(text) if _DOCTAGS.match(text) else text.strip()
    return f"{text}\n\n{_comment(f'{name} was cut off here.')}" if record.finish_reason == "length" else text


def _from_doctags(text: str) -> str:
    try:
        from docling_core.types.doc import DoclingDocument
        from docling_core.types.doc.document import DocTagsDocument
    except ImportError as error:
        remedy = "Install it with `pip install docling-core`, and run the job again; the records are kept."
        raise RequestError(f"Turning DocTags into Markdown needs docling-core. {remedy}", "markdown") from error
    try:
        tags = DocTagsDocument.from_doctags_and_image_pairs([text], None)
        return DoclingDocument.load_from_doctags(tags).export_to_markdown()
    except Exception as error:  # a model can write anything
        return _comment(f"docling-core could not read these DocTags: {one_line(error)}")


def _comment(text: str) -> str:
    return f"<!-- {text.replace('-->', '->')} -->"


def _inside(name: str) -> str:
    """A request's id may be any text, but its file must lie in the folder."""
    parts = name.split("/")
    if all(
        part.strip(".") and "\0" not in part and len(part.encode(errors="replace")) <= _LONGEST_NAME for part in parts
    ):
        return name
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:60]}-{digest[:12]}"
