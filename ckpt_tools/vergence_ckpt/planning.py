"""`plan`: settles every file of the copy, and writes nothing."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from vergence import Options, SetupError
from vergence.inspection import INDEX, SINGLE_FILE, Family, in_units, load_template, size_in_bytes

from . import manifest
from .adapter_files import take_adapter_files
from .checking import examine
from .draft import Draft, json_bytes, walk
from .findings import Finding, counted, listing, some_of
from .lora import adapter_weights, merge_adapter
from .prompts import set_template
from .quantizing import quantize
from .side_files import keep_original_config, write_demo_files
from .tensors import check_dtype, with_dtype
from .values import SPELLING, Weight, is_pickle
from .weight_files import WEIGHT_FILES

Shard = dict[str, Weight]
Content = Path | bytes | Shard  # a file to clone, one to write, or tensors to write
_HUB_EXTRAS = ["*.py", "README*", "LICENSE*", "NOTICE*"]


@dataclass(frozen=True)
class Recipe:
    model: str
    target: Path
    dtype: str | None
    lora: Path | None
    overlay: Path | None
    shard_size: int | None
    revision: str | None
    chat_template: str | None
    quantization: str = "none"


@dataclass(frozen=True)
class Plan:
    source: str
    target: Path
    changes: list[str]
    size: int  # of the copy, in bytes
    unmended: list[Finding]  # warnings that the copy will still have
    recipe: Recipe = field(repr=False)
    draft: Draft = field(repr=False)
    family: Family = field(repr=False)
    contents: dict[str, Content] = field(repr=False)
    stamps: dict[Path, tuple[int, int] | None] = field(repr=False)  # of what it reads, to notice a change

    def __str__(self) -> str:
        changes = [f"- {change}" for change in self.changes] or ["Nothing in it needs a change."]
        stays = [f"Warning: {finding}" for finding in self.unmended]
        return "\n".join([f"{self.source} -> {self.target} ({in_units(self.size)})", *changes, *stays])


def plan(
    model: str,
    target: str | Path,
    *,
    dtype: str | None = None,
    lora: str | Path | None = None,
    overlay: str | Path | None = None,
    shard_size: str | None = None,
    revision: str | None = None,
    chat_template: str | Path | None = None,
    quantization: str | None = None,
) -> Plan:
    """Raises `SetupError` if no sound copy can be made. A hub model's weights are downloaded only by `prepare`."""
    options = Options.parse(
        model=model, dtype=dtype, revision=revision, chat_template=chat_template, quantization=quantization
    )
    limit = size_in_bytes(shard_size) if shard_size is not None else None
    if shard_size is not None and not limit:
        raise SetupError(f"--shard-size {shard_size} is not a size such as 4GB or 500MiB.")
    lora, overlay = (Path(folder).expanduser().absolute() if folder else None for folder in (lora, overlay))
    target = Path(target).expanduser().absolute()
    dtype = None if options.dtype == "auto" else options.dtype
    return plan_of(
        Recipe(
            str(options.model),
            target,
            dtype,
            lora,
            overlay,
            limit,
            options.revision,
            options.chat_template,
            options.quantization,
        )
    )


def plan_of(recipe: Recipe) -> Plan:
    refuse_existing(recipe.target)
    draft = Draft(recipe.model, recipe.revision, recipe.chat_template)
    for folder in filter(None, (draft.folder, recipe.lora, recipe.overlay)):
        if recipe.target.resolve().is_relative_to(folder.resolve()):
            raise SetupError(f"{recipe.target} lies inside {folder}, which is never changed. Choose another place.")
    try:
        family = _mend(draft, recipe)
        contents = _small_files(draft) | _weight_files(draft, recipe.shard_size)
    except OSError as error:
        raise SetupError(f"{error.filename or draft.name} cannot be read: {error.strerror}.") from error
    size = sum(size_of(content) for content in contents.values())
    if remote := draft.inventory.remote:
        draft.changes.insert(0, f"Download {some_of(remote)} ({in_units(sum(remote.values()))}).")
        size += 0 if draft.weights else sum(remote.values())
    unmended = [finding for finding in draft.findings if finding.level == "warning" and not finding.fixable]
    read = {weight.stored.file for weight in draft.weights.values()}
    read |= {content for content in contents.values() if isinstance(content, Path)}
    read |= set(recipe.lora.glob("adapter_model.*")) if recipe.lora else set()
    changes, stamps = list(dict.fromkeys(draft.changes)), {path: stamp(path) for path in read}
    return Plan(draft.name, recipe.target, changes, size, unmended, recipe, draft, family, contents, stamps)


def refuse_existing(target: Path) -> None:
    if os.path.lexists(target):
        raise SetupError(f"{target} exists already, and is never overwritten. Choose another name, or remove it.")


def stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None


def size_of(content: Content) -> int:
    if isinstance(content, dict):
        return sum(weight.size for weight in content.values())
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def _mend(draft: Draft, recipe: Recipe) -> Family:
    draft.fetch(_HUB_EXTRAS)
    if recipe.lora:
        adapter_weights(recipe.lora)
        take_adapter_files(draft, recipe.lora)
    if recipe.overlay:
        if recipe.overlay.is_dir():
            draft.overlay(recipe.overlay)
        if not draft.overlaid:
            raise SetupError(f"--overlay {recipe.overlay} is not a folder with files in it.")
        draft.changes.append(f"Take {some_of(sorted(draft.overlaid), 8)} from {recipe.overlay}.")
    keep_original_config(draft)
    family = examine(draft, may_read=True)
    if (faults := [fault for fault in draft.errors if not fault.fixable]) or family is None:
        raise SetupError(f"{draft.name} cannot be mended from what it holds. {listing(faults)}")
    if not draft.inventory.files:
        raise SetupError(f"The hub did not list the weights of {draft.name}. Check the network.")
    if recipe.chat_template and (template := load_template(draft, family.chat_format)):
        set_template(draft, template.source)
        draft.changes.append(f"Take the chat template from {template.file}.")
    if recipe.lora and draft.weights:
        merge_adapter(draft, family, recipe.lora)
    if recipe.dtype:
        _convert(draft, family, recipe.dtype)
    else:
        check_dtype(draft)
    if recipe.quantization != "none":
        quantize(draft, family, recipe.quantization)
    write_demo_files(draft, family)
    return family


def _convert(draft: Draft, family: Family, dtype: str) -> None:
    """A quantized layer's tensors stay as they are. So do those that the engine holds in float32, or does not read."""
    wanted = SPELLING[getattr(torch, dtype)]
    plain = {name for name, source in family.sources().items() if source.role == "numbers" and not source.float32}
    if names := [name for name, weight in draft.weights.items() if name in plain and weight.dtype != wanted]:
        draft.weights |= {name: replace(draft.weights[name], dtype=wanted) for name in names}
        kept = "; the quantized layers stay as they are" if family.decoder.quantization else ""
        draft.changes.append(f"Convert {counted(len(names), 'tensor')} to {dtype}{kept}.")
    if (config := with_dtype(draft, dtype)) != draft.config.values:
        draft.put("config.json", config)
        draft.changes.append(f"Record {dtype} in config.json.")


def _small_files(draft: Draft) -> dict[str, Content]:
    source = dict(walk(draft.folder))
    contents: dict[str, Content] = {}
    for file, content in (source | draft.files).items():
        if content is None or file in (manifest.MANIFEST, *draft.inventory.files) or WEIGHT_FILES.fullmatch(file):
            continue
        if isinstance(content, Path) and not content.is_file():
            draft.changes.append(f"Leave out {file}, which is neither a file nor a link to one.")
        else:
            contents[file] = content
    if links := [file for file, path in source.items() if path.resolve() != path and path.is_file()]:
        draft.changes.append(f"Follow {counted(len(links), 'link')}.")
    return contents


def _weight_files(draft: Draft, limit: int | None) -> dict[str, Content]:
    """Without a limit, the tensors stay together as they are stored."""
    files = draft.inventory.files
    shards = [{name: weight for name, weight in draft.weights.items() if weight.file == file} for file in files]
    if not (shards := list(filter(None, shards))):
        return {}
    if limit:
        shards = _cut(draft.weights, limit)
        draft.changes.append(f"Store the weights in {counted(len(shards), 'file')} of up to {in_units(limit)}.")
    names = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    names = names if len(shards) > 1 else [SINGLE_FILE]
    if names != files and not limit and not is_pickle(files[0]):
        draft.changes.append(f"Name the weights {some_of(names)}.")
    placed = dict(zip(names, shards, strict=True))
    contents: dict[str, Content] = {file: _unchanged(draft, shard) or shard for file, shard in placed.items()}
    if len(shards) > 1:
        places = {name: file for file, shard in placed.items() for name in shard}
        total = {"total_size": size_of(draft.weights)}
        contents[INDEX] = json_bytes({"metadata": total, "weight_map": dict(sorted(places.items()))})
    return contents


def _cut(weights: Shard, limit: int) -> list[Shard]:
    """A tensor larger than the limit gets a file to itself."""
    shards: list[Shard] = []
    room = 0
    for name, weight in weights.items():
        size = weight.size + len(name) + 160  # its entry in the header takes less than this
        if size > room:
            shards.append({})
            room = limit
        shards[-1][name], room = weight, room - size
    return shards


def _unchanged(draft: Draft, shard: Shard) -> Path | None:
    """The source's file, if it holds just these tensors in just this form."""
    file = next(iter(shard.values())).file
    path = draft.path(file)
    as_stored = all(
        (weight.stored.file, weight.stored.name, weight.stored.dtype, weight.update) == (path, name, weight.dtype, None)
        for name, weight in shard.items()
    )
    complete = len(shard) == sum(weight.file == file for weight in draft.weights.values())
    return path if as_stored and complete and path.is_file() and not is_pickle(file) else None
