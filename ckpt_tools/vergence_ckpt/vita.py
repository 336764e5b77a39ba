"""VITA-1.5's side files: what its config.json only names, and what its speech needs."""

import zipfile
from pathlib import Path

from vergence.errors import SetupError
from vergence.families.family import Family
from vergence.families.vita import is_demo_copy, vision_config
from vergence.families.vita_audio import train_yaml
from vergence.speech import files as speech

from .draft import PREPARE, Draft
from .findings import Finding
from .small_files import hollow

SPEECH_WEIGHTS = [f"{folder}/final.pt" for folder in (speech.DECODER, speech.CODEC)]
_MUTE = "The model runs, but cannot speak."


def is_vita(draft: Draft) -> bool:
    return draft.config.values.get("model_type") == "vita-Qwen2" or is_demo_copy(draft.config)


def check_side_files(draft: Draft, family: Family) -> None:
    if (tower := Path(vision_config(draft).file)).name == "config.json":
        _gather(draft, "vision", draft.path(str(tower)).parent, tower.parent.name)
    if audio := train_yaml(draft):
        name = audio.parent.name
        _gather(draft, "audio", audio.parent, name if name.startswith("audio-encoder") else "audio-encoder")
    _check_speech(draft, family)
    if not is_demo_copy(draft.config):
        message = "It has the published layout, which Vergence runs. VITA's own demo needs another config.json."
        draft.record(Finding("note", message, PREPARE, fixable=True))


def _gather(draft: Draft, kind: str, folder: Path, name: str) -> None:
    inside = folder.is_relative_to(draft.folder) and ".." not in folder.parts
    if inside or any(folder == draft.path(file).parent for file in draft.overlaid):
        return
    for path in sorted(folder.iterdir()):
        if path.is_file() and not path.name.startswith(".") and f"{name}/{path.name}" not in draft.overlaid:
            draft.put(f"{name}/{path.name}", path)
    message = f"The {kind} encoder's settings are outside the checkpoint, in {folder.resolve()}."
    draft.mended("note", message, f"Gather {folder.resolve()} as {name}/.")


def _check_speech(draft: Draft, family: Family) -> None:
    for file in SPEECH_WEIGHTS:
        if fault := hollow(file, draft.path(file)) or _cut_off(draft, file):
            draft.add("warning", f"{fault.message} {_MUTE}", fault.remedy)
    try:
        speech.voice_spec(draft, family.decoder.width, with_weights=not draft.from_hub)  # which would be downloaded
    except SetupError as error:
        fault = Finding.of(error)
        draft.add("warning", f"{fault.message} {_MUTE}", fault.remedy)


def _cut_off(draft: Draft, file: str) -> Finding | None:
    """PyTorch saves a zip archive, whose directory is at its end."""
    if draft.has(file):
        with draft.path(file).open("rb") as opened:
            if opened.read(2) == b"PK" and not zipfile.is_zipfile(opened):
                return Finding("warning", f"{file} is cut off.", "Download it again.")
    return None
