"""Supplies a processor's missing settings, from config.json and the values that the family's publisher uses."""

from vergence import SetupError
from vergence.inspection import PROCESSOR_FILE, PROCESSOR_SECTIONS, architecture_of, family_of, own_code_of

from .draft import Draft


def supply_processor_files(draft: Draft) -> None:
    architecture, saved = architecture_of(draft.config), draft.fields(PROCESSOR_FILE, optional=True)
    for file, values in (architecture.processor_files(draft) if architecture else {}).items():
        if draft.has(file) or (file in PROCESSOR_SECTIONS and saved.section(PROCESSOR_SECTIONS[file]).values):
            continue
        is_needed = not _describable(draft)
        draft.put(file, values)
        if draft.unreadable & {file, PROCESSOR_FILE}:  # only a stand-in, so that the other checks can go on
            continue
        harm = "." if is_needed else ". Vergence does without it, but other loaders need it."
        change = f"Write {file} from config.json and the publisher's usual values."
        if own_code_of(draft) and "auto_map" not in values:
            change += " transformers also needs the processor's .py files, which --overlay can add."
        draft.mended("error" if is_needed else "warning", f"{file} is missing{harm}", change)


def _describable(draft: Draft) -> bool:
    try:
        family_of(draft)
    except SetupError:
        return False
    return True
