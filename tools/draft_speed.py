"""Measures how much faster a real model decodes with drafts, and checks that its reply is the same.

python tools/draft_speed.py pages FILE.pdf:PAGE ...     granite-docling, with each page's text layer
python tools/draft_speed.py prediction                  SmolVLM, sampled, with every fifteenth word wrong
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vergence import Engine, Reply

EXAMPLES = Path(__file__).parents[1] / "assets/examples"
Case = tuple[str, Reply, Reply]  # a name, and the reply without drafts and with them


def pages(places: list[str]) -> Iterator[Case]:
    with Engine("ibm-granite/granite-docling-258M") as engine:
        for place in places:
            file, _, page = place.rpartition(":")
            messages = asking({"type": "file", "file": file, "pages": page}, "Convert this page to docling.")
            plain, drafted = (engine.chat(messages, temperature=0, max_tokens=2000, draft=d) for d in ("off", "auto"))
            yield f"{Path(file).name}, page {page}", plain, drafted


def prediction(_: list[str]) -> Iterator[Case]:
    with Engine("HuggingFaceTB/SmolVLM-256M-Instruct", deterministic=True, max_pixels=512**2) as engine:
        for seed, picture in enumerate(sorted(EXAMPLES.glob("*.png"))):
            messages = asking({"type": "image", "image": picture}, "Describe this in detail.")
            settings: dict[str, Any] = {"temperature": 0.7, "seed": seed, "min_tokens": 150, "max_tokens": 300}
            plain = engine.chat(messages, **settings, draft="off")
            words = ["zebra" if at % 15 == 14 else word for at, word in enumerate(plain.text.split(" "))]
            yield picture.name, plain, engine.chat(messages, **settings, prediction=" ".join(words))


def asking(part: dict[str, Any], words: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [part, {"type": "text", "text": words}]}]


def main(kind: str, *arguments: str) -> None:
    print("| | tokens | tok/s, no drafts | with drafts | times | tokens a step | same reply |\n" + "| --- " * 7 + "|")
    for name, plain, drafted in {"pages": pages, "prediction": prediction}[kind](list(arguments)):
        slow, fast = ((len(one.token_ids) - 1) / (one.seconds - one.first_token_seconds) for one in (plain, drafted))
        tokens, same = len(drafted.token_ids), drafted.token_ids == plain.token_ids
        each = tokens / (tokens - drafted.accepted_draft_tokens)
        print(f"| {name} | {tokens} | {slow:.0f} | {fast:.0f} | {fast / slow:.2f} | {each:.1f} | {same} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
