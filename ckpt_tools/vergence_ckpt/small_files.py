"""Whether the small files that a loader reads are really there, and can be read."""

import os
from pathlib import Path

from vergence.errors import SetupError

from .draft import Draft
from .findings import Finding

_JSON = [
    *("config.json", "origin_config.json", "generation_config.json", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
]
_TEXT = ["chat_template.jinja", "merges.txt"]
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def check_small_files(draft: Draft) -> None:
    for file in [*_JSON, *_TEXT, "tokenizer.model"]:
        check_file(draft, file)
    if draft.has("config.json") or "config.json" in draft.unreadable:
        return
    if draft.has("adapter_config.json"):
        remedy = "Merge it into its base model: `vergence prepare BASE OUT --lora THIS_FOLDER`."
        draft.add("error", f"{draft.name} has no config.json: it holds an adapter, not a model.", remedy)
    else:
        draft.add("error", f"{draft.name} has no config.json.", "Copy it from the original checkpoint.")


def check_file(draft: Draft, file: str) -> None:
    """A file that is not there is no fault here."""
    if fault := hollow(file, draft.path(file)):
        draft.set_aside(file, fault)
    elif draft.has(file):
        try:
            _read(draft, file)
        except SetupError as error:
            draft.set_aside(file, Finding.of(error))


def hollow(file: str, path: Path) -> Finding | None:
    """The fault of a file that stands in for its content."""
    if path.is_symlink() and not os.path.exists(path):
        message = f"{file} is a link to {path.readlink()}, which is not there."
        return Finding("error", message, "Download it again. To move a folder out of the hub's cache, use `cp -L`.")
    if not path.is_file():
        return None
    try:
        with path.open("rb") as opened:
            start = opened.read(len(_LFS_POINTER))
    except OSError as error:
        return Finding("error", f"{file} cannot be opened: {error.strerror}.", "Check its permissions.")
    if start == _LFS_POINTER:
        return Finding("error", f"{file} is a Git LFS pointer, not the file itself.", "Run `git lfs pull`.")
    return None if start else Finding("error", f"{file} is empty.", "Download it again.")


def _read(draft: Draft, file: str) -> None:
    """Vergence reads a file as any editor saves it. transformers does not, so the copy gets plain UTF-8."""
    if file.endswith(".json"):
        plain: bytes | dict[str, object] = draft.fields(file).values
        start = draft.read(file)[:2]
        odd = not start.isascii() or b"\0" in start
    elif file in _TEXT:
        plain = draft.text(file).encode()
        odd = plain != draft.read(file)
    else:
        return
    if odd:
        draft.put(file, plain)
        draft.changes.append(f"Save {file} as plain UTF-8.")
