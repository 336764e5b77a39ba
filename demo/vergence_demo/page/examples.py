"""The questions that an empty chat, Compare and Batch offer."""

from pathlib import Path
from typing import Any

from vergence import ModelInfo

FOLDER = Path(__file__).parents[3] / "assets" / "examples"  # a wheel has none
WITH_PICTURES = {
    "cat.png": "Describe this image.",
    "receipt.png": "What is the total on this receipt?",
    "rocket.jpg": "What is about to happen?",
}
RECEIPTS = ["receipts/photo.jpg", "receipts/scans.pdf", "receipts/screenshot.png"]
_IN_WORDS = ["The three primary colours are", "A telescope works by"]


def examples_for(model: ModelInfo) -> list[dict[str, str]]:
    if model.vision and FOLDER.is_dir():
        return [{"text": text, "picture": name} for name, text in WITH_PICTURES.items()]
    return [{"text": text} for text in _IN_WORDS]


def batch_example_for(model: ModelInfo) -> dict[str, Any] | None:
    types = {"shop": "short text", "number": "whole number", "total": "number"}
    fields = [{"name": name, "type": kind} for name, kind in types.items()]
    example = {"prompt": "Read the receipt's shop, number and total, as JSON.", "fields": fields, "files": RECEIPTS}
    return example if model.vision and FOLDER.is_dir() else None
