"""The questions that an empty chat, and Compare, offer."""

from pathlib import Path

from vergence import ModelInfo

FOLDER = Path(__file__).parents[3] / "assets" / "examples"  # a wheel has none
WITH_PICTURES = {
    "cat.png": "Describe this image.",
    "receipt.png": "What is the total on this receipt?",
    "rocket.jpg": "What is about to happen?",
}
_IN_WORDS = ["The three primary colours are", "A telescope works by"]


def examples_for(model: ModelInfo) -> list[dict[str, str]]:
    if model.vision and FOLDER.is_dir():
        return [{"text": text, "picture": name} for name, text in WITH_PICTURES.items()]
    return [{"text": text} for text in _IN_WORDS]
