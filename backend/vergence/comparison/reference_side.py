"""Asks transformers the same question, within the memory that it is granted, and holds its answer."""

import itertools
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoint import Checkpoint
from ..errors import ComparisonError, RequestError
from ..families import own_code_of
from ..options import DTYPES, dtype_name
from .environments import how_to_run
from .measures import FLIP_SHARE, rounding_shift
from .question import Question
from .reference_process import REFERENCE, ReferenceFailed
from .report import Comparison, Side

Stages = dict[str, np.ndarray]
Dtypes = tuple[str, str]  # the decoder's and the vision tower's
Watch = Callable[[str, list[int]], None]  # a side's name and its tokens so far; or a status, with no tokens

ATTENTIONS = Comparison.ATTENTIONS
_SHARED = (
    *("max_tokens", "repetition_penalty", "stop_ids"),
    *("adapted", "image_settings", "view_sizes", "most_pixels", "video"),
)


@dataclass(frozen=True)
class ReferenceOptions:
    model: str | None = None
    dtype: str = "auto"  # the engine's
    attention: str = "auto"
    python: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        for name, choices in (("dtype", ("auto", *DTYPES)), ("attention", ATTENTIONS)):
            if (value := getattr(self, name)) not in choices:
                raise RequestError(f"Unknown --reference-{name} {value!r}. Choose one of: {', '.join(choices)}.")
        if self.python and not shutil.which(self.python):
            raise RequestError(f"--reference-python {self.python} is not a program.")


class ReferenceRun:
    """One reply, traced three times: as shown to the user, in the other side's dtypes, and wider than both."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: ReferenceOptions,
        question: Question,
        dtypes: Dtypes,
        watch: Watch,
        scratch: Path,
        routes_for: Callable[[list[int]], Stages] = lambda reply: {},
        **settings: Any,
    ) -> None:
        """`settings` are the job's `device`, `memory`, `vocabulary` and `trust_remote_code`, and any overrides.

        `routes_for` gives the experts that the other side takes when this reply is forced through it.
        """
        wide = wider_than(dtypes)
        shown = dtypes if options.dtype == "auto" else (options.dtype, options.dtype)
        self.own_code = own_code_of(checkpoint)
        job: dict[str, Any] = {name: getattr(question, name) for name in _SHARED} | {
            "own_code": self.own_code and self.own_code.name,
            "folder": str(checkpoint.folder),
            "stored_dtype": checkpoint.widest_dtype(),
            "attention": {"auto": None, "flash-attn": "flash_attention_2"}.get(options.attention, options.attention),
            "dtypes": {"shown": shown, "narrow": dtypes, "wide": (wide, wide)},
            "chat_template": question.chat_template,
            "turns": question.template_turns(),
            "pillow": True,
            "forced_ids": None,
            "may_lack_weights": False,
            "rounds_inputs": None,
            "out": str(scratch),
        }
        job |= _media(checkpoint, question, scratch)
        tokens: list[int] = []
        status = "Starting the reference"

        def listen(event: dict[str, Any]) -> dict[str, Any] | None:
            nonlocal status
            if "routes_for" in event:
                routes: dict[str, Any] = routes_for(event["routes_for"])
                np.savez(file := scratch / "routes.npz", **routes)
                return {"file": str(file)}
            status = event.get("status", status)
            if "token" in event:
                tokens.append(event["token"])
            watch(*(("reference", tokens) if "token" in event else (status, [])))
            return None

        try:
            self.facts = REFERENCE.run(options.python, job | settings, listen)
        except ReferenceFailed as error:
            remedy = how_to_run(checkpoint, str(error), settings["trust_remote_code"])
            if question.typed_control:
                remedy = f"The text holds a control token, which transformers obeys: try without it. {remedy}"
            words = f"No verdict: transformers could not run {checkpoint.name} ({error}).\n{remedy}"
            raise ComparisonError(words.strip()) from error
        self.name, self.wide_dtype = checkpoint.name, wide
        loaded = {file: dict(np.load(file)) for file in set(self.facts["files"].values())}
        self.shown, self.narrow, self.wide = (loaded[self.facts["files"][role]] for role in job["dtypes"])
        self.flipped = loaded.get(self.facts["files"].get("flipped"))  # with every near tie of experts reversed
        self.views: list[np.ndarray] = list(dict(np.load(scratch / "views.npz")).values())
        self.forced: list[int] = self.facts["forced"]

    def rounding_shift(self, index: int, *rounded: Stages) -> float:
        """How far rounding moves the best logits for one token of the reply, in these runs or by a flip of experts."""
        exact = self.wide["logits"][index]
        by_flips = FLIP_SHARE * rounding_shift(exact, self.flipped["logits"][index]) if self.flipped else 0.0
        return max(by_flips, rounding_shift(exact, *(run["logits"][index] for run in rounded)))

    def side(self, spell: Callable[[list[int]], list[str]]) -> Side:
        facts = self.facts
        settings = {"model": self.name, "dtype": facts["used"].get("decoder", ""), "attention": facts["attention"]}
        if self.views:
            settings |= {"vision dtype": facts["used"].get("vision", ""), "resize": facts["resize"]}
            settings["views"] = describe_views(self.views)
        return Side(
            name="transformers",
            token_ids=facts["token_ids"],
            pieces=spell(facts["token_ids"]),
            prompt_tokens=len(facts["prompt_token_ids"]),
            first_token_seconds=facts["first_token_seconds"],
            seconds=facts["seconds"],
            memory_bytes=facts["memory"][0],
            memory_measure=facts["memory"][1],
            settings=settings | {"hardware": facts["hardware"]} | facts["versions"],
        )


def _media(checkpoint: Checkpoint, question: Question, scratch: Path) -> dict[str, Any]:
    """The job's arrays, as files."""
    paths = (str(scratch / f"{index}.npy") for index in itertools.count())

    def saved(array: Any) -> str:
        np.save(path := next(paths), np.asarray(array))
        return path

    tiles = own.tiles if (own := own_code_of(checkpoint)) else None
    return {
        "pictures": list(map(saved, question.pictures)),
        "tiles": [saved(tiles(checkpoint, one, question.image_settings)) for one in question.pictures] if tiles else [],
        "sound": question.sound and question.sound | {"samples": saved(question.sound["samples"])},
    }


def wider_than(dtypes: Dtypes) -> str:
    return "float64" if "float32" in dtypes else "float32"


def describe_views(views: list[np.ndarray]) -> str:
    sizes = [view.shape[-2:-4:-1] for view in views]
    return ", ".join(f"{sizes.count(size)} of {size[0]}x{size[1]}" for size in dict.fromkeys(sizes))


def refuse_untrusted(checkpoint: Checkpoint, trusted: bool) -> None:
    if own_code_of(checkpoint) and not trusted:
        remedy = how_to_run(checkpoint, "", trusted)
        raise ComparisonError(f"No verdict: transformers has no class for {checkpoint.name}.\n{remedy}")
