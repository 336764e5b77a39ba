"""Writes a checkpoint with random weights, so that loading from files can be timed without the real ones."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from .checkpoint import INDEX
from .errors import SetupError
from .limits import GIB
from .models.decoder.spec import shard
from .models.loading.weights import random_reader
from .options import Options
from .startup import open_model, select_device

_NOT_COPIED = ("*.safetensors", "*.bin", "*.pt", "*.index.json", ".*")


def write_random_checkpoint(options: Options, folder: str | os.PathLike[str]) -> None:
    """Fills an empty folder with the small files of `options.model`, and random weights of its shapes."""
    folder, device = Path(folder), select_device(options)
    if not folder.is_dir() or any(folder.iterdir()):
        raise SetupError(f"{folder} must be an empty folder.")
    checkpoint, family = open_model(replace(options, random_weights=True), device.type)
    _copy_small_files(checkpoint.folder, folder)

    read = random_reader(device)
    dtypes = {"numbers": getattr(torch, checkpoint.declared_dtype() or "float32"), "scales": torch.float16}
    tables = family.tables(shard(family.decoder, 0, 1, False))
    sources = {source.name: source for table in tables for sources in table.values() for source in sources}
    places: dict[str, str] = {}
    pending: dict[str, torch.Tensor] = {}
    for number, (name, source) in enumerate(sources.items(), 1):
        values = read(replace(source, rows=None, columns=None))
        pending[name] = values.to(dtypes.get(source.role, values.dtype)).cpu()
        if number == len(sources) or sum(tensor.nbytes for tensor in pending.values()) > GIB:
            save_file(pending, folder / (file := f"model-{number:05}.safetensors"), {"format": "pt"})
            places |= dict.fromkeys(pending, file)
            pending.clear()
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    torch.cuda.empty_cache()


def _copy_small_files(source: Path, target: Path) -> None:
    for file in filter(Path.is_file, list(source.rglob("*"))):
        relative = file.relative_to(source)
        if not any(Path(part).match(pattern) for part in relative.parts for pattern in _NOT_COPIED):
            (target / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target / relative)
