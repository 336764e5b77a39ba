"""The folder that the reference loads: links to a checkpoint's files, with stand-ins for what it could not read."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file

from ..checkpoint import Checkpoint
from ..core import Core
from ..models import weights
from ..models.decoder_spec import shard


def staged(
    checkpoint: Checkpoint, folder: Path, tensors: Iterable[tuple[str, torch.Tensor]] | None = None
) -> Checkpoint:
    """With `tensors`, those take the place of its weights.

    The folder's plain name matters too: transformers makes a module's name of it, which a dot would break.
    """
    folder.mkdir()
    for file in checkpoint.folder.iterdir():
        if file.name.endswith("config.json"):  # an editor's byte order mark is too much for transformers
            (folder / file.name).write_text(json.dumps(checkpoint.fields(file.name).values))
        elif tensors is None or not (".safetensors" in file.name or file.suffix == ".bin"):
            (folder / file.name).symlink_to(file)
    if checkpoint.has("origin_config.json"):  # VITA's, after its demo's copy steps
        (folder / "origin_config.json").replace(folder / "config.json")
    if tensors is not None:
        files = {}
        for index, (name, tensor) in enumerate(tensors):
            files[name] = f"{index}.safetensors"
            save_file({name: tensor.cpu().contiguous()}, folder / files[name], {"format": "pt"})
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return Checkpoint(str(folder))


def for_reference(checkpoint: Checkpoint, folder: Path, trusted: bool, core: Core | None = None) -> Checkpoint:
    """`core` is the engine that runs this same checkpoint, if one does."""
    if trusted:
        checkpoint.fetch(["*.py"])
    if core and core.decisions.setup.random_weights:
        read = weights.random_reader(torch.device(core.device_type))
        tables = core.family.tables(shard(core.family.decoder, 0, 1, False))
        shapes = {source.name: source.shape for table in tables for sources in table.values() for source in sources}
        copy = staged(checkpoint, folder, ((name, read(weights.Source(name, shape))) for name, shape in shapes.items()))
    else:
        checkpoint.tensors  # noqa: B018 (brings a hub model's weights)
        copy = staged(checkpoint, folder)
    copy.name = checkpoint.name
    return copy
