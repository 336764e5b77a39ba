"""The engine's options that the page can change, and which of their values can run here."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch

from vergence import Engine, SetupError
from vergence.options import DTYPES
from vergence.startup import decide
from vergence.worker.worker import ops_for


@dataclass(frozen=True)
class Toggle:
    option: str
    title: str
    values: dict[str, Any]  # by label


TOGGLES = [
    Toggle("dtype", "Language model's dtype", {name: name for name in DTYPES}),
    Toggle("vision_dtype", "Vision tower's dtype", {name: name for name in DTYPES}),
    Toggle("attention", "Attention", {name: name for name in ("auto", "triton", "flash-attn", "sdpa")}),
    Toggle("deterministic", "Deterministic: equal bits whatever the batch", {"off": False, "on": True}),
]


@dataclass(frozen=True)
class Outlook:
    runs: bool = True
    remark: str = ""


def current(engine: Engine, option: str) -> Any:
    return getattr(engine.decisions.setup, option)


def changes_for(engine: Engine, option: str, value: Any) -> dict[str, Any]:
    """Each dtype has its own toggle, so the vision tower's does not follow the language model's here."""
    return ({"vision_dtype": current(engine, "vision_dtype")} if engine.family.vision else {}) | {option: value}


@functools.lru_cache(sum(len(toggle.values) for toggle in TOGGLES))
def outlook(engine: Engine, option: str, value: Any) -> Outlook:
    """Asks what start-up would decide, short of loading."""
    if option == "vision_dtype" and not engine.family.vision:
        return Outlook(False, "This model takes text only.")
    options = replace(engine.options, **changes_for(engine, option, value))
    try:
        setup = decide(options, engine.checkpoint, engine.family, engine.device_type, engine.hardware).setup
        for dtype in (setup.dtype, setup.vision_dtype):
            ops_for(setup, dtype, torch.device(engine.device_type))
    except SetupError as error:
        return Outlook(False, f"{str(error.__cause__ or error).rstrip('.')}.")
    if option.endswith("dtype") and value not in engine.hardware[0].native_dtypes:
        return Outlook(True, "this CPU only emulates it, which is several times slower.")
    return Outlook()
