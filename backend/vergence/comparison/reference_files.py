"""The folder that the reference loads: links to a checkpoint's files, with stand-ins for what it could not read."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from ..checkpoint import Checkpoint
from ..errors import ComparisonError, one_line
from ..families import architecture_of
from ..families.quantization import quantization_of
from ..loaded import LoadedModel
from ..models.loading import weights
from .plain_weights import as_rounded_on_load, dequantized

Tensors = Iterable[tuple[str, torch.Tensor]]


def for_reference(checkpoint: Checkpoint, folder: Path, trusted: bool, model: LoadedModel | None = None) -> Checkpoint:
    """`model` is this same checkpoint as the engine has loaded it, if it has.

    `folder` should have a plain name: transformers makes a module's name of it, which a dot would break.
    """
    if trusted:
        checkpoint.fetch(["*.py"])
    tensors = _stand_ins(checkpoint, model)
    try:
        _stage(checkpoint, folder, tensors)
    except (OSError, SafetensorError) as error:
        words = f"The reference's files cannot be written ({one_line(error)}). Point TMPDIR at a disk with room."
        raise ComparisonError(words) from error
    copy = Checkpoint(str(folder))
    copy.name = checkpoint.name
    return copy


def _stand_ins(checkpoint: Checkpoint, model: LoadedModel | None) -> Tensors | None:
    """For weights that are random or quantized."""
    drawn = {}
    if model and model.decisions.setup.random_weights:
        drawn = {name: weights.Source(name, s.shape, role=s.role) for name, s in model.family.sources().items()}
    names = drawn or checkpoint.tensors

    def read(name: str) -> torch.Tensor:
        if model and drawn:
            return weights.random_reader(model.device)(drawn[name]).cpu()
        return checkpoint.tensors[name].read()

    if form := quantization_of(checkpoint):
        return dequantized(form, names, read)
    if model and model.family.decoder.quantization:
        return as_rounded_on_load(model.family, names, read)
    return ((name, read(name)) for name in drawn) if drawn else None


def _stage(checkpoint: Checkpoint, folder: Path, tensors: Tensors | None) -> None:
    """Any `tensors` take the place of its weights."""
    folder.mkdir()
    for file in checkpoint.folder.iterdir():
        if file.name.endswith("config.json") and not file.name.startswith("."):
            # Written anew, since an editor's byte order mark is too much for transformers.
            values = json.loads(json.dumps(checkpoint.fields(file.name).values), object_hook=_unquantized)
            (folder / file.name).write_text(json.dumps(values))
        elif tensors is None or not (".safetensors" in file.name or file.suffix == ".bin"):
            _link(file, folder / file.name)
    if (architecture := architecture_of(checkpoint.config)) and checkpoint.has(architecture.original_config):
        (folder / architecture.original_config).replace(folder / "config.json")
    if tensors is not None:
        files = {}
        for index, (name, tensor) in enumerate(tensors):
            files[name] = f"{index}.safetensors"
            save_file({name: tensor.contiguous()}, folder / files[name], {"format": "pt"})
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _link(source: Path, link: Path) -> None:
    try:
        link.symlink_to(source)
    except OSError:  # Windows grants links only to some accounts
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, link)


def _unquantized(section: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in section.items() if key != "quantization_config"}
