"""Measures what each `--quantization` costs a real model, on the replies that it writes in float32.

    PYTHONPATH=tests python tools/quantization_error.py HuggingFaceTB/SmolVLM-256M-Instruct

Those replies are forced through each choice. A model that sees also reads ten numbers in large print.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from support.requests import ask, run
from vergence import Engine, Options

EXAMPLES = Path(__file__).parents[1] / "assets/examples"
QUESTIONS = [
    *("Why is the sky blue?", "Write a short story about a lighthouse.", "How do I make pancakes?"),
    *("Write a Python function that reverses a list.", "Explain photosynthesis to a child.", "What is a prime number?"),
    *("Write a polite email that cancels a meeting.", "Which sights should I see in Rome?"),
]
ABOUT_A_PICTURE = (
    "Describe this in detail.",
    "Write a short story about this.",
    "List all that you see, and explain it.",
)
TOKENS, ONE_VIEW = 96, 512**2


def sign(number: int) -> Image.Image:
    picture = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).text((256, 256), str(number), "black", ImageFont.load_default(110), "mm")
    return picture


def main(model: str) -> None:
    sees = Engine.inspect(Options(model=model)).vision is not None
    about_pictures = [ask(picture, words) for picture in sorted(EXAMPLES.rglob("*.png")) for words in ABOUT_A_PICTURE]
    prompts = about_pictures if sees else list(map(ask, QUESTIONS))
    numbers = np.random.default_rng(0).integers(10**5, 10**6, 10).tolist() if sees else []
    print("| | top-1 agreement | KL divergence | numbers read |\n| --- | --- | --- | --- |")
    for choice in Options.QUANTIZATIONS:
        with Engine(model, dtype="float32", quantization=choice, max_pixels=ONE_VIEW if sees else None) as engine:
            if choice == "none":
                replies = [engine.chat(one, temperature=0, max_tokens=TOKENS).token_ids for one in prompts]
            forced = zip(prompts, replies, strict=True)
            logits = np.concatenate([run(engine, one, forced=ids, max_tokens=len(ids))[1] for one, ids in forced])
            answers = (
                engine.chat(ask(sign(n), "Which number is this?"), temperature=0, max_tokens=20) for n in numbers
            )
            read = sum(str(number) in answer.text for number, answer in zip(numbers, answers, strict=True))
        ours = torch.from_numpy(logits).double().log_softmax(1)
        if choice == "none":
            exact = ours
        agreement = (ours.argmax(1) == exact.argmax(1)).double().mean()
        divergence = (exact.exp() * (exact - ours)).sum(1).mean()
        print(f"| {choice} | {agreement:.1%} | {divergence:.4f} | {read} of {len(numbers)} |", flush=True)
    print(f"\n{len(exact)} tokens of {len(prompts)} replies")


if __name__ == "__main__":
    main(*sys.argv[1:])
