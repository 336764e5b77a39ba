"""Whether the small files that a loader reads are really there, and can be read."""

from dataclasses import replace

from vergence import SetupError
from vergence.inspection import PREPARE, PROCESSOR_SECTIONS, TEMPLATE_FILES, TOKENIZER_FILES, architecture_of

from .draft import Draft
from .findings import Finding


def check_small_files(draft: Draft) -> None:
    for file in ("config.json", "generation_config.json", *PROCESSOR_SECTIONS, *TEMPLATE_FILES, *TOKENIZER_FILES):
        check_file(draft, file)
    with draft.reporting():
        if (architecture := architecture_of(draft.config)) and architecture.original_config:
            check_file(draft, architecture.original_config)


def check_file(draft: Draft, file: str, rewritable: bool = False) -> None:
    """A file that is not there is no fault here. One that is `rewritable` holds nothing that `prepare` needs."""
    if fault := draft.stub_fault(file):
        if file not in draft.unreadable:
            draft.set_aside(file, replace(Finding.of(fault), fixable=rewritable))
    elif draft.has(file):
        try:
            _read(draft, file)
        except SetupError as error:
            draft.set_aside(file, Finding("error", error.cause, PREPARE if rewritable else error.remedy, rewritable))


def _read(draft: Draft, file: str) -> None:
    """Vergence reads a file as any editor saves it. transformers does not, so the copy gets plain UTF-8."""
    if file.endswith(".json"):
        plain: bytes | dict[str, object] = draft.fields(file).values
        start = draft.read(file)[:2]
        odd = not start.isascii() or b"\0" in start
    elif file.endswith((".jinja", ".txt")):
        plain = draft.text(file).encode()
        odd = plain != draft.read(file)
    else:
        return
    if odd:
        draft.put(file, plain)
        draft.changes.append(f"Save {file} as plain UTF-8.")
