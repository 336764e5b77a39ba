"""Files beside the model's own: folders that config.json only names, the speech models, and a publisher's demo."""

import zipfile
from contextlib import suppress
from pathlib import Path

from vergence import SetupError
from vergence.inspection import (
    DOWNLOAD_AGAIN,
    PREPARE,
    SPEECH_WEIGHTS,
    Family,
    Fields,
    architecture_of,
    json_object,
    voice_spec,
)

from .draft import Draft
from .findings import Finding
from .values import Reader


def check_side_files(draft: Draft, family: Family) -> None:
    architecture = architecture_of(draft.config)
    assert architecture
    for name, folder in architecture.side_folders(draft).items():
        _gather(draft, folder, name)
    for fault in _speech_faults(draft, family) if family.speaks else ():
        draft.add("warning", f"{fault.cause} The model runs, but cannot speak.", Finding.of(fault).remedy)
    if "config.json" in architecture.demo_files(draft, family, None):
        message = "It has the published layout, which Vergence runs. Its publisher's demo needs another config.json."
        draft.record(Finding("note", message, PREPARE, fixable=True))


def keep_original_config(draft: Draft) -> None:
    """Before anything is mended. An overlay may hold the demo's own config.json, or a corrected original."""
    for path in (draft.path("config.json"), draft.folder / "config.json"):
        with suppress(SetupError):  # the checks will name it
            config = Fields(json_object(path, path.read_bytes), path.name)
            architecture = architecture_of(config)
            if architecture and (file := architecture.original_config) and not architecture.is_demo_copy(config):
                if not draft.has(file):
                    draft.put(file, path)
                    draft.changes.append(f"Keep the original config.json as {file}.")
                return


def write_demo_files(draft: Draft, family: Family) -> None:
    architecture = architecture_of(draft.config)
    assert architecture
    read = None if draft.inventory.remote else lambda name: Reader().read(draft.weights[name].stored)
    for file, values in architecture.demo_files(draft, family, read).items():
        draft.put(file, values)
        draft.changes.append(f"Write the demo's {file} from the checkpoint's values.")


def _gather(draft: Draft, folder: Path, name: str) -> None:
    inside = folder.is_relative_to(draft.folder) and ".." not in folder.parts
    if inside or any(folder == draft.path(file).parent for file in draft.overlaid):
        return
    for path in sorted(folder.iterdir()):
        if path.is_file() and not path.name.startswith(".") and f"{name}/{path.name}" not in draft.overlaid:
            draft.put(f"{name}/{path.name}", path)
    message = f"An encoder's settings are outside the checkpoint, in {folder.resolve()}."
    draft.mended("note", message, f"Gather {folder.resolve()} as {name}/.")


def _speech_faults(draft: Draft, family: Family) -> list[SetupError]:
    faults = [fault for file in SPEECH_WEIGHTS if (fault := draft.stub_fault(file) or _cut_off(draft, file))]
    try:
        voice_spec(draft, family.decoder.width, with_weights=not draft.hub)  # which would be downloaded
    except SetupError as error:
        faults.append(error)
    return faults


def _cut_off(draft: Draft, file: str) -> SetupError | None:
    """PyTorch saves a zip archive, whose directory is at its end."""
    if draft.has(file):
        with draft.path(file).open("rb") as opened:
            if opened.read(2) == b"PK" and not zipfile.is_zipfile(opened):
                return SetupError(f"{file} is cut off.", DOWNLOAD_AGAIN)
    return None
