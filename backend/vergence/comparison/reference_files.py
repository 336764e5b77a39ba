"""The folder that the reference loads: links to a checkpoint's files, with stand-ins for what it could not read."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ..checkpoint import Checkpoint
from ..errors import ComparisonError, one_line
from ..families import architecture_of
from ..families.quantization import quantization_of
from ..loaded import LoadedModel
from ..models.loading import weights

Tensors = Iterable[tuple[str, torch.Tensor]]
_NIBBLE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)


def for_reference(checkpoint: Checkpoint, folder: Path, trusted: bool, model: LoadedModel | None = None) -> Checkpoint:
    """`model` is this same checkpoint as the engine has loaded it, if it has.

    `folder` should have a plain name: transformers makes a module's name of it, which a dot would break.
    """
    if trusted:
        checkpoint.fetch(["*.py"])
    tensors = None
    if model and model.decisions.setup.random_weights:
        draw = weights.random_reader(model.device)
        whole = {name: weights.Source(name, s.shape, role=s.role) for name, s in model.family.sources().items()}
        tensors = _dequantized(whole, lambda name: draw(whole[name]).cpu())
    elif (stored := checkpoint.tensors) and quantization_of(checkpoint):
        tensors = _dequantized(stored, lambda name: safe_open(stored[name].file, "pt").get_tensor(name))
    try:
        _stage(checkpoint, folder, tensors)
    except (OSError, SafetensorError) as error:
        words = f"The reference's files cannot be written ({one_line(error)}). Point TMPDIR at a disk with room."
        raise ComparisonError(words) from error
    copy = Checkpoint(str(folder))
    copy.name = checkpoint.name
    return copy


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


def _dequantized(names: Iterable[str], read: Callable[[str], torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """AWQ's matrices in float32, which is exact. It shares no code with the engine, so that a fault there shows."""

    def levels(name: str) -> torch.Tensor:
        words = read(name)
        return torch.stack([words >> 4 * nibble & 15 for nibble in _NIBBLE_OF_OUTPUT], dim=-1).flatten(1)

    for name in names:
        module, _, kind = name.rpartition(".")
        if kind == "qweight":
            scales, zeros = read(f"{module}.scales").float(), levels(f"{module}.qzeros")
            grouped = levels(name).unflatten(0, (len(scales), -1))
            yield f"{module}.weight", ((grouped - zeros[:, None]) * scales[:, None]).flatten(0, 1).T
        elif kind not in ("qzeros", "scales"):
            yield name, read(name)
