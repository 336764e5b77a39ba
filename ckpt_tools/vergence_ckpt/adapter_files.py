"""Takes the tokenizer, template, processor and generation files that a trainer saved beside an adapter.

They are what the adapter was trained with. A loader knows several places for each, so the base's files that would win
over the adapter's are left out.
"""

from contextlib import suppress
from pathlib import Path

from vergence import SetupError
from vergence.inspection import (
    PROCESSOR_FILE,
    PROCESSOR_SECTIONS,
    TOKENIZER_FILE,
    TOKENIZER_FILES,
    Checkpoint,
    find_template,
    tokenizer_template,
    vocabulary_files,
)

from .draft import Draft
from .findings import some_of
from .prompts import set_template

_PROCESSOR_FILES = (PROCESSOR_FILE, *PROCESSOR_SECTIONS)


def take_adapter_files(draft: Draft, folder: Path) -> None:
    adapter = Checkpoint(str(folder))
    for fault in filter(None, map(adapter.stub_fault, (*TOKENIZER_FILES, *_PROCESSOR_FILES))):
        raise SetupError(f"In the adapter, {fault.cause}", fault.remedy)
    template = _trained_template(draft, adapter)
    _make_way_for_tokenizer(draft, adapter)
    processor = _processor_settings(draft, adapter)
    if files := list(filter(adapter.has, (*TOKENIZER_FILES, *_PROCESSOR_FILES, "generation_config.json"))):
        for file in files:
            draft.put(file, adapter.path(file))
        draft.changes.append(f"Take {some_of(files, 8)} from the adapter.")
    if processor != draft.fields(PROCESSOR_FILE, optional=True).values:
        draft.put(PROCESSOR_FILE, processor)
    if template is not None and template != _source(draft):
        set_template(draft, template)
        draft.changes.append("Store the chat template that the adapter was trained with.")


def _source(checkpoint: Checkpoint) -> str | None:
    template = find_template(checkpoint)
    return template.source if template else None


def _trained_template(draft: Draft, adapter: Checkpoint) -> str | None:
    """A tokenizer that was saved alone brings the base tokenizer's template along, which may not know images."""
    theirs, in_base = _source(adapter), tokenizer_template(draft)
    came_along = in_base and theirs == in_base.source and not any(map(adapter.has, _PROCESSOR_FILES))
    return _source(draft) if theirs is None or came_along else theirs


def _make_way_for_tokenizer(draft: Draft, adapter: Checkpoint) -> None:
    with suppress(SetupError):  # without a vocabulary of its own, it adds to the base's files
        vocabulary_files(adapter, "AutoTokenizer")
        for file in {*TOKENIZER_FILES} - {TOKENIZER_FILE, "tokenizer.model"}:
            draft.put(file, None)


def _processor_settings(draft: Draft, adapter: Checkpoint) -> dict[str, object]:
    """What processor_config.json should hold. Image and video settings are sections in it, or files of their own."""
    base, theirs = (checkpoint.fields(PROCESSOR_FILE, optional=True).values for checkpoint in (draft, adapter))
    replaced = {section for file, section in PROCESSOR_SECTIONS.items() if adapter.has(file)}
    for file, section in PROCESSOR_SECTIONS.items():
        if section in theirs:
            draft.put(file, None)
    return {key: value for key, value in base.items() if key not in replaced} | theirs
