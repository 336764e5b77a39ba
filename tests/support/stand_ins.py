"""Published checkpoints without their weights, with a stand-in where the vocabulary is not at hand.

`python -m support.stand_ins NAME FOLDER` writes one, for `vergence bench --random-weights`.
"""

import json
import os
import sys
from pathlib import Path

from support import oracles


def write_skeleton(name, folder, models):
    """Qwen3.5 gets Qwen2's words, so that prompts are of a likely length, and its own special tokens at their ids."""
    oracles.write_skeleton(name, folder, models)
    if name.startswith("qwen3.5"):
        oracles.copy_into(folder, settings := models / "qwen3.5-0.8b/skeleton/tokenizer_config.json")
        first_special = min(map(int, json.loads(settings.read_text())["added_tokens_decoder"]))
        words = json.loads((folder / "vocab.json").read_text())
        words |= {f"[{number}]": number for number in range(len(words), first_special)}
        (folder / "vocab.json").write_text(json.dumps(words))


if __name__ == "__main__":
    write_skeleton(sys.argv[1], Path(sys.argv[2]), Path(os.environ["VERGENCE_TEST_MODELS"]))
