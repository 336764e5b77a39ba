"""Finds the files that hold the weights, and learns their tensors from the headers alone."""

import json
import re
import zipfile
from pathlib import Path

from vergence import SetupError
from vergence.inspection import (
    DOWNLOAD_AGAIN,
    DOWNLOAD_WEIGHTS,
    INDEX,
    MIB,
    PICKLES,
    SAFETENSORS,
    SINGLE_FILE,
    StoredTensor,
    one_line,
    read_header,
    weight_map,
)

from .draft import Draft
from .findings import counted, some_of
from .small_files import check_file
from .values import TORCH_DTYPES, Weight, is_pickle, pickled_tensors

_PICKLE_INDEX, _SINGLE_PICKLE = "pytorch_model.bin.index.json", "pytorch_model.bin"
WEIGHT_FILES = re.compile(
    rf"{SAFETENSORS}|{PICKLES}|{INDEX}|{_PICKLE_INDEX}|(tf_model|flax_model|rust_model)[^/]*"
)  # in any format
_NUMBERED = re.compile(r"(.*-)(\d+)(-of-(\d{1,5})\.\w+)")
_LARGEST_HEADER = 100 * MIB


def take_inventory(draft: Draft, may_read: bool) -> None:
    """`may_read` allows the weights to be read where there is no header to read."""
    here = draft.top_files()
    needed, promised = _choose(draft, here)
    if draft.hub and not (needed and all(map(draft.has, needed))):
        try:
            sizes = draft.hub.sizes()
        except SetupError as error:
            draft.add("warning", f"The weights were not checked. {error.cause}", error.remedy)
            draft.inventory.named = draft.inventory.whole = False
            return
        here = sorted({*here, *sizes})
        needed, promised = _choose(draft, here)
        draft.inventory.remote = {file: sizes[file] for file in needed if file in sizes and not draft.has(file)}
    inventory = draft.inventory
    inventory.files = needed
    if not needed:
        draft.add("error", f"{draft.name} has no weights: {SINGLE_FILE} is missing.", DOWNLOAD_WEIGHTS)
    unread = [file for file in needed if not _take(draft, file, may_read)]
    if promised and not any(file in here or draft.has(file) for file in set(promised.values())):
        others = [file for file in here if re.fullmatch(PICKLES if is_pickle(needed[0]) else SAFETENSORS, file)]
    else:
        others = _holding(draft, here, unread, promised)
    if unread and others:  # the weights were saved again, in other files than the index knows
        inventory.files = [file for file in needed if file not in unread] + _with_siblings(others)
        unread = [file for file in _with_siblings(others) if not _take(draft, file, may_read)]
        message = f"{_index_for(needed)} is stale: the weights are in {some_of(others)}, which it does not name."
        draft.mended("error", message, f"Write a new {INDEX}.")
        promised = {}
    _report_absent(draft, [file for file in unread if not _is_there(draft, file)], promised)
    inventory.unseen = {name for name, file in promised.items() if file in unread} - draft.weights.keys()
    inventory.named = bool(needed) and (bool(promised) or not unread)
    inventory.whole = bool(needed) and not (unread or inventory.remote or inventory.damaged)
    _check_form(draft, promised, here)


def _choose(draft: Draft, here: list[str]) -> tuple[list[str], dict[str, str]]:
    """The files that a loader would take, and where their index places each tensor."""
    safe, pickles = ([file for file in here if re.fullmatch(kind, file)] for kind in (SAFETENSORS, PICKLES))
    files, index, single = (
        (pickles, _PICKLE_INDEX, _SINGLE_PICKLE) if pickles and not safe else (safe, INDEX, SINGLE_FILE)
    )
    promised: dict[str, str] = {}
    check_file(draft, index, rewritable=index == INDEX)  # the headers tell all that it does
    if draft.has(index):
        with draft.reporting():
            promised = weight_map(draft.fields(index))
    if single in files:
        return [single], {}
    return sorted(set(promised.values())) or _with_siblings(files), promised


def _with_siblings(files: list[str]) -> list[str]:
    """A name such as model-00002-of-00003 tells of two more."""
    names = set(files)
    for match in filter(None, map(_NUMBERED.fullmatch, files)):
        start, number, end, count = match.groups()
        first = 0 if f"{start}{0:0{len(number)}}{end}" in files else 1
        names.update(f"{start}{n:0{len(number)}}{end}" for n in range(first, first + int(count)))
    return sorted(names)


def _index_for(files: list[str]) -> str:
    return _PICKLE_INDEX if is_pickle(files[0]) else INDEX


def _is_there(draft: Draft, file: str) -> bool:
    return draft.has(file) or draft.path(file).is_symlink() or file in draft.inventory.remote


def _holding(draft: Draft, here: list[str], unread: list[str], promised: dict[str, str]) -> list[str]:
    """Files beside the listed ones that hold exactly what the absent ones should."""
    absent = [file for file in unread if not _is_there(draft, file)]
    wanted = {name for name, file in promised.items() if file in absent}
    strays = [file for file in here if re.fullmatch(SAFETENSORS, file) and file not in draft.inventory.files]
    held = {file: {tensor.name for tensor in _damaged_header(draft.path(file))[0]} for file in strays if wanted}
    holders = [file for file, names in held.items() if names and names <= wanted]
    return holders if absent == unread and wanted == {name for file in holders for name in held[file]} else []


def _take(draft: Draft, file: str, may_read: bool) -> bool:
    """Adds a file's tensors to the draft, and tells whether they could be seen."""
    tensors = _tensors_in(draft, file, may_read)
    if twice := [tensor.name for tensor in tensors or () if tensor.name in draft.weights]:
        message = f"{some_of(twice)} is stored both in {draft.weights[twice[0]].file} and in {file}."
        draft.add("error", message, "Keep the files of one save only.")
    for tensor in tensors or ():
        if tensor.dtype in TORCH_DTYPES:
            draft.weights[tensor.name] = Weight(tensor, tensor.dtype, file)
        else:
            draft.add("error", f"{file} holds tensors of the type {tensor.dtype}.", "Use the unquantized original.")
    return tensors is not None


def _tensors_in(draft: Draft, file: str, may_read: bool) -> list[StoredTensor] | None:
    path = draft.path(file)
    if file in draft.inventory.remote:
        return _hub_header(draft, file)
    if fault := draft.stub_fault(file):
        draft.report(fault)
        return None
    if not draft.has(file):
        return None
    try:
        if not is_pickle(file):
            return read_header(path)
        with path.open("rb") as opened:
            if may_read or zipfile.is_zipfile(path) or opened.read(1) != b"\x80":
                return pickled_tensors(path)
        draft.add("note", f"{file} is in PyTorch's oldest format, so its tensors were not checked.", "Use --deep.")
        return None
    except SetupError as error:
        tensors, size = _damaged_header(path)
        draft.inventory.damaged.add(file)
        if size > path.stat().st_size:
            draft.add("error", f"{file} is cut off: it has {path.stat().st_size:,} of {size:,} bytes.", DOWNLOAD_AGAIN)
        else:
            draft.report(error)
        return tensors or None


def _damaged_header(path: Path) -> tuple[list[StoredTensor], int]:
    """The tensors and the file size that a header declares. The library tells neither unless the file is whole."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length if length < _LARGEST_HEADER else 0))
        header.pop("__metadata__", None)
        tensors = [StoredTensor(path, name, tuple(map(int, t["shape"])), str(t["dtype"])) for name, t in header.items()]
        return tensors, 8 + length + max(int(tensor["data_offsets"][1]) for tensor in header.values())
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return [], 0


def _report_absent(draft: Draft, absent: list[str], promised: dict[str, str]) -> None:
    if absent and absent == draft.inventory.files:
        draft.add("error", f"{draft.name} has no weights: it lacks {some_of(absent, 8)}.", DOWNLOAD_WEIGHTS)
        return
    for file in absent:
        count = list(promised.values()).count(file)
        holding = f", with its {counted(count, 'tensor')}" if count else ""
        draft.add("error", f"{file} is missing{holding}.", DOWNLOAD_AGAIN)


def _check_form(draft: Draft, promised: dict[str, str], here: list[str]) -> None:
    files, new_index = draft.inventory.files, f"Write a new {INDEX}."
    if not files:
        return
    seen = {name: weight.file for name, weight in draft.weights.items()}
    wrong = [n for n in promised | seen if promised.get(n) != seen.get(n) and n not in draft.inventory.unseen]
    if is_pickle(files[0]):
        message = f"The weights are pickled ({some_of(files)}), and Vergence loads only safetensors."
        draft.mended("error", message, f"Convert {some_of(files)} to safetensors.")
    elif files == [SINGLE_FILE]:
        if draft.has(INDEX) and set(draft.fields(INDEX).get("weight_map", dict, {}).values()) != {SINGLE_FILE}:
            message = f"{INDEX} is left from another save: the weights are in {SINGLE_FILE}."
            draft.mended("warning", message, f"Leave out the stale {INDEX}.")
    elif not draft.has(INDEX) and INDEX not in draft.unreadable:
        draft.mended("error", f"There is no {INDEX} to name {some_of(files)}.", new_index)
    elif promised and wrong:
        draft.mended("warning", f"{INDEX} is stale: it is wrong about {some_of(wrong)}.", new_index)
    if INDEX in draft.unreadable:
        draft.changes.append(new_index)
    if unused := [f for f in here if WEIGHT_FILES.fullmatch(f) and f not in files and not f.endswith(".json")]:
        draft.mended("note", f"The weights in {some_of(unused)} are not used.", f"Leave out {some_of(unused)}.")


def _hub_header(draft: Draft, file: str) -> list[StoredTensor] | None:
    from huggingface_hub import parse_safetensors_file_metadata

    if is_pickle(file):
        draft.add("note", "Pickles have no header to fetch, so the tensors were not checked.")
        return None
    try:
        header = parse_safetensors_file_metadata(draft.name, file, revision=draft.revision)
    except Exception as error:
        message = f"{file} was not checked: the hub did not deliver its header ({one_line(error)[:120]})."
        draft.add("warning", message, "Check the network.")
        return None
    return [StoredTensor(draft.path(file), name, tuple(t.shape), t.dtype) for name, t in header.tensors.items()]
