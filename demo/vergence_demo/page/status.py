"""What every page is told of the engine."""

from typing import Any

from vergence import EngineInfo, limits

from . import files
from .examples import batch_example_for, examples_for
from .formats import FIELD_TYPES
from .markup import escaped
from .shared import Shared

_KEEPING = (
    "Conversations stay in this browser until you delete them. "
    f"The server keeps their files for {files.KEPT_SECONDS // 3600} hours, or until it stops."
)


def status_line(shared: Shared) -> str:
    engine, reload = shared.host.engine, shared.host.reloading
    info, options = engine.info, engine.info.options
    facts = [
        info.device_name,
        f"{options.tp} rank{'s' * (options.tp > 1)}",
        dtypes_of(info),
        " + ".join(dict.fromkeys(info.attention.values())) + " attention",
        *["deterministic"] * options.deterministic,
        *["random weights"] * options.random_weights,
        f"weights and cache {limits.in_units(engine.stats().memory_held)} of {limits.in_units(info.memory_budget)}",
    ]
    state = "good"
    if reload:
        share = "…" if reload.share is None else f": {reload.share:.0%}"
        state, facts = "busy", [f"Reloading. {reload.activity}{share}"]
    elif trouble := shared.host.health().trouble:
        state, facts = "bad", [trouble]
    spans = "".join(f"<span>{escaped(fact)}</span>" for fact in facts)
    return f'<p class="status {state}" role="status"><strong>{escaped(shared.model_name)}</strong>{spans}</p>'


def model_facts(shared: Shared) -> dict[str, Any]:
    """What the scripts adapt the page to."""
    model = shared.host.engine.info.model
    words = "Ask about a picture" + " or a video" * ("video" in model.takes) + ", or speak" * ("audio" in model.takes)
    return {
        "name": shared.model_name,
        "takes": model.takes,
        "invitation": words if model.takes else "Write something",
        "examples": examples_for(model),
        "batch_example": batch_example_for(model),
        "speech": {"why_mute": model.why_mute} if model.has_voice else None,
        "thinking": {"by_default": model.thinks_by_default} if model.thinking_switch else None,
        "field_types": list(FIELD_TYPES),
        "is_reloading": shared.host.paused,
        "most_files": limits.IMAGES,
        "largest_file": {"bytes": files.MEDIA_BYTES, "refusal": files.too_large(files.MEDIA_BYTES)},
        "keeping": _KEEPING,
    }


def dtypes_of(info: EngineInfo) -> str:
    own = (
        info.dtype if info.options.quantization == "none" else f"{info.dtype} with {info.options.quantization} weights"
    )
    return own if info.vision_dtype in (None, info.dtype) else f"{own}, vision {info.vision_dtype}"
