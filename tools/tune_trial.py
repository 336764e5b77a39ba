"""Tries `vergence tune` on real SmolVLM where the right advice is known: large print, small print, a damaged copy.

python tools/tune_trial.py
"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from huggingface_hub import snapshot_download
from receipts import PROMPT, SCHEMA, receipt
from safetensors.torch import load_file, save_file

from vergence import Options, Record, tune, write_csv

MODEL, RECEIPTS, VIEW = "HuggingFaceTB/SmolVLM-256M-Instruct", 12, 512**2


def trial(folder: Path, print_size: int, baseline_pixels: int, **tries: list[object]) -> None:
    (pictures := folder / str(print_size)).mkdir(exist_ok=True)
    truth = []
    for seed in range(RECEIPTS):
        picture, values = receipt(seed, print_size)
        picture.save(pictures / f"{seed}.png")
        truth.append(Record(f"{seed}.png", json=values))
    write_csv(truth, expected := folder / "expected.csv")
    options = Options(model=MODEL, max_pixels=baseline_pixels)
    found = tune(options, pictures, prompt=PROMPT, schema=SCHEMA, expected=expected, tries=tries, max_tokens=80)
    print(f"\nPrint of {print_size} pixels\n\n{found}", flush=True)


def copy_of_model(folder: Path, noise: float) -> str:
    """`noise` is added to the decoder's matrices, as a share of their spread."""
    shutil.copytree(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]), folder)
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if "text_model.layers" in name and tensor.ndim == 2:
            tensors[name] = tensor + noise * tensor.std() * torch.randn_like(tensor, generator=generator)
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        for size in (64, 14):
            trial(Path(scratch), size, 5 * VIEW, max_pixels=[VIEW])
        copies = [copy_of_model(Path(scratch, name), noise) for name, noise in (("untouched", 0), ("damaged", 0.3))]
        trial(Path(scratch), 64, VIEW, model=copies)
