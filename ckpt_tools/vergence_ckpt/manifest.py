"""The record that `prepare` leaves in a copy, and the check of a folder's files against their known checksums."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vergence import SetupError
from vergence.inspection import Fields

from .checksums import Scan, hub_checksum, scan, sha256
from .draft import Draft
from .findings import Level, some_of
from .progress import Meter

MANIFEST = "vergence_manifest.json"
VERSION = 1
_WEIGHTS = (".safetensors", ".pt", ".bin")
_IF_MEANT = f"Prepare the copy again or, if you meant the change, delete {MANIFEST}."


@dataclass(frozen=True)
class Entry:
    """What is known of one file."""

    sha256: str
    size: int | None = None
    json_sha256: str = ""  # of its values, which stay the same when an editor saves it again
    tensors: dict[str, Any] | None = None  # each one's CRC-32


def json_digest(path: Path) -> str:
    with suppress(ValueError, RecursionError):
        if path.suffix == ".json":
            return hashlib.sha256(json.dumps(json.loads(path.read_bytes()), sort_keys=True).encode()).hexdigest()
    return ""


def known_checksums(draft: Draft) -> dict[str, Entry]:
    """The hub's and the manifest's, for the source's files that the draft does not take from an overlay."""
    hub = {file: hub_checksum(draft.folder, file) for file in draft.inventory.files}
    known = {file: Entry(checksum) for file, checksum in hub.items() if checksum}
    try:
        if draft.has(MANIFEST) and MANIFEST not in draft.overlaid:
            known |= _entries(Fields(draft.fields(MANIFEST).values, MANIFEST))
    except SetupError as error:
        draft.add("warning", f"The manifest was not verified. {error}", f"Upgrade Vergence, or delete {MANIFEST}.")
    return {file: entry for file, entry in known.items() if file not in draft.overlaid}


def _entries(manifest: Fields) -> dict[str, Entry]:
    if (version := manifest.count("version")) > VERSION:
        raise SetupError(f"{MANIFEST} has version {version}, and this release reads version {VERSION}.")
    files, entries = manifest.section("files"), {}
    for file in files.values:
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise SetupError(f"{MANIFEST} names {file}, which is outside the checkpoint's folder.")
        entry = files.section(file)
        digests = entry.get("json_sha256", str, ""), entry.section("tensors").values
        entries[file] = Entry(entry.get("sha256", str), entry.get("size", int), *digests)
    return entries


def verify_small_files(draft: Draft, known: dict[str, Entry], level: Level) -> None:
    """Of the weights, only the sizes."""
    for file, entry in known.items():
        path = draft.folder / file
        if entry.size is None or file in draft.unreadable:
            continue
        if not path.is_file():
            if file not in draft.inventory.files:  # which has been reported
                draft.add(level, f"{file}, which {MANIFEST} lists, is missing.", _IF_MEANT)
        elif file.endswith(_WEIGHTS):
            if path.stat().st_size != entry.size and file not in draft.inventory.damaged:
                draft.add(level, f"{file} does not have the size that {MANIFEST} records.", _IF_MEANT)
        elif sha256(path, Meter(), "") != entry.sha256 and (json_digest(path) or None) != entry.json_sha256:
            draft.add(level, f"{file} was changed after `vergence prepare` wrote it.", _IF_MEANT)


def large_files(draft: Draft, known: dict[str, Entry]) -> dict[str, int]:
    """The sizes of those whose checksum is known."""
    paths = {file: draft.folder / file for file in known.keys() - draft.inventory.damaged if file.endswith(_WEIGHTS)}
    return {file: path.stat().st_size for file, path in sorted(paths.items()) if path.is_file()}


def verify_weights(draft: Draft, known: dict[str, Entry], meter: Meter, scans: dict[str, Scan]) -> None:
    """A file's SHA-256 tells that it is damaged, and its tensors' CRCs tell where."""
    for file in large_files(draft, known):
        entry, path = known[file], draft.folder / file
        if sha256(path, meter, f"Verifying {file}") == entry.sha256:
            continue
        if entry.size is None:
            draft.add("error", f"{file} does not have the checksum that the hub gave for it.", "Download it again.")
            continue
        tensors = [weight.stored for weight in draft.weights.values() if weight.file == file]
        crcs = (scans.get(file) or scan(tensors, "", Meter(cancel=meter.cancel), "")).crcs
        changed = [name for name, crc in crcs.items() if crc != (entry.tensors or {}).get(name)]
        where = f": the bytes of {some_of(changed, 8)} differ" if changed else ""
        draft.add("error", f"{file} does not have the checksum that {MANIFEST} records{where}.", _IF_MEANT)
