"""`prepare`: writes a plan's files into a hidden folder, reads them back, and only then gives the folder its name."""

import json
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from vergence import SetupError
from vergence.inspection import MIB, SPEECH_WEIGHTS, STORED_DTYPES, in_units, read_header

from . import manifest
from .checksums import BLOCK, scan, sha256
from .draft import json_bytes
from .findings import Finding, listing
from .planning import Content, Plan, Shard, plan_of, refuse_existing, size_of, stamp
from .progress import Meter, Progress
from .values import TORCH_DTYPES, Reader, raw

try:
    import fcntl
except ImportError:  # on Windows
    fcntl = None  # type: ignore[assignment]

_FICLONE = 0x40049409  # Linux's request to share a file's blocks, on Btrfs, XFS and ZFS
_HEADROOM = MIB  # for the headers and the manifest


def prepare(plan: Plan, *, progress: Progress | None = None, cancel: threading.Event | None = None) -> list[Finding]:
    """The target appears whole or not at all. Returns what reading the copy's values found, such as NaN."""
    meter = Meter(progress, cancel)
    try:
        with _staging(plan.target) as folder:
            if plan.draft.hub:
                plan = _downloaded(plan, folder, meter)
            return _fill(folder, plan, meter)
    except OSError as error:
        cause = f"{error.strerror or error}{f' ({error.filename})' if error.filename else ''}"
        raise SetupError(f"{plan.target} was not written: {cause}. Nothing was left behind.") from error


def _downloaded(plan: Plan, folder: Path, meter: Meter) -> Plan:
    """The plan is made again, now that the values can be read."""
    draft = plan.draft
    if draft.inventory.remote:
        _require_space(folder, plan.size)
    for file in [*draft.inventory.remote, *(SPEECH_WEIGHTS if plan.family.speaks else ())]:
        meter.advance(f"Downloading {file}")
        draft.fetch([file], needed=file in draft.inventory.remote)
    return plan_of(replace(plan.recipe, revision=draft.revision))


@contextmanager
def _staging(target: Path) -> Iterator[Path]:
    refuse_existing(target)
    folder = target.with_name(f".{target.name}.vergence-partial")
    with _claimed(folder, target):
        try:
            for path in folder.iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            yield folder
            for path in [*folder.rglob("*"), folder]:
                _sync(path)
            refuse_existing(target)
            folder.rename(target)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise


@contextmanager
def _claimed(folder: Path, target: Path) -> Iterator[None]:
    """A lock tells a folder that is being written from one that a killed run left. Without locks, the user must."""
    busy = f"Another `vergence prepare` is writing {target}."
    if fcntl is None:
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            folder.mkdir()
        except FileExistsError:
            raise SetupError(busy, f"Wait for it to end or, if it was killed, delete {folder}.") from None
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(busy, "Wait for it to end.") from None
        yield
    finally:
        os.close(lock)


def _fill(folder: Path, plan: Plan, meter: Meter) -> list[Finding]:
    for file in plan.contents:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
    _require_same_source(plan)
    to_write = {file: content for file, content in plan.contents.items() if not _clone(content, folder / file)}
    _require_space(folder, size := sum(map(size_of, to_write.values())))

    # Damage must not get a new checksum that vouches for it.
    draft, before = plan.draft, len(plan.draft.errors)
    known = manifest.known_checksums(draft)
    meter.total = sum(manifest.large_files(draft, known).values()) + size + plan.size + size_of(draft.weights)
    manifest.verify_weights(draft, known, meter, {})
    if damage := draft.errors[before:]:
        raise SetupError(listing(damage))

    for file, content in to_write.items():
        with (folder / file).open("wb") as opened:
            for block in _blocks(content):
                opened.write(block)
                meter.advance(f"Writing {file}", len(block))
    findings = _write_manifest(folder, plan, meter)
    _require_same_source(plan)
    meter.advance("Flushing to disk", meter.total)
    return findings


def _require_space(folder: Path, size: int) -> None:
    if size + _HEADROOM > (free := shutil.disk_usage(folder).free):
        raise SetupError(
            f"The copy needs {in_units(size + _HEADROOM)} of disk space, and {folder.parent} has {in_units(free)} "
            "free. Make room, or choose another place."
        )


def _require_same_source(plan: Plan) -> None:
    if changed := [path for path, before in plan.stamps.items() if stamp(path) != before]:
        raise SetupError(f"{changed[0]} changed after the plan was made. Start again once it is at rest.")


def _clone(content: Content, path: Path) -> bool:
    """Not a hard link, through which a change to the copy would reach the source."""
    if fcntl is None or not isinstance(content, Path):
        return False
    with content.open("rb") as source, path.open("wb") as copy:
        try:
            fcntl.ioctl(copy, _FICLONE, source.fileno())
        except OSError:
            return False
    return True


def _blocks(content: Content) -> Iterator[bytes | memoryview]:
    if isinstance(content, bytes):
        yield content
    elif isinstance(content, Path):
        with content.open("rb") as file:
            while block := file.read(BLOCK):
                yield block
    else:
        yield from _safetensors(content)


def _safetensors(shard: Shard) -> Iterator[bytes | memoryview]:
    """The library's writer needs a whole file in memory. Wider types go first, so that every tensor is aligned."""
    weights = dict(sorted(shard.items(), key=lambda item: -TORCH_DTYPES[item[1].dtype].itemsize))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, weight in weights.items():
        header[name] = {"dtype": weight.dtype, "shape": weight.shape, "data_offsets": [end, end + weight.size]}
        end += weight.size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    reader = Reader()
    for name, weight in weights.items():
        for rows, values in reader.chunks(weight.stored):
            yield raw(_cast(name, weight.update(values, rows) if weight.update else values, weight.dtype))


def _cast(name: str, values: Tensor, dtype: str) -> Tensor:
    cast = values.to(TORCH_DTYPES[dtype])
    if cast.itemsize <= values.itemsize and cast.dtype != values.dtype and (infinite := cast.isinf()).any():  # noqa: SIM102
        if (lost := values[infinite & values.isfinite()]).numel():
            wider = "bfloat16 or float32" if dtype == "F16" else "a wider type"
            raise SetupError(
                f"{name} holds {lost[0].item():g}, which would become infinite in {STORED_DTYPES[dtype]}. "
                f"Choose {wider} with --dtype."
            )
    return cast


def _write_manifest(folder: Path, plan: Plan, meter: Meter) -> list[Finding]:
    files, findings = {}, list[Finding]()
    for file in sorted(plan.contents):
        path, activity, crcs = folder / file, f"Summing {file}", None
        if file.endswith(".safetensors") and file.startswith("model") and "/" not in file:
            values = scan(read_header(path), plan.family.buffers, meter, activity)
            findings, crcs = findings + values.faults(file), values.crcs
        entry = manifest.Entry(sha256(path, meter, activity), path.stat().st_size, manifest.json_digest(path), crcs)
        files[file] = {key: value for key, value in asdict(entry).items() if value or key == "size"}
    draft = plan.draft
    source = {"model": draft.name, "revision": draft.revision} if draft.hub else {"model": str(draft.folder)}
    record = {"version": manifest.VERSION, "source": source, "changes": plan.changes, "files": files}
    (folder / manifest.MANIFEST).write_bytes(json_bytes(record))
    return findings


def _sync(path: Path) -> None:
    if path.is_dir() and os.name != "posix":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
