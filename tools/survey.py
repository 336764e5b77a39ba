"""Sets Vergence against transformers on a tiny random checkpoint of each of its image-and-text architectures.

    make survey FLAGS="llava gemma3"

With no names it tries all. It prints three lists in Markdown: equal, refused with the cause, and not buildable.
The exit status is 1 if a model was accepted and answered otherwise.
"""

import logging
import re
import sys
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers

from support import architectures, tiny
from support.reference import assert_same
from support.requests import ask, noise, turn
from vergence import Engine, Options, RequestError, SetupError
from vergence.errors import one_line

ONE = ask(noise(150, 100), "What is this?")
SEVERAL = [*ask("Compare", noise(90, 200, 1), noise(333, 120, 2), "\nplease."), turn("assistant", "No."), *ONE]
_REFUSAL = re.compile(r" is not supported: (.*?)\. docs/")


def verdict(model_type: str, folder: Path) -> tuple[str, str]:
    """The list that it belongs in, and a remark."""
    try:
        if cause := _refusal_of_the_default_config(model_type, folder / "default"):
            return "Refused", cause
        architectures.build("smolvlm" if model_type == "idefics3" else model_type, folder)
        reference = architectures.Canonical(folder)
        reference.generate(ONE, 1)
    except Exception as error:  # any of a hundred models' constructors
        return "Not buildable", f"{type(error).__name__}: {textwrap.shorten(one_line(error), 80, placeholder='...')}"
    try:
        engine = Engine(folder, dtype="float32", gpu_memory="8GiB")
    except SetupError as error:
        return "Refused", found[1] if (found := _REFUSAL.search(str(error))) else one_line(error)
    with engine:
        way = "adapter" if engine.info.model.vision and engine.info.model.vision.adapted else "native"
        try:
            for messages in (ask("Hello."), ONE, SEVERAL):
                assert_same(engine, reference, messages, tokens=6)
        except RequestError:
            return "Equal", f"{way}, one image"
        except AssertionError:
            return "ACCEPTED AND WRONG", way
    return "Equal", way


def _refusal_of_the_default_config(model_type: str, folder: Path) -> str | None:
    """Most are refused for their language model, which shows without building anything."""
    transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
    tiny.tokenizer(["<|endoftext|>"]).save_pretrained(folder)
    try:
        Engine.inspect(Options(model=str(folder), random_weights=True))
    except SetupError as error:
        return found[1] if (found := _REFUSAL.search(str(error))) else None
    return None


def main() -> int:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    lists: dict[str, dict[str, list[str]]] = {name: defaultdict(list) for name in ("Equal", "Refused", "Not buildable")}
    for model_type in sys.argv[1:] or architectures.CLASSES:
        with TemporaryDirectory() as folder:
            name, remark = verdict(model_type, Path(folder))
        print(f"{model_type}: {name.lower()} ({remark})", file=sys.stderr, flush=True)
        general = re.sub(r"rearranges \S+", "rearranges a tensor", re.sub(r" is '\S+',", " is one", remark))
        lists.setdefault(name, defaultdict(list))[general].append(f"`{model_type}`")
    print(f"transformers {transformers.__version__}")
    for name, groups in lists.items():
        print(f"\n{name}: {sum(map(len, groups.values()))}\n\n| | model types |\n| --- | --- |")
        for remark, types in groups.items():
            print(f"| {remark.replace('<', '&lt;')} | {', '.join(types)} |")
    return int(len(lists) > 3)


if __name__ == "__main__":
    sys.exit(main())
