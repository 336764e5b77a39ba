"""Ways in which checkpoints get damaged or saved again, and ways to look at the result."""

import hashlib
import json
import math

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.requests import noise

INDEX = "model.safetensors.index.json"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4000000000\n"


def tensors_of(folder):
    return {name: t for file in sorted(folder.glob("model*.safetensors")) for name, t in load_file(file).items()}


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def without(*names):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if name not in names}


def split(folder, count, pickled=False):
    """Saves the weights again in several files, whose paths it returns."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    stem, suffix = ("pytorch_model", "bin") if pickled else ("model", "safetensors")
    files = [f"{stem}-{number + 1:05}-of-{count:05}.{suffix}" for number in range(count)]
    places = {name: files[index * count // len(tensors)] for index, name in enumerate(sorted(tensors))}
    for file in files:
        (torch.save if pickled else save_file)({n: t for n, t in tensors.items() if places[n] == file}, folder / file)
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return [folder / file for file in files]


def under_a_trainers_names(tensors):
    newer = (name.replace("model.", "model.language_model.").replace("visual.", "model.visual.") for name in tensors)
    return {f"module.{name}": tensor for name, tensor in zip(newer, tensors.values(), strict=True)}


def as_editors_save(folder):
    for index, file in enumerate(sorted(folder.glob("*.json"))):
        file.write_text(file.read_text(), encoding=["utf-8-sig", "utf-16"][index % 2], newline="\r\n")
    for file in folder.glob("*.jinja"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")


def write_sparse(file, shapes, dtype="BF16"):
    """A safetensors file of zeros that takes no room on the disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * int(dtype[-2:]) // 8
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with file.open("wb") as opened:
        opened.write(len(text).to_bytes(8, "little") + text)
        opened.truncate(8 + len(text) + end)


def fingerprint(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def of_level(report, *levels):
    return [finding for finding in report.findings if finding.level in levels]


def in_transformers(folder):
    is_text = "vision_config" not in json.loads((folder / "config.json").read_text())
    kind = transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
    model, loading = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values()), loading
    return model


@torch.no_grad()
def logits_of(folder, model=None):
    """transformers' logits, through the folder's own processor and template."""
    model = model or in_transformers(folder)
    if not hasattr(model.config, "vision_config"):
        return model(**transformers.AutoTokenizer.from_pretrained(folder)("What?", return_tensors="pt")).logits
    processor = transformers.AutoProcessor.from_pretrained(folder)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return model(**processor(text=text, images=[noise(90, 60)], return_tensors="pt")).logits
