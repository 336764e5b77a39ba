"""Draws receipts whose values are known, for measuring how well a model reads.

python tools/receipts.py FOLDER [COUNT]     writes the pictures, and their values into FOLDER.truth.json
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter, ImageFont

SIDE = 1024
PROMPT = "Read the receipt's shop, number and total, as JSON."
SCHEMA = {
    "type": "object",
    "properties": {
        "shop": {"type": "string", "maxLength": 24},
        "number": {"type": "string", "pattern": "^[0-9]{5}$"},
        "total": {"type": "string", "pattern": r"^[0-9]{1,3}\.[0-9]{2}$"},
    },
    "required": ["shop", "number", "total"],
    "additionalProperties": False,
}
_PRINT_SIZES = (14, 17, 40, 48, 56, 64, 72, 80)  # in pixels: a quarter are small
_NAMES = ("Harbor", "Maple", "Corner", "Sunny", "Golden", "River", "Urban", "Green", "Royal", "Alpine")
_TRADES = ("Bakery", "Market", "Books", "Cafe", "Garage", "Florist", "Deli", "Pharmacy")


def receipt(seed: int, print_size: int | None = None, blur: float = 0.0) -> tuple[Image.Image, dict[str, str]]:
    """The picture, and the values that SCHEMA asks for. Without `print_size`, eight seeds in a row have each size."""
    draw = random.Random(seed)
    values = {
        "shop": f"{draw.choice(_NAMES)} {draw.choice(_TRADES)}",
        "number": str(draw.randrange(10_000, 100_000)),
        "total": f"{draw.randrange(10, 1000)}.{draw.randrange(100):02d}",
    }
    size = print_size or _PRINT_SIZES[seed % len(_PRINT_SIZES)]
    picture = Image.new("RGB", (SIDE, SIDE), (draw.randrange(240, 256),) * 3)
    text = "Shop: {shop}\nNumber: {number}\nTotal: {total}".format(**values)
    corner = (draw.randrange(30, 90), draw.randrange(60, 200))
    ImageDraw.Draw(picture).multiline_text(corner, text, "black", ImageFont.load_default(size), spacing=size // 2)
    return picture.filter(ImageFilter.GaussianBlur(blur)), values


def write_receipts(folder: Path, count: int) -> dict[str, dict[str, str]]:
    """Returns the values in each file, by its name."""
    folder.mkdir(parents=True, exist_ok=True)
    truth = {}
    for seed in range(count):
        name = f"{seed:04d}.jpg"
        picture, truth[name] = receipt(seed)
        picture.save(folder / name, quality=90)
    return truth


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    known = write_receipts(target, int(sys.argv[2]) if sys.argv[2:] else 100)
    target.with_name(f"{target.name}.truth.json").write_text(json.dumps(known, indent=1))
